"""Makes the processes of a job run one step on the same program, seed and replicated values."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlopass.errors import HlopassError
from hlopass.runtime import from_torch, to_torch
from hlopass.runtime.devices import from_each_process, from_first_process, with_unequal_replicas
from hlopass.torch._step import CompiledStep
from hlopass.torch.state import Group, bring_home, overwrite

LOG = logging.getLogger("hlopass.torch")


def agree(
    step: CompiledStep, groups: Mapping[int, Group], arrays: Sequence[Any], seed: int, sends_state: bool
) -> int:
    """Give all processes the first one's state where theirs differs, and return the first one's seed."""
    program = int(step.executable.report.hash[-16:], 16)
    programs, seeds, senders = from_each_process([program, seed, sends_state]).T
    if len(set(programs)) > 1:
        raise HlopassError(
            "the processes of this job have traced different programs",
            notes=["a number, a shape or a constant that the function reads differs between them"],
        )
    is_state = {key: step.is_state[step.arguments[key].numbers[0]] for key in groups}
    checked = [key for key in groups if senders.any() or not is_state[key]]
    unequal = [checked[each] for each in with_unequal_replicas([arrays[key] for key in checked])]
    for key in (key for key in unequal if not is_state[key]):
        raise HlopassError(
            f"'{step.name(key)}' is replicated over processes that pass different values for it",
            notes=["pass the same value in each, or shard it"],
        )
    if unequal:
        LOG.warning(
            "warning: '%s' and %d more differ between the processes, so all take those of the first",
            step.name(unequal[0]),
            len(unequal) - 1,
        )
    for group in map(groups.__getitem__, unequal):
        bring_home(group.tensors)
        values = to_torch(from_first_process(np.stack(list(map(from_torch, group.tensors)))))
        for tensor, value in zip(group.tensors, values):
            overwrite(tensor, value)
    return int(seeds[0])
