"""Tells in little time that nothing has changed, so that a call need not look at each tensor of its state."""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from hlopass.torch.state._weak_bag import WeakBag

T = TypeVar("T")


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _addresses(objects: tuple[Any, ...]) -> bytes:
    """Return the pointers that a tuple holds. Comparing them at once is ten times as fast as `are_same`."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)


class Snapshot:
    """The objects that some dictionaries, lists and sets hold. Comparing them runs no Python for each."""

    def __init__(self, containers: Iterable[Any], keyed: Iterable[dict[Any, Any]]) -> None:
        """Keys are compared only for the `keyed` ones. The others tell a change by their values or sizes."""
        distinct = {id(each): each for each in containers}.values()
        # A container that is empty only has to stay so, and most of a module's are.
        self._empty = [each for each in distinct if not each]
        self._filled, self._keyed = list(filter(None, distinct)), list(filter(None, keyed))
        self._kept = self._contents()  # No other object can take the address of one that is alive.
        self._sizes, self._addresses = list(map(len, self._filled)), _addresses(self._kept)

    def _contents(self) -> tuple[Any, ...]:
        contents = gc.get_referents(*self._filled)
        contents += itertools.chain.from_iterable(self._keyed)
        return tuple(contents)

    def is_current(self) -> bool:
        has_same_sizes = list(map(len, self._filled)) == self._sizes and not any(self._empty)
        return has_same_sizes and _addresses(self._contents()) == self._addresses


class Memo(dict[Hashable, T]):
    """What a function remembers of its state. All are emptied when a watched tensor's metadata is set."""

    _all: ClassVar[WeakBag[Memo[Any]]] = WeakBag()

    def __init__(self) -> None:
        self._all.add(self)

    @classmethod
    def clear_all(cls) -> None:
        for each in cls._all:
            each.clear()
