"""The entries of a pipeline that leave the module as it is, and tell the pass manager how to go on."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlopass.pipeline._options import MemoryLimit
from hlopass.pipeline._pass import PipelineStage


@dataclass(frozen=True)
class SetTarget(PipelineStage):
    """Have the later passes work for a target and a memory limit, as `--target` and `--memory` do.

    It leaves the module as it is, and no executable is made. With it, a pipeline string says all that its
    result depends on, as those that `plan` prints do.

    Before:  hlopass run --pipeline optimize --target h100:16 --memory 40G
    After:   hlopass run --passes 'set-target{target=h100:16 memory=40G},optimize'
    """

    target: str
    memory: MemoryLimit | None = None


@dataclass(frozen=True)
class ChooseSchedule(PipelineStage):
    """Decide what to save, recompute, chunk and roll for the target and the memory, and run those passes.

    The choice is a *schedule*, which is a flat list of passes with explicit options. `--verbose` prints it.
    If the compiler finds that the result needs more than the limit, a thriftier schedule is tried. With
    `keep-signature`, the entry's arguments and results stay as they are.

    Before:  choose-schedule
    After:   rematerialize{budget=2147483648},simplify,lower-ragged-dots,sink-broadcasts,chunk-loss{count=8}
    """

    keeps_signature_if = ("keep_signature", True)

    keep_signature: bool = False
    overrides: tuple[tuple[str, str, str], ...] = field(default=(), repr=False)
    """The user's own options for the schedule's passes, each as a pass, an option and its text."""
