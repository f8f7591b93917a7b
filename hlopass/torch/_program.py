"""One executable of a jitted function, and how its signature relates to the values that it is called on.

The processes of a job call it together, and first agree on the program, the seeds and the replicated values.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hlopass.compiling import Buffer
from hlopass.errors import HlopassError
from hlopass.runtime import Executable, original_numbers
from hlopass.runtime.devices import (
    from_each_process,
    from_first_process,
    is_on_a_card,
    spans_processes,
    to_host,
    with_unequal_replicas,
)
from hlopass.torch.state import Contents, Stack

# All processes of a job count alike, since they make these calls together.
_CALLS_ACROSS_PROCESSES = itertools.count(1)
# A stack of up to so many elements is built on the host. A larger one is sent a layer at a time.
_LARGEST_HOST_STACK = 1 << 16
# PyTorch is told to give memory back to a card whenever so many bytes of weights have left it.
_MOST_IDLE_BYTES = 1 << 30


class AnomalyError(HlopassError, RuntimeError):
    """An op has made a NaN under `detect_anomaly`, for which eager PyTorch raises a `RuntimeError`."""


class Agreement(NamedTuple):
    """What to do about an input that is replicated, and that differs between the processes.

    All take the first one's state and seeds. Any other difference is refused.
    """

    name: str
    is_state: bool = False
    is_seed: bool = False


class _Port(NamedTuple):
    """An argument or a result of the executable, with the numbers that its contents had before the passes."""

    numbers: tuple[int, ...]
    is_stacked: bool

    @staticmethod
    def of(buffers: Sequence[Buffer]) -> list[_Port]:
        pairs = zip(original_numbers(buffers), buffers)
        return [_Port(numbers, bool(buffer.stacked_from)) for numbers, buffer in pairs]


class CompiledProgram:
    """Takes contents to the devices as an executable wants them, calls it, and gives new contents."""

    def __init__(
        self,
        executable: Executable,
        agreements: Sequence[Agreement],
        donated: set[int],
        count_of_results: int,
        nan_in: Callable[[Any], HlopassError | None] | None = None,
    ) -> None:
        """There is an agreement for each input. With `nan_in`, one more result says where a NaN was made."""
        self._nan_in, count_of_results = nan_in, count_of_results + bool(nan_in)
        self.executable, self._agreements, self._donated = executable, agreements, donated
        report = executable.report
        self._arguments, self._results = _Port.of(report.arguments), _Port.of(report.results)
        for ports, count in ((self._arguments, len(agreements)), (self._results, count_of_results)):
            if len({number for port in ports for number in port.numbers}) != count:
                raise executable.module.error("the passes changed the signature by more than stacking")
        if not any(port.is_stacked for port in self._arguments):  # Results then come back apart.
            self._results = [_Port((number,), False) for number in range(count_of_results)]
        self._count_of_results, self._idle_bytes = count_of_results, 0
        self._is_first_call_on_a_cpu = report.target == "cpu" and report.num_devices == 1

    def __call__(self, inputs: Sequence[Contents]) -> list[Contents]:
        slots, label = self.executable._runtime.slots, ""
        is_sending = spans_processes(slots) and any(contents.is_new_to_devices for contents in inputs)
        arrays = [self._placed(port, slot, inputs) for port, slot in zip(self._arguments, slots)]
        if spans_processes(slots):
            for position, value in self._agree(arrays, is_sending=is_sending).items():
                arrays[position] = self._replaced(self._arguments[position], slots[position], inputs, value)
            label = f"call {next(_CALLS_ACROSS_PROCESSES)}"
        self._is_first_call_on_a_cpu = False
        outputs: list[Any] = [None] * self._count_of_results
        for (numbers, is_stacked), array in zip(self._results, self.executable(*arrays)):
            stack = Stack(array) if is_stacked else None
            for row, number in enumerate(numbers):
                name = label and f"{label} {number}"
                outputs[number] = Contents(array=None if stack else array, stack=stack, row=row, label=name)
        if self._nan_in and (error := self._nan_in(to_host([outputs.pop().unstacked()])[0])):
            raise AnomalyError(error.message, error.location, error.notes)
        return outputs

    def _placed(self, port: _Port, slot: Any, inputs: Sequence[Contents]) -> Any:
        numbers, is_stacked = port
        if not is_stacked:
            contents = inputs[numbers[0]]
            array = contents.place(slot, is_donated=numbers[0] in self._donated)
            return array if contents.host is None else self._freeing_hosts([contents], array)
        layers = [inputs[number] for number in numbers]
        stack = layers[0].stack
        is_whole = stack is not None and stack.array is not None and len(stack.array) == len(layers)
        is_in_order = all(layer.stack is stack and layer.row == row for row, layer in enumerate(layers))
        if stack and is_whole and is_in_order:
            placed = slot.place(stack.array)
            stack.array = stack.array if slot.is_padded else placed
            return placed
        return self._freeing_hosts(layers, self._stacked(layers, slot))

    def _stacked(self, layers: Sequence[Contents], slot: Any) -> Any:
        values = [layer.unstacked() for layer in layers]
        are_small = len(values) * np.prod(values[0].shape) <= _LARGEST_HOST_STACK
        if are_small and all(isinstance(value, np.ndarray) for value in values):
            return slot.load(np.stack(values))
        stack = Stack(slot.load_layers(values))
        if len(set(map(id, layers))) == len(layers) and not slot.is_padded:
            for row, layer in enumerate(layers):
                layer.keep(stack=stack, row=row)
        return stack.array

    def _freeing_hosts(self, sent: Sequence[Contents], array: Any) -> Any:
        """Give up PyTorch's own copies of values where one memory, a card's or a CPU's, would hold both."""
        for contents in sent:
            if is_on_a_card(contents.host):
                self._idle_bytes += contents.host.nbytes
                contents.free_host()
            elif self._is_first_call_on_a_cpu:  # Later, the copy is one that eager code has asked for again.
                contents.free_host()
        if self._idle_bytes > _MOST_IDLE_BYTES:
            self._idle_bytes = 0
            torch.cuda.empty_cache()
        return array

    def _agree(self, arrays: Sequence[Any], *, is_sending: bool) -> dict[int, Any]:
        """Return the first process's value for each argument that must take it, by position.

        The state is compared only if a process `is_sending` some of it.
        """
        agreements = [self._agreements[port.numbers[0]] for port in self._arguments]
        programs, senders = from_each_process([int(self.executable.report.hash[-16:], 16), is_sending]).T
        if len(set(programs)) > 1:
            raise HlopassError(
                "the processes of this job have recorded different programs",
                notes=["a number, a shape or a branch that the function takes differs between them"],
            )
        checked = [at for at, agreement in enumerate(agreements) if senders.any() or not agreement.is_state]
        unequal = [checked[number] for number in with_unequal_replicas([arrays[at] for at in checked])]
        for name, is_state, is_seed in map(agreements.__getitem__, unequal):
            if not (is_state or is_seed):
                raise HlopassError(
                    f"{name} is replicated over processes that pass different values for it",
                    notes=["pass the same value in each, or shard it"],
                )
        if differing := [agreements[position].name for position in unequal if agreements[position].is_state]:
            logging.getLogger("hlopass.torch").warning(
                "warning: %s and %d more differ between the processes, so all take those of the first",
                differing[0],
                len(differing) - 1,
            )
        return {position: from_first_process(*to_host([arrays[position]])) for position in unequal}

    def _replaced(self, port: _Port, slot: Any, inputs: Sequence[Contents], value: Any) -> Any:
        """Give an argument the value that another process has for it."""
        array = slot.load(value)
        if self._agreements[port.numbers[0]].is_state:
            stack = Stack(array) if port.is_stacked else None
            for row, number in enumerate(port.numbers):
                inputs[number].keep(array=None if stack else array, stack=stack, row=row)
                inputs[number].free_host()
        return array
