"""The seeds of random draws."""

from __future__ import annotations

from functools import cache

import torch

from hlopass.torch.recorder._graph import Node, Recipe, Value, new_input
from hlopass.torch.state import Type

SEED = Type((), torch.int64)
_MULTIPLIER = 6364136223846793005  # Knuth's, for a linear congruential generator of 64 bits.


class Seeds:
    """A sequence in which each seed comes from the one before, so that equal layers have equal ops."""

    def __init__(self, depth: int = 0) -> None:
        """The draws within one decomposed op have a sequence of their own, one level deeper."""
        self._depth = depth
        self.first = self._last = new_input(SEED)

    @property
    def is_used(self) -> bool:
        return self._last is not self.first

    def take(self) -> Value:
        [self._last] = Node(_advancing(self._depth), [self._last], [SEED]).results
        return self._last


@cache
def _advancing(depth: int) -> Recipe:
    return Recipe("seed", [SEED], [SEED], lambda seed: [seed * _MULTIPLIER + (2 * depth + 1)])
