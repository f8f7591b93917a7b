"""Between a module's original signature and the one that `roll-layers{stack-arguments}` gave it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlopass.errors import HlopassError
from hlopass.ir import dtype_named
from hlopass.reports import Buffer
from hlopass.runtime._arrays import host_array


def original_numbers(buffers: Sequence[Buffer]) -> list[tuple[int, ...]]:
    """Return, for each buffer, the numbers that its contents had before they were stacked."""
    layered = {index for buffer in buffers for index in buffer.stacked_from or ()}
    plain = (index for index in itertools.count() if index not in layered)
    return [buffer.stacked_from or (next(plain),) for buffer in buffers]


def unstacked(buffers: Sequence[Buffer]) -> list[Buffer]:
    """The original buffers, in their order. Those that were not stacked kept their order among themselves."""
    layers = {
        index: Buffer(None, buffer.shape[1:], buffer.dtype)
        for buffer in buffers
        for index in buffer.stacked_from or ()
    }
    plain = iter([buffer for buffer in buffers if not buffer.stacked_from])
    count = len(layers) + sum(not buffer.stacked_from for buffer in buffers)
    return [layers.get(index) or next(plain) for index in range(count)]


class Stacking:
    def __init__(self, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        self._arguments = arguments
        self._results = results
        self.has_stacked_results = any(buffer.stacked_from for buffer in results)
        self.argument_count = len(unstacked(arguments))

    def stack_arguments(self, arrays: Sequence[Any]) -> list[Any]:
        layered = {index for buffer in self._arguments for index in buffer.stacked_from or ()}
        plain = (array for index, array in enumerate(arrays) if index not in layered)
        return [_stack(buffer, arrays) if buffer.stacked_from else next(plain) for buffer in self._arguments]

    def unstack_results(self, arrays: Sequence[Any]) -> list[Any]:
        from jax.numpy import unstack  # Iterating would put every layer on one device.

        pairs = list(zip(self._results, arrays))
        layers = {
            index: layer
            for buffer, array in pairs
            if buffer.stacked_from
            for index, layer in zip(buffer.stacked_from, unstack(array))
        }
        plain = [array for buffer, array in pairs if not buffer.stacked_from]
        remaining = iter(plain)
        return [
            layers[index] if index in layers else next(remaining) for index in range(len(layers) + len(plain))
        ]


def _stack(buffer: Buffer, arrays: Sequence[Any]) -> Any:
    dtype, layers = dtype_named(buffer.dtype), []
    for index in buffer.stacked_from or ():
        layer = host_array(arrays[index], dtype, f"arg {index}")
        if (layer.shape, layer.dtype) != (buffer.shape[1:], dtype):
            raise HlopassError(
                f"arg {index} must be {dtype}{list(buffer.shape[1:])}, not {layer.dtype}{list(layer.shape)}"
            )
        layers.append(layer)
    return np.stack(layers)
