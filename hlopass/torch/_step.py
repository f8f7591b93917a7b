"""One compiled form of a PyTorch function: how its executable's signature relates to the user's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.compiling import Buffer
from hlopass.errors import HlopassError
from hlopass.runtime import Executable, original_numbers
from hlopass.runtime.devices import as_tensor_for, is_readable_here
from hlopass.torch.state import (
    born_on_the_devices,
    overlapping_pairs,
    overwrite,
    repeats_elements,
    update_object,
)
from hlopass.torch.tracing import Traced


class _Port(NamedTuple):
    """An argument or a result of the executable, with the numbers that its contents had in the export."""

    numbers: tuple[int, ...]
    is_stacked: bool

    @staticmethod
    def of(buffers: Sequence[Buffer]) -> list[_Port]:
        return [
            _Port(numbers, bool(each.stacked_from))
            for numbers, each in zip(original_numbers(buffers), buffers)
        ]


class CompiledStep:
    def __init__(self, exported: Traced, executable: Executable) -> None:
        self.executable = executable
        self.names = [each.name for each in exported.inputs]
        self.outcome = exported.outcome
        self.is_state = [each.is_state for each in exported.inputs]
        self.updates = exported.updates
        self._updated_by = {result: number for number, result in self.updates.items()}
        self.has_warned = False
        report, main = executable.report, exported.module.main
        self.arguments, self._results = map(_Port.of, (report.arguments, report.results))
        for own, ports in ((self.arguments, main.inputs), (self._results, main.outputs)):
            if len({number for each in own for number in each.numbers}) != len(ports):
                raise exported.module.error("the passes changed the signature by more than stacking")
        if not any(each.is_stacked for each in self.arguments):  # Results then come back apart.
            self._results = [_Port((each,), False) for each in range(len(main.outputs))]
        self.result_count = len(self._results)
        self.kept = self._kept_arguments()
        self.takes_a_seed = any(port.numbers[0] == len(self.names) for port in self.arguments)

    def _kept_arguments(self) -> dict[int, int | None]:
        """Return the arguments that can stay on the devices, each with the result that updates it."""
        positions = {port: position for position, port in enumerate(self._results)}
        kept: dict[int, int | None] = {}
        for position, (numbers, is_stacked) in enumerate(self.arguments):
            if all(number < len(self.names) and self.is_state[number] for number in numbers):
                result = _Port(tuple(self.updates.get(number, -1) for number in numbers), is_stacked)
                if result in positions or set(result.numbers) == {-1}:
                    kept[position] = positions.get(result)
        return kept

    def name(self, position: int) -> str:
        return self.names[self.arguments[position].numbers[0]]

    def sharing_memory(self, tensors: Mapping[int, Any]) -> set[int]:
        """Return the inputs that overlap another. If the function changes such a one, refuse the call."""
        pairs = list(overlapping_pairs(tensors))
        for changed, other in (each for pair in pairs for each in (pair, pair[::-1])):
            if changed in self.updates:
                first, second = self.names[changed], self.names[other]
                raise HlopassError(
                    f"the function changes '{first}', which shares memory with '{second}'",
                    notes=["tie weights by using one Parameter in both places, or clone one of the two"],
                )
        for number in tensors.keys() & self.updates:
            if not tensors[number].is_xla and repeats_elements(tensors[number]):
                raise HlopassError(
                    f"the function changes '{self.names[number]}', which is expanded", notes=["clone it"]
                )
        return {number for pair in pairs for number in pair}

    def deliver(
        self, outputs: Mapping[int, Any], inputs: Sequence[Any], objects: Sequence[Any], home: Any
    ) -> Any:
        """Change the inputs that are at home in place, do what the function did, and return what it did.

        `outputs` are the results that no holding took, by position. New tensors live on the device `home`.
        """
        values: dict[int, Any] = {}
        for position, array in outputs.items():
            numbers, is_stacked = self._results[position]
            values |= zip(numbers, _tensors_of(array, is_stacked, home))
        for result in values.keys() & self._updated_by.keys():
            overwrite(inputs[self._updated_by[result]], values.pop(result))
        count = len(values)
        tensors = (values[each] if each < count else inputs[each - count] for each in self.outcome.sources)
        returned = self.outcome.returned.build(tensors)
        for number, structure in self.outcome.changed_objects:
            update_object(objects[number], structure.build(tensors))
        for number, gradient in self.outcome.gradients.build(tensors).items():
            weight = inputs[number]
            weight.grad = (
                gradient
                if gradient is None or gradient.device == weight.device
                else gradient.to(weight.device)
            )
        for scheduler in self.outcome.scheduler_steps:
            scheduler.step()
        return returned


def _tensors_of(array: Any, is_stacked: bool, home: Any) -> list[Any]:
    """A result stays on the devices until it is read, unless reading it needs all processes to take part."""
    if is_readable_here(array):
        return born_on_the_devices(
            array, getattr(torch, array.dtype.name), home, "a result", is_stacked=is_stacked
        )
    whole = as_tensor_for(torch.empty(0, device=home), array).to(home)
    return [each.clone() for each in whole] if is_stacked else [whole]
