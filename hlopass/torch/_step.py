"""One compiled form of a PyTorch function, called on the user's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hlopass.compiling import Executable
from hlopass.reports import Buffer
from hlopass.runtime import original_numbers, to_host, to_torch
from hlopass.torch._export import Exported
from hlopass.torch._holdings import Holding, holding_for, host_array, release
from hlopass.torch._trees import update_object


class _Group(NamedTuple):
    """An argument or a result of the executable, with the numbers that its contents had in the export."""

    numbers: tuple[int, ...]
    is_stacked: bool

    @staticmethod
    def of(buffers: Sequence[Buffer]) -> list[_Group]:
        return [
            _Group(numbers, bool(each.stacked_from))
            for numbers, each in zip(original_numbers(buffers), buffers)
        ]


class CompiledStep:
    def __init__(self, exported: Exported, executable: Executable) -> None:
        self.executable = executable
        self.names = [each.name for each in exported.inputs]
        self._is_state = [each.is_state for each in exported.inputs]
        self._updated = {result: index for index, result in exported.updates.items()}
        self._outcome = exported.outcome._replace(new_state=[])
        self._arguments, self._results = map(
            _Group.of, (executable.report.arguments, executable.report.results)
        )
        self._holdings: dict[_Group, Holding] = {}
        main = exported.module.main
        for groups, ports in ((self._arguments, main.inputs), (self._results, main.outputs)):
            if sum(len(each.numbers) for each in groups) != len(ports):
                raise exported.module.error("the passes changed the signature by more than stacking")

    def __call__(self, inputs: list[Any], objects: Sequence[Any]) -> Any:
        """`objects` are the plain objects among the arguments."""
        arrays = self.executable.place(*(self._argument(group, inputs) for group in self._arguments))
        for group, array in zip(self._arguments, arrays):
            if group in self._holdings:
                self._holdings[group].array = array
        outputs = self.executable(*arrays)
        groups = (
            self._results
            if len(outputs) == len(self._results)
            else [_Group((each,), False) for each in range(len(outputs))]
        )
        values = self._keep_state(dict(zip(groups, outputs)), inputs)
        sources = [*(values[number] for number in range(len(values))), *inputs]
        tensors = (sources[number] for number in self._outcome.sources)
        returned = self._outcome.returned.build(tensors)
        for number, structure in self._outcome.changed_objects:
            update_object(objects[number], structure.build(tensors))
        for scheduler in self._outcome.scheduler_steps:
            scheduler.step()
        return returned

    def _argument(self, group: _Group, inputs: Sequence[Any]) -> Any:
        if group.numbers[0] == len(inputs):  # It is the seed, and comes from PyTorch's generator.
            return np.int64(torch.randint(2**62, ()))
        tensors = [inputs[number] for number in group.numbers]
        if not all(self._is_state[number] for number in group.numbers):
            release(tensors)
            return host_array(tensors, is_stacked=group.is_stacked)
        self._holdings[group] = holding_for(tensors, is_stacked=group.is_stacked)
        return self._holdings[group].array

    def _keep_state(self, outputs: Mapping[_Group, Any], inputs: Sequence[Any]) -> dict[int, Any]:
        """Leave the new state on the devices, change the other inputs in place, and return the other
        results."""
        fetched = {}
        for group, array in outputs.items():
            updated = _Group(
                tuple(self._updated.get(number, -1) for number in group.numbers), group.is_stacked
            )
            if holding := self._holdings.get(updated):
                holding.array, holding.is_ahead = array, True
            else:
                fetched[group] = array
        values: dict[int, Any] = {}
        for group, value in zip(fetched, map(to_torch, to_host(list(fetched.values())))):
            values |= dict(zip(group.numbers, value if group.is_stacked else [value]))
        for number in self._updated.keys() & values.keys():
            inputs[self._updated[number]].detach().copy_(values.pop(number))
        return values
