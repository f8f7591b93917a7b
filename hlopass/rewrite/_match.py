"""The outcome of matching an expression at an op."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from hlopass.errors import SourceLocation
from hlopass.ir import Op


class Through(enum.Flag):
    """The ops that may stand between those of an expression."""

    NOTHING = 0
    CALLS = enum.auto()
    RESHAPES = enum.auto()
    TRANSPOSES = enum.auto()
    BROADCASTS = enum.auto()
    CONVERTS = enum.auto()
    CONSTRAINTS = enum.auto()
    LAYOUT = RESHAPES | TRANSPOSES | BROADCASTS
    EVERYTHING = CALLS | LAYOUT | CONVERTS | CONSTRAINTS


@dataclass(frozen=True)
class Match:
    """What an expression captured. `match[name]` is a value, or the array of a constant."""

    root: Op
    captures: Mapping[str, Any]
    ops: tuple[Op, ...]
    """The ops that the expression names, root first.

    With `Through.CALLS`, some may be in a called function.
    """
    skipped: tuple[Op, ...]
    """The ops that it saw through."""
    _spots: tuple[tuple[str, Any], ...] = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    def op(self, name: str) -> Op:
        """Return the producer of a captured value."""
        if (producer := self.captures[name].producer) is None:
            raise self.root.error(f"the capture '{name}' is an argument, and not an op's result")
        return cast(Op, producer)

    def is_aligned(self, *names: str) -> bool:
        """Whether each dimension of these captures, wherever they matched, became the same one of the root.

        Dimensions of size 1 and those that a `reduce` removes do not count. A rule that sees through
        reshapes, transposes or broadcasts needs this, since they can pair any dimension with any other.
        """
        return all(spot.is_aligned for name, spot in self._spots if name in names)


class Miss(NamedTuple):
    """Why an expression does not match: the failure of the attempt that got furthest."""

    reason: str
    location: SourceLocation
    matched: int
    """How many ops had matched by then."""
    is_near: bool
    """Whether those were at least two, and at least half of the fewest that the expression needs."""

    def __str__(self) -> str:
        return f"{self.reason} at {self.location}"
