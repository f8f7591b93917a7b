"""What a pass is given besides its module."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from hlopass.analysis import Analysis, Survey
from hlopass.ir import MemoryKind, Module, Op, Port
from hlopass.pipeline._kernels import Kernel
from hlopass.pipeline._remarks import is_heard, remark
from hlopass.sharding import Mesh, Style
from hlopass.targets import Chip, Target, chip_of, memory_of

A = TypeVar("A", bound=Analysis)
_LOG = logging.getLogger("hlopass.passes")


@dataclass(eq=False)
class Context:
    """The settings of a run, and the analyses of its module. Each pass gets one of its own.

    A pass may assign `target` and `requested_memory`, and the passes after it then see those.
    """

    module: Module
    target: Target | None = None
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    """The kernels that `bind` gave, by the names of their call sites."""
    requested_mesh: Mesh | None = None
    style: Style | None = None
    """The notation that the run was asked to write."""
    default_memory_kind: MemoryKind = MemoryKind.DEVICE
    arg_types: str | None = None
    requested_memory: int | None = None
    _has_new_shardings: bool = field(default=False, init=False, repr=False)

    @cached_property
    def mesh(self) -> Mesh | None:
        """The mesh that the run was given, or else the module's own. It is None for a single device."""
        return self.requested_mesh or self._first_survey.mesh

    @cached_property
    def _first_survey(self) -> Survey:
        """One look at the module's shardings serves a whole pass."""
        return Survey.of(self.module)

    @property
    def platform(self) -> str:
        """What kernels are lowered for: `cpu`, `cuda`, or by default `tpu`."""
        return self.target.platform if self.target else "tpu"

    @property
    def chip(self) -> Chip | None:
        """The row of the target's hardware, if there is a target and a row that describes it."""
        return chip_of(self.target) if self.target else None

    @property
    def memory(self) -> int:
        """The bytes that the program may use on each device, which by default are all of an accelerator's.

        It is 0 if the program is to use as few as it can.
        """
        if self.requested_memory is not None:
            return self.requested_memory
        return (self.target and memory_of(self.target)) or 0

    def analysis(self, kind: type[A]) -> A:
        """Return an analysis of the module as it is now."""
        return kind.of(self.module)

    def remark(self, where: Op | Port, message: str) -> None:
        """Say what the pass did, or what it left and why. `--verbose` shows it once, with its count."""
        if is_heard(_LOG):
            remark(_LOG, where.location, message)

    def warn(self, where: Op | Port, message: str) -> None:
        _LOG.warning("%s: warning: %s", where.location, message)


# This holds the context of the pass that is running, for `hlopass.jax.emit`.
RUNNING: ContextVar[Context] = ContextVar("running")
