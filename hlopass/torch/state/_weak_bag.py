"""A collection of objects that does not keep them alive, and that cannot lose an interrupt."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch.utils.weak import WeakIdRef

T = TypeVar("T")


class WeakBag(Generic[T]):
    """No Python runs when a member dies. In a `WeakSet` some does, and Python ignores a Ctrl-C there."""

    def __init__(self) -> None:
        self._references: dict[int, Any] = {}

    def add(self, member: T) -> None:
        self._references[id(member)] = WeakIdRef(member, functools.partial(self._references.pop, id(member)))

    def __iter__(self) -> Iterator[T]:
        members = (each() for each in self._references.copy().values())
        return (each for each in members if each is not None)
