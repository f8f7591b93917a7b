"""Lets a check compare a module with one that a pass gave another signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hlopass.ir import Module

Translate = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Adapted:
    """A module, and how to call it as the original was called. `check` takes it in place of `after`."""

    module: Module
    arguments: Translate = list
    """It turns the list of the original's arguments into this module's."""
    results: Translate = list
    """It turns the list of this module's results into the original's."""
