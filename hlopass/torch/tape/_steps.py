"""The *tape*: the ops that a function has run before. Calls that begin alike share a branch of it.

A step's *key* is all that decides its results' geometry, and what program it belongs to:

    (op, positional entries, named entries, default dtype, precisions)

| Argument | Entry | Its number |
|---|---|---|
| A tensor | `(slot, shape, strides, dtype, is_conj, is_neg)` | Its offset |
| A 0-d tensor on the host | `(None, dtype)` | Its value |
| A Python number | Its class | Itself |
| A list | A list of entries | |
| Anything else | Itself | |

A *slot* numbers a storage, in the order of first use. A step whose key is a `Layout` only gives a slot to a
tensor from outside. The numbers are constants of the program until they are seen to change, and its inputs
from then on.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.compat import tensors
from hlopass.torch.recorder import Check, Dispatch, way_between
from hlopass.torch.state import PENDING, Geometry, Layout, TensorMemory, new_tensor
from hlopass.torch.tracing import Place

_MOST_PROGRAMS = 128
_is_inference_mode = torch.is_inference_mode_enabled


class MovingView(NamedTuple):
    """An operand whose offset varies, as `cache[:, position]` does."""

    base: Geometry
    view: Geometry

    def starts_at(self, offset: int) -> Sequence[int] | None:
        """Return where the slices start, or None if the view needs other slices at this offset."""
        first, way = (way_between(self.base, view) for view in (self.view, self.view._replace(offset=offset)))
        return way.starts if first and way and way.stages == first.stages else None


class TapeStep:
    """One op of a tape, with all that a repeated call needs in order to go on without planning it."""

    check: Check | None = None
    constant: Any = None
    """The value of an input that is part of the program."""
    refusal: Exception | None = None
    """Why the op runs in PyTorch. Such a step has no children."""
    seeds = 0
    """How many seeds it draws. They follow its varying numbers."""
    results: Sequence[Pool] = ()
    """Where each new tensor comes from."""
    written: Sequence[int] = ()
    assemble: Callable[[Sequence[Any], Sequence[Any]], Any] | None = None
    """It makes the return value of the new tensors and the operands. It is None for one new tensor."""
    is_rigid = False
    """Whether its lowering needs the numbers that are still constants."""
    varying: Sequence[int] = ()
    keeps: frozenset[int] = frozenset()
    """The slots that a read at this step computes on the side, since later reads needed them."""

    def __init__(self, key: Any, numbers: list[Any], parent: TapeStep | None, place: Place | None) -> None:
        self.key, self.numbers, self.parent, self.place = key, numbers, parent, place
        self.children: list[TapeStep] = []
        """The steps that have followed it, the latest first."""
        self.plans: dict[Hashable, list[Any]] = {}
        """The ways to compute values at this point, by what was wanted."""
        self.windows: dict[int, MovingView] = {}
        self._fixed: list[int] = []

    def vary(self, indices: Sequence[int], windows: dict[int, MovingView]) -> None:
        self.varying, self.windows = indices, windows
        self._fixed = [index for index in range(len(self.numbers)) if index not in indices]

    def inputs_among(self, numbers: list[Any]) -> list[Any] | None:
        """Return the values of the varying numbers, or None if these numbers need another program."""
        if not self.varying:
            return [] if numbers == self.numbers else None
        for index in self._fixed:
            if numbers[index] != self.numbers[index]:
                return None
        if not self.windows:
            return [numbers[index] for index in self.varying]
        values: list[Any] = []
        for index in self.varying:
            window = self.windows.get(index)
            if (found := window.starts_at(numbers[index]) if window else [numbers[index]]) is None:
                return None
            values += found
        return values

    def failure(self) -> Exception:
        """Return the error to raise when the step's check does not hold."""
        assert self.check and self.place
        return self.check.error(f"{self.place.file}:{self.place.line}: {self.check.message}")

    def numbered_entries(self) -> Iterator[Any]:
        """Yield the entry that each of the numbers belongs to."""
        return _numbered([*self.key[1], *self.key[2].values()])


def _numbered(entries: list[Any]) -> Iterator[Any]:
    for entry in entries:
        if type(entry) is list:
            yield from _numbered(entry)
        elif has_number(entry):
            yield entry


def has_number(entry: Any) -> bool:
    """Return whether an entry of a key stands for a tensor or a number, whose value is among the numbers."""
    return type(entry) is tuple or entry is int or entry is float


class Tape:
    """The tree of steps of one function, and all else that its calls remember of one another."""

    def __init__(self, *, tries_lowerings: bool = True) -> None:
        self.root = TapeStep(None, [], None, None)
        self.dispatch = Dispatch(tries_lowerings=tries_lowerings)
        self.module_paths: dict[int, str] = {}
        self.reported: set[Hashable] = set()
        """What the user has been warned of."""
        self.lengths: dict[Hashable, int | None] = {}
        """What `RaggedTensors` remembers from call to call."""
        self._pools: weakref.WeakValueDictionary[Layout, Pool] = weakref.WeakValueDictionary()
        self._ends: OrderedDict[TapeStep, None] = OrderedDict()

    def pool_of(self, layout: Layout) -> Pool:
        return self._pools.get(layout) or self._pools.setdefault(layout, Pool(layout))

    def note_use(self, end: TapeStep) -> None:
        """Note that a branch has ended here, and forget the one that has gone unused for longest."""
        self._ends[end] = None
        self._ends.move_to_end(end)
        if len(self._ends) > _MOST_PROGRAMS:
            step = self._ends.popitem(last=False)[0]
            step.plans.clear()
            while step.parent and step not in self._ends and all(child.refusal for child in step.children):
                if step in step.parent.children:
                    step.parent.children.remove(step)
                step = step.parent


class Spare:
    """A pending memory that is handed out again. Most die before their call ends, and making one is slow.

    One blank keeps its storage alive, and the user never gets that.
    """

    __slots__ = ("_count", "_storage", "home", "memory", "template")

    def __init__(self, layout: Layout, home: list[Spare]) -> None:
        self.template, self.memory = new_tensor(layout, PENDING)
        self.home = home
        """The list in which it waits."""
        self.template.is_spare = True
        self._storage = tensors.storage_of(self.template)
        self._count = tensors.counter_of_tensors_on(self._storage)

    def __call__(self) -> TensorMemory | None:
        """Return the memory if the user has a tensor on it, as a weak reference would."""
        return self.memory if self._count() > tensors.ONE_TENSOR else None


class Pool:
    """The spares of one layout."""

    __slots__ = ("__weakref__", "_free", "layout")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._free: tuple[list[Spare], list[Spare]] = [], []  # Inference mode has tensors of its own.

    def take(self) -> Spare:
        free = self._free[_is_inference_mode()]
        return free.pop() if free else Spare(self.layout, free)


def living(references: list[Any]) -> list[TensorMemory]:
    """Return the memories that are in use, and give the other spares back. Neither stays in the list."""
    memories = []
    for slot, reference in enumerate(references):
        if memory := reference():
            memories.append(memory)
            references[slot] = weakref.ref(memory)
        elif type(reference) is Spare:
            reference.memory.segment, references[slot] = None, no_memory
            reference.home.append(reference)
    return memories


def no_memory() -> None:
    return None
