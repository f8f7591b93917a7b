"""The graph searches. They work on ops, values, numbers or anything else that can be hashed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(
    starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], known: set[T] | None = None
) -> set[T]:
    """Return the starts, and all that `neighbours` leads to from them in any number of steps.

    To stop at an item, have `neighbours` return nothing for it. To leave one out, have it filtered there.
    With `known`, the search does not go through those items, and adds what it finds to that set.
    """
    found = set[T]() if known is None else known
    pending = [start for start in starts if start not in found]
    found.update(pending)
    while pending:
        for neighbour in neighbours(pending.pop()):
            if neighbour not in found:
                found.add(neighbour)
                pending.append(neighbour)
    return found


def nearest(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> dict[T, T]:
    """Return all that is reachable from the starts, each with the start that is the fewest steps away."""
    origins = {start: start for start in starts}
    pending = deque(origins)
    while pending:
        for neighbour in neighbours(item := pending.popleft()):
            if neighbour not in origins:
                origins[neighbour] = origins[item]
                pending.append(neighbour)
    return origins
