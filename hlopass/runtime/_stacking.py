"""Between a module's original signature and the one that `roll-layers` or `stack-ranks` gave it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from hlopass.compiling import Buffer

T = TypeVar("T")


def original_numbers(buffers: Sequence[Buffer]) -> list[tuple[int, ...]]:
    """Return, for each buffer, the numbers that its contents had before they were stacked.

    Those that were not stacked kept their order among themselves.
    """
    return numbers_before_stacking([buffer.stacked_from for buffer in buffers])


def numbers_before_stacking(stacked_from: Sequence[tuple[int, ...] | None]) -> list[tuple[int, ...]]:
    layered = {index for numbers in stacked_from for index in numbers or ()}
    plain = (index for index in itertools.count() if index not in layered)
    return [numbers or (next(plain),) for numbers in stacked_from]


def unstacked(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Return the original buffers, in their order."""

    def layers(buffer: Buffer) -> list[Buffer]:
        return [Buffer(None, buffer.shape[1:], buffer.dtype)] * buffer.shape[0]

    return in_original_order(buffers, buffers, layers)


def rank_dimension(buffer: Buffer) -> int:
    """Return where `stack-ranks` has put the rows of the ranks. A stack of layers keeps those first."""
    return 1 if buffer.stacked_from else 0


def of_one_rank(buffer: Buffer) -> Buffer:
    dim = rank_dimension(buffer)
    return replace(buffer, shape=(*buffer.shape[:dim], *buffer.shape[dim + 1 :]))


def in_original_order(
    buffers: Sequence[Buffer], items: Sequence[T], split: Callable[[T], Iterable[T]]
) -> list[T]:
    """Put the buffers' items in the order before stacking. `split` gives the layers of a stacked one."""
    numbered: dict[int, T] = {}
    for buffer, numbers, item in zip(buffers, original_numbers(buffers), items):
        numbered.update(zip(numbers, split(item) if buffer.stacked_from else [item]))
    return [item for _, item in sorted(numbered.items())]
