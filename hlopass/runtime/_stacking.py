"""Between a module's original signature and the one that `roll-layers{stack-arguments}` gave it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from hlopass.compat import xla
from hlopass.errors import HlopassError
from hlopass.ir import dtype_named
from hlopass.reports import Buffer
from hlopass.runtime._arrays import host_array

T = TypeVar("T")


def original_numbers(buffers: Sequence[Buffer]) -> list[tuple[int, ...]]:
    """Return, for each buffer, the numbers that its contents had before they were stacked.

    Those that were not stacked kept their order among themselves.
    """
    layered = {index for buffer in buffers for index in buffer.stacked_from or ()}
    plain = (index for index in itertools.count() if index not in layered)
    return [buffer.stacked_from or (next(plain),) for buffer in buffers]


def unstacked(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Return the original buffers, in their order."""

    def layers(buffer: Buffer) -> list[Buffer]:
        return [Buffer(None, buffer.shape[1:], buffer.dtype)] * buffer.shape[0]

    return _in_original_order(buffers, buffers, layers)


def _in_original_order(
    buffers: Sequence[Buffer], items: Sequence[T], split: Callable[[T], Iterable[T]]
) -> list[T]:
    """There is an item for each buffer, and `split` gives the layers of one that is stacked."""
    numbered: dict[int, T] = {}
    for buffer, numbers, item in zip(buffers, original_numbers(buffers), items):
        numbered.update(zip(numbers, split(item) if buffer.stacked_from else [item]))
    return [item for _, item in sorted(numbered.items())]


class Stacking:
    def __init__(self, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        self._arguments = list(zip(arguments, original_numbers(arguments)))
        self._results = results
        self.has_stacked_results = any(buffer.stacked_from for buffer in results)
        self.argument_count = len({number for _, numbers in self._arguments for number in numbers})
        """How many arguments there were before stacking. One may be in several layers."""
        self._stacks = [(index, each.shape) for index, each in enumerate(arguments) if each.stacked_from]

    def is_stacked(self, arrays: Sequence[Any]) -> bool:
        """Whether these are the arguments after stacking. Their number may be the same as before."""
        return (
            bool(self._stacks)
            and len(arrays) == len(self._arguments)
            and (
                len(arrays) != self.argument_count
                or all(np.shape(xla.key_data(arrays[index])) == shape for index, shape in self._stacks)
            )
        )

    def stack_arguments(self, arrays: Sequence[Any]) -> list[Any]:
        return [
            _stack(buffer, arrays) if buffer.stacked_from else arrays[numbers[0]]
            for buffer, numbers in self._arguments
        ]

    def unstack_results(self, arrays: Sequence[Any]) -> list[Any]:
        from jax.numpy import unstack  # Iterating would put every layer on one device.

        return _in_original_order(self._results, arrays, unstack)


def _stack(buffer: Buffer, arrays: Sequence[Any]) -> Any:
    dtype, layers = dtype_named(buffer.dtype), []
    for index in buffer.stacked_from or ():
        layer = host_array(xla.key_data(arrays[index]), dtype, f"arg {index}")
        if (layer.shape, layer.dtype) != (buffer.shape[1:], dtype):
            raise HlopassError(
                f"arg {index} must be {dtype}{list(buffer.shape[1:])}, not {layer.dtype}{list(layer.shape)}"
            )
        layers.append(layer)
    return np.stack(layers)
