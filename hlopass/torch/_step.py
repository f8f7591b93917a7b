"""One compiled form of a PyTorch function, called on the user's tensors."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlopass.compiling import Buffer
from hlopass.errors import HlopassError
from hlopass.runtime import Executable, original_numbers, to_torch
from hlopass.runtime.devices import (
    from_each_process,
    from_first_process,
    spans_processes,
    to_host,
    with_unequal_replicas,
)
from hlopass.torch.state import (
    Group,
    Holding,
    bring_home,
    holding_of,
    overlapping_pairs,
    overwrite,
    repeats_elements,
    take_to_devices,
    update_object,
)
from hlopass.torch.tracing import Traced

LOG = logging.getLogger("hlopass.torch")
# All processes of a job count alike, since they make these calls together.
_CALLS_ACROSS_PROCESSES = itertools.count(1)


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
        self._is_state = [each.is_state for each in exported.inputs]
        self._updates = exported.updates
        self._has_warned = False
        report, main = executable.report, exported.module.main
        self._arguments, self._results = map(_Port.of, (report.arguments, report.results))
        for own, ports in ((self._arguments, main.inputs), (self._results, main.outputs)):
            if len({number for each in own for number in each.numbers}) != len(ports):
                raise exported.module.error("the passes changed the signature by more than stacking")
        if not any(each.is_stacked for each in self._arguments):  # Results then come back apart.
            self._results = [_Port((each,), False) for each in range(len(main.outputs))]
        self._kept = self._kept_arguments()

    @property
    def takes_a_seed(self) -> bool:
        return any(port.numbers[0] == len(self.names) for port in self._arguments)

    def _kept_arguments(self) -> dict[int, int | None]:
        """Return the arguments that can stay on the devices, each with the result that updates it."""
        positions = {port: position for position, port in enumerate(self._results)}
        kept: dict[int, int | None] = {}
        for position, (numbers, is_stacked) in enumerate(self._arguments):
            if all(number < len(self.names) and self._is_state[number] for number in numbers):
                result = _Port(tuple(self._updates.get(number, -1) for number in numbers), is_stacked)
                if result in positions or set(result.numbers) == {-1}:
                    kept[position] = positions.get(result)
        return kept

    def __call__(self, inputs: list[Any], objects: Sequence[Any], seed: int) -> Any:
        """Run one step, and bring all that it changes up to date. No interrupt may come in between.

        `objects` are the plain objects among the arguments.
        """
        groups = {
            position: Group([inputs[number] for number in numbers], is_stacked)
            for position, (numbers, is_stacked) in enumerate(self._arguments)
            if numbers[0] < len(inputs)
        }
        holdings, sends_state = self._hold(groups, inputs)
        arrays, call = self._place(groups, holdings, seed), 0
        if spans_processes(arrays):
            seed, call = self._agree(groups, arrays, seed, sends_state), next(_CALLS_ACROSS_PROCESSES)
            holdings = self._hold(groups, inputs)[0]
            arrays = self._place(groups, holdings, seed)
        outputs = dict(enumerate(self.executable(*arrays)))
        for position, holding in holdings.items():
            if (result := self._kept[position]) is not None:
                name = f"'{self._name(position)}'" + f" after call {call}" * bool(call)
                holding.update(groups[position], outputs.pop(result), name)
        return self._deliver(outputs, inputs, objects)

    def _name(self, position: int) -> str:
        return self.names[self._arguments[position].numbers[0]]

    def _hold(self, groups: Mapping[int, Group], inputs: Sequence[Any]) -> tuple[dict[int, Holding], bool]:
        """Return the holdings of the arguments that have one, and whether any state comes from the host."""
        holdings = {each: found for each in self._kept if (found := holding_of(groups[each]))}
        bring_home([each for key, group in groups.items() if key not in holdings for each in group.tensors])
        # A tensor takes home with it those that are stacked with it, or that share its storage.
        holdings = {key: each for key, each in holdings.items() if each.array is not None}
        at_home = {key: group for key, group in groups.items() if key not in holdings}
        bring_home([each for group in at_home.values() for each in group.tensors])
        numbers = [number for key in at_home for number in self._arguments[key].numbers]
        shared = self._sharing_memory({number: inputs[number] for number in numbers})
        wanted = {
            key: at_home[key]
            for key in at_home.keys() & self._kept
            if shared.isdisjoint(self._arguments[key].numbers)
        }
        holdings |= take_to_devices(wanted)
        if (left := self._kept.keys() - holdings.keys()) and not self._has_warned:
            self._has_warned = True
            LOG.warning(
                "warning: '%s' and %d more cross to the devices and back at each call, since others can "
                "reach their memory; delete or clone their aliases, such as those in a kept state_dict()",
                self._name(min(left)),
                len(left) - 1,
            )
        return holdings, any(self._is_state[number] for number in numbers)

    def _sharing_memory(self, tensors: Mapping[int, Any]) -> set[int]:
        """Return the inputs that overlap another. If the function changes such a one, refuse the call."""
        pairs = list(overlapping_pairs(tensors))
        for changed, other in (each for pair in pairs for each in (pair, pair[::-1])):
            if changed in self._updates:
                first, second = self.names[changed], self.names[other]
                raise HlopassError(
                    f"the function changes '{first}', which shares memory with '{second}'",
                    notes=["tie weights by using one Parameter in both places, or clone one of the two"],
                )
        for number in tensors.keys() & self._updates:
            if not tensors[number].is_xla and repeats_elements(tensors[number]):
                raise HlopassError(
                    f"the function changes '{self.names[number]}', which is expanded", notes=["clone it"]
                )
        return {number for pair in pairs for number in pair}

    def _place(self, groups: Mapping[int, Group], holdings: Mapping[int, Holding], seed: int) -> list[Any]:
        def argument(position: int) -> Any:
            if position in holdings:
                return holdings[position].array
            return groups[position].on_host() if position in groups else np.int64(seed)

        arrays = self.executable.place(*map(argument, range(len(self._arguments))))
        for position, holding in holdings.items():
            holding.array = arrays[position]
        return arrays

    def _agree(self, groups: Mapping[int, Group], arrays: Sequence[Any], seed: int, sends_state: bool) -> int:
        """Give all processes the first one's state where theirs differs, and return the first one's seed."""
        program = int(self.executable.report.hash[-16:], 16)
        programs, seeds, senders = from_each_process([program, seed, sends_state]).T
        if len(set(programs)) > 1:
            raise HlopassError(
                "the processes of this job have traced different programs",
                notes=["a number, a shape or a constant that the function reads differs between them"],
            )
        is_state = {key: self._is_state[self._arguments[key].numbers[0]] for key in groups}
        checked = [key for key in groups if senders.any() or not is_state[key]]
        unequal = [checked[each] for each in with_unequal_replicas([arrays[key] for key in checked])]
        for key in (key for key in unequal if not is_state[key]):
            raise HlopassError(
                f"'{self._name(key)}' is replicated over processes that pass different values for it",
                notes=["pass the same value in each, or shard it"],
            )
        if unequal:
            LOG.warning(
                "warning: '%s' and %d more differ between the processes, so all take those of the first",
                self._name(unequal[0]),
                len(unequal) - 1,
            )
        for group in map(groups.__getitem__, unequal):
            bring_home(group.tensors)
            values = to_torch(from_first_process(group.on_host()))
            for tensor, value in zip(group.tensors, values if group.is_stacked else [values]):
                overwrite(tensor, value)
        return int(seeds[0])

    def _deliver(self, outputs: Mapping[int, Any], inputs: Sequence[Any], objects: Sequence[Any]) -> Any:
        """Change the inputs that are at home in place, do what the function did, and return what it did."""
        values: dict[int, Any] = {}
        for position, value in zip(outputs, map(to_torch, to_host(list(outputs.values())))):
            numbers, is_stacked = self._results[position]
            values |= dict(zip(numbers, value if is_stacked else [value]))
        for number, result in self._updates.items():
            if result in values:
                overwrite(inputs[number], values.pop(result))
        sources = [*(values[number] for number in range(len(values))), *inputs]
        tensors = (sources[number] for number in self.outcome.sources)
        returned = self.outcome.returned.build(tensors)
        for number, structure in self.outcome.changed_objects:
            update_object(objects[number], structure.build(tensors))
        for number, gradient in self.outcome.gradients.build(tensors).items():
            inputs[number].grad = gradient
        for scheduler in self.outcome.scheduler_steps:
            scheduler.step()
        return returned
