"""Lets an executable be called as its module was before passes changed the signature.

The caller may pass layers that are not stacked, one rank's shapes where the executable has a row for each
rank, and the arguments that only an exported function has. The results then have that form too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.numpy import unstack

from hlopass.compat.tracing import x64_enabled
from hlopass.compat.xla import key_data
from hlopass.compiling import Buffer, Report
from hlopass.errors import HlopassError
from hlopass.ir import CallingConvention, dtype_named
from hlopass.runtime._arrays import host_array
from hlopass.runtime._stacking import (
    in_original_order,
    of_one_rank,
    original_numbers,
    rank_dimension,
    unstacked,
)
from hlopass.targets import Target


class CallAdapter:
    """Turns a caller's arrays into the executable's, and its results back."""

    def __init__(self, report: Report, convention: CallingConvention) -> None:
        self._report, self._convention = report, convention
        self._arguments = list(zip(report.arguments, original_numbers(report.arguments)))
        self._has_stacked_results = any(buffer.stacked_from for buffer in report.results)
        self._original_count = len({number for _, numbers in self._arguments for number in numbers})
        """How many arguments there were before stacking. One may be in several layers."""
        self._stacks = [
            (index, buffer.shape) for index, buffer in enumerate(report.arguments) if buffer.stacked_from
        ]

    def arguments(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return an array for each of the executable's arguments."""
        arrays = self._of_the_entry(arrays)
        if self._report.ranks:
            labels = map("arg {}".format, range(len(arrays)))
            arrays = list(map(_for_every_rank, arrays, self._buffers_of(arrays), labels))
        if self._is_stacked(arrays):
            return arrays
        return [
            _stack(buffer, arrays) if buffer.stacked_from else arrays[numbers[0]]
            for buffer, numbers in self._arguments
        ]

    def results(self, results: list[jax.Array], arrays: Sequence[Any]) -> list[jax.Array]:
        """Return the results in the form of the caller's `arrays`. If they have it, it is the same list."""
        given, buffers = self._of_the_entry(arrays), self._report.results
        if self._report.ranks and given and all(map(_lacks_rows, given, self._buffers_of(given))):
            with x64_enabled(True):
                results = list(map(_of_first_rank, results, buffers))
        if self._has_stacked_results and not self._is_stacked(given):
            return in_original_order(buffers, results, layers_of)
        return results

    def _is_stacked(self, arrays: Sequence[Any]) -> bool:
        """Whether these are the arguments after stacking. Their number may be the same as before."""
        if not self._stacks or len(arrays) != len(self._arguments):
            return False
        have_the_shapes = (np.shape(key_data(arrays[index])) == shape for index, shape in self._stacks)
        return len(arrays) != self._original_count or all(have_the_shapes)

    def _buffers_of(self, arrays: Sequence[Any]) -> Sequence[Buffer]:
        arguments = self._report.arguments
        return arguments if self._is_stacked(arrays) else unstacked(arguments)

    def _of_the_entry(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Leave out the arguments that only the exported function has. The rest may be stacked or not."""
        counts = count, original = len(self._arguments), self._original_count
        if len(arrays) in counts:
            return arrays
        if len(arrays) == self._convention.argument_count:
            return [arrays[index] for index in self._convention.kept_arguments]
        if len(arrays) - 1 in counts and self._is_own_platform_index(arrays[0]):
            return arrays[1:]
        also = f", or {original} before stacking" if original != count else ""
        raise HlopassError(f"the executable takes {count} arguments{also}, not {len(arrays)}")

    def _is_own_platform_index(self, array: Any) -> bool:
        """Whether this is the platform's index. Compiling made it a constant, but a caller may pass it."""
        platform, platforms = Target(self._report.target).platform, self._convention.platforms
        return platform in platforms and np.array_equal(array, platforms.index(platform))


def _lacks_rows(array: Any, buffer: Buffer) -> bool:
    return tuple(getattr(key_data(array), "shape", ())) == of_one_rank(buffer).shape


def _for_every_rank(array: Any, buffer: Buffer, label: str) -> Any:
    """Give each rank a copy of an array that has one rank's shape."""
    if not _lacks_rows(array, buffer):
        return array
    own = host_array(key_data(array), dtype_named(buffer.dtype), label)
    return np.broadcast_to(np.expand_dims(own, rank_dimension(buffer)), buffer.shape)


def _of_first_rank(result: jax.Array, buffer: Buffer) -> jax.Array:
    return jax.lax.index_in_dim(result, 0, rank_dimension(buffer), keepdims=False)


def layers_of(stack: jax.Array) -> list[jax.Array]:
    """Take a stack apart on the devices. Iterating over it would put every layer on one device."""
    with x64_enabled(True):
        return list(unstack(stack))


def _stack(buffer: Buffer, arrays: Sequence[Any]) -> Any:
    dtype, layers = dtype_named(buffer.dtype), []
    for index in buffer.stacked_from or ():
        layer = host_array(key_data(arrays[index]), dtype, f"arg {index}")
        if (layer.shape, layer.dtype) != (buffer.shape[1:], dtype):
            raise HlopassError(
                f"arg {index} must be {dtype}{list(buffer.shape[1:])}, not {layer.dtype}{list(layer.shape)}"
            )
        layers.append(layer)
    return np.stack(layers)
