"""Gives each random draw a seed, which is computed from the one that the module takes.

A draw takes a number from the real generator that it names, and is known by that number. So where the
function restores a generator, as a checkpoint does, it meets the same numbers again and repeats its draws.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.torch.recorder._graph import Node, Recipe, Type, Value, new_constant, new_input

SEED = Type((), torch.int64)
_MULTIPLIER = 6364136223846793005  # Knuth's, for a linear congruential generator of 64 bits.


class Seeds:
    """A sequence in which each seed comes from the one before, so that equal layers have equal ops."""

    def __init__(self, depth: int = 0) -> None:
        """The draws within one decomposed op have a sequence of their own, one level deeper."""
        self.depth = depth
        self.first = self._last = new_input(SEED)

    @property
    def is_used(self) -> bool:
        return self._last is not self.first

    def take(self, generator: Any) -> Value:
        [self._last] = Node(_advancing(self.depth), [self._last], [SEED]).results
        return self._last


@cache
def _advancing(depth: int) -> Recipe:
    return Recipe("seed", [SEED], [SEED], lambda seed: [seed * _MULTIPLIER + (2 * depth + 1)])


class Draws(Seeds):
    """The sequence of the function itself."""

    def __init__(self) -> None:
        super().__init__()
        self._by_number: dict[int, Value] = {}
        self._restoring = ExitStack()
        self._outer_seeds: dict[int, int] = {}
        self._own: dict[int, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """After the block, the user's generators are as they were."""
        with self._restoring, dispatching.noting_new_generators(self._note_own):
            self._borrow(torch.default_generator)
            yield

    def take(self, generator: Any) -> Value:
        generator = generator or torch.default_generator
        key = dispatching.generator_id(generator)
        if key not in self._own and key not in self._outer_seeds:
            self._restoring.callback(generator.set_state, generator.get_state())
            self._outer_seeds[key] = generator.initial_seed()
        number = torch.randint(2**62, (), generator=generator, device=generator.device).cpu()
        if generator.initial_seed() != self._outer_seeds.get(key):
            return new_constant(number)  # The function seeded it, so each eager call would draw the same.
        if int(number) not in self._by_number:
            self._by_number[int(number)] = super().take(generator)
        return self._by_number[int(number)]

    def _borrow(self, generator: Any) -> None:
        """Give a generator a seed that the function cannot choose, so that any `manual_seed` shows."""
        self._restoring.callback(generator.set_state, generator.get_state())
        self._outer_seeds[dispatching.generator_id(generator)] = generator.seed()

    def _note_own(self, generator: Any) -> None:
        self._own[dispatching.generator_id(generator)] = generator
