"""The static arguments of `spread`. Equal ragged dots have equal ones, and so are traced once."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    platform: str
    left: tuple[int, ...]
    """The order of the left operand's dimensions that puts the rows first."""
    right: tuple[int, ...]
    """The order that puts the right operand's groups first, if it has any, and then what is summed over."""
    dtype: str
    precision: str | None


@dataclass(frozen=True)
class Axes:
    """The mesh's axes. All of them split the rows."""

    experts: tuple[str, ...]
    others: tuple[str, ...]
