"""Calls a compiled step on one set of state tensors, again and again.

A *binding* remembers which holding is each argument. A call looks again only at those that something else has
touched since the last, so its cost in Python hardly grows with the state.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hlopass.compat import tensors
from hlopass.errors import HlopassError
from hlopass.runtime import from_torch
from hlopass.runtime.devices import is_on_a_card, spans_processes
from hlopass.torch._agreement import LOG, agree
from hlopass.torch._step import CompiledStep
from hlopass.torch.state import (
    Group,
    Holding,
    Shelf,
    are_same,
    bring_home,
    holding_of,
    regroup,
    take_to_devices,
    watch_of,
)

# All processes of a job count alike, since they make these calls together.
_CALLS_ACROSS_PROCESSES = itertools.count(1)
_GRADIENT = operator.attrgetter("grad")


def description(tensor: Any) -> Hashable:
    """Return all that a trace takes from a tensor of the state. The watches must be off."""
    return tensor.shape, tensor.dtype, tensor.requires_grad, *map(tuple, tensors.gradient_hooks(tensor))


def no_values() -> HlopassError:
    return HlopassError("a tensor on the meta device has no values to run on", notes=["export needs none"])


class Binding:
    """Its methods must run in the keeper, where no interrupt or signal handler can come in between."""

    def __init__(self, step: CompiledStep, state: Mapping[int, Any]) -> None:
        """`state` has the tensors by the numbers of their inputs."""
        self.step, self._slots = step, step.executable._runtime.slots
        self._inputs = [state.get(number) for number in range(len(step.names))]
        self._groups = {position: self._group(position) for position in step.kept}
        self._state_ids = set(map(id, state.values()))
        self._holdings: dict[int, Holding] = {}
        """They are in the order of the arguments, and so are their arrays on the shelf."""
        with tensors.as_plain():
            self._descriptions = {
                key: list(map(description, each.tensors)) for key, each in self._groups.items()
            }
            self._weights = [each for each in state.values() if each.requires_grad and each.is_leaf]
            self._gradients = list(map(_GRADIENT, self._weights))
            self._cards = [each.device for each in state.values() if is_on_a_card(each)][:1]
        self._numbers: dict[int, tuple[bytes, Any]] = {}
        self._index()

    def _group(self, position: int) -> Group:
        numbers, is_stacked = self.step.arguments[position]
        return Group([self._inputs[number] for number in numbers], is_stacked)

    def _index(self) -> None:
        """Work out the lists that a call goes through, once the holdings have changed."""
        kept, holdings = self.step.kept, self._holdings
        self._shelf = Shelf(holdings)
        self._unheld = [position for position in range(len(self._slots)) if position not in holdings]
        self._updated = {key: result for key in holdings if (result := kept[key]) is not None}
        taken = set(self._updated.values())
        self._delivered = [each for each in range(self.step.result_count) if each not in taken]
        unchanged = (each for key, each in holdings.items() if kept[key] is None and not each.is_ahead)
        self._read_versions = tensors.version_reader(memory for each in unchanged for memory in each.memories)
        self._versions = self._read_versions()

    def stale_positions(self) -> list[int] | None:
        """Return the arguments of the state to look at again, or None if one is no longer what was traced."""
        if self._read_versions() != self._versions:
            touched = list(self._holdings)
        elif len(self._shelf) < len(self._holdings):
            touched = [position for position in self._holdings if position not in self._shelf]
        else:
            touched = []
        stale = [*touched, *filter(self._groups.__contains__, self._unheld)]
        with tensors.as_plain():
            is_as_traced = are_same(list(map(_GRADIENT, self._weights)), self._gradients) and all(
                list(map(description, self._groups[each].tensors)) == self._descriptions[each]
                for each in stale
            )
        return stale if is_as_traced else None

    def __call__(self, stale: list[int], given: Mapping[int, Any], objects: Sequence[Any]) -> Any:
        """Run one step. `given` has the inputs that are no state, by number: tensors, and NumPy scalars."""
        try:
            for number, value in given.items():
                self._inputs[number] = value
            return self._run(stale, objects, [each.device for each in given.values() if is_on_a_card(each)])
        except BaseException:
            self._holdings = {}  # The next call looks at every argument again.
            self._index()
            raise
        finally:
            for number in given:
                self._inputs[number] = None

    def _run(self, stale: list[int], objects: Sequence[Any], cards: Sequence[Any]) -> Any:
        step, call = self.step, ""
        seed = int(torch.randint(2**62, ())) if step.takes_a_seed else 0
        sends_state = self._hold(stale)
        arrays = self._arrays(seed)
        if spans_processes(arrays):
            groups = {
                key: self._group(key)
                for key, each in enumerate(step.arguments)
                if each.numbers[0] < len(step.names)
            }
            seed, call = (
                agree(step, groups, arrays, seed, sends_state),
                f" after call {next(_CALLS_ACROSS_PROCESSES)}",
            )
            self._hold(stale := list(self._groups))
            arrays = self._arrays(seed)
        outputs = step.executable(*arrays)
        self._shelf.update(zip(self._updated, map(outputs.__getitem__, self._updated.values())))
        for position in filter(self._updated.__contains__, stale):
            self._holdings[position].mark_ahead(self._groups[position], self._label(position) + call)
        home = next(iter([*cards, *self._cards]), "cpu")
        return step.deliver({each: outputs[each] for each in self._delivered}, self._inputs, objects, home)

    def _label(self, position: int) -> str:
        return f"'{self.step.name(position)}'"

    def _hold(self, stale: list[int]) -> bool:
        """Find or make a holding for each of these arguments, and return whether any came from the host.

        Any other that turns out to be stale is added to the list.
        """
        others = [key for key in self._unheld if key not in self._groups and self._is_tensor(key)]
        at_home = {key: self._group(key) for key in others if not self._borrowed(key)}
        for key in stale:
            self._holdings.pop(key, None)
            load = functools.partial(self._load, key)
            if found := holding_of(self._groups[key]) or regroup(self._groups[key], self._label(key), load):
                self._holdings[key] = found
            else:
                at_home[key] = self._groups[key]
        # A tensor takes home with it its gradient, and those that are stacked with it or share its storage.
        while any(map(watch_of, leaving := _tensors_in(at_home.values()))):
            bring_home(leaving)
            gone = [key for key, each in self._holdings.items() if each.array is None and key not in at_home]
            at_home |= {key: self._groups[key] for key in gone}
            stale += gone
        numbers = [number for key in at_home for number in self.step.arguments[key].numbers]
        if stale or not self.step.updates.keys().isdisjoint(
            numbers
        ):  # Inputs that are only read may overlap.
            shared = self.step.sharing_memory({number: self._inputs[number] for number in numbers})
            if stale:
                self._take([key for key in at_home if key in self._groups], shared, stale)
        return any(self.step.is_state[number] for number in numbers)

    def _take(self, at_home: Sequence[int], shared: set[int], stale: Sequence[int]) -> None:
        step = self.step
        wanted = {key: self._groups[key] for key in at_home if shared.isdisjoint(step.arguments[key].numbers)}
        holdings = self._holdings | take_to_devices(wanted, self._load, self._label)
        self._holdings = {key: each for key, each in sorted(holdings.items()) if each.array is not None}
        for key in self._holdings.keys() & stale:
            self._holdings[key].array = self._slots[key].place(self._holdings[key].array)
        self._index()
        if (left := self._groups.keys() - self._holdings.keys()) and not step.has_warned:
            step.has_warned = True
            LOG.warning(
                "warning: '%s' and %d more cross to the devices and back at each call, since others can "
                "reach their memory; delete or clone their aliases, such as those in a kept state_dict()",
                step.name(min(left)),
                len(left) - 1,
            )

    def _load(self, position: int, values: Sequence[Any]) -> Any:
        if any(getattr(each, "is_meta", False) for each in values):
            raise no_values()
        slot = self._slots[position]
        return slot.load_layers(values) if self.step.arguments[position].is_stacked else slot.load(*values)

    def _is_tensor(self, position: int) -> bool:
        number = self.step.arguments[position].numbers[0]
        return number < len(self._inputs) and isinstance(self._inputs[number], torch.Tensor)

    def _borrowed(self, position: int) -> Holding | None:
        """Return the holding of an argument that is on the devices already, as an earlier result is."""
        holding, numbers = holding_of(self._group(position)), self.step.arguments[position].numbers
        is_read = holding and holding.is_ahead and self.step.updates.keys().isdisjoint(numbers)
        return holding if is_read and id(self._inputs[numbers[0]]) not in self._state_ids else None

    def _arrays(self, seed: int) -> list[Any]:
        arrays = list(self._shelf.values())
        for position in self._unheld:
            arrays.insert(position, self._sent(position, seed))
        return arrays

    def _sent(self, position: int, seed: int) -> Any:
        """Start sending an argument that has no holding. Nothing here waits for an earlier step."""
        slot, (numbers, is_stacked) = self._slots[position], self.step.arguments[position]
        if numbers[0] == len(self._inputs):
            return slot.place(np.int64(seed))
        if (
            position not in self._groups
            and self._is_tensor(position)
            and (holding := self._borrowed(position))
        ):
            return slot.place(holding.array)
        value, *_ = values = [self._inputs[each] for each in numbers]
        if is_stacked or getattr(value, "is_meta", False):
            return self._load(position, values)
        if isinstance(value, np.generic):  # A learning rate is often the same as before.
            if self._numbers.get(position, (None,))[0] != value.tobytes():
                self._numbers[position] = value.tobytes(), slot.place(value)
            return self._numbers[position][1]
        # It is a copy, because the caller may change the tensor while the step runs.
        return slot.place(value if is_on_a_card(value) else from_torch(value).copy())


def _tensors_in(groups: Iterable[Group]) -> list[Any]:
    return [each for group in groups for each in group.tensors]
