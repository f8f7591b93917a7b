"""The kernel that can do any attention: its decomposition, on one block of the scores at a time.

A block is some queries of some heads, with all the keys that their band reaches. So the memory that it needs
grows only with the number of keys.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hlopass.composites import Attention, EmptyRows

_FEWEST_ROWS, _MOST_ROWS, _SUBLANES = 128, 256, 8


class _Run(NamedTuple):
    """Consecutive blocks of one shape, which are one loop."""

    firsts: range
    """The first query of each block."""
    rows: int
    width: int
    """The number of keys that each block reads."""


@dataclass(frozen=True)
class Blocks:
    most_scores: int
    """A block takes as many heads as have this many scores, and at least one."""
    stages: int = 4
    """A causal attention has up to this many widths of block. Each skips more keys, and is compiled apart."""
    widens: bool = False
    """Whether all results are gathered in float32. A CPU may widen a whole array to update a part."""

    def attend(self, attention: Attention, q: Array, k: Array, v: Array, *rest: Array) -> Sequence[Array]:
        zero = zero_after(q)
        output = jnp.full((*q.shape[:-1], v.shape[-1]), zero, jnp.float32 if self.widens else v.dtype)
        output, logsumexp = self._filled(attention, [q, k, v, *rest], [output, jnp.full(q.shape[:-1], zero)])
        return output.astype(v.dtype), logsumexp

    def pull_back(self, attention: Attention, *arrays: Array) -> Sequence[Array]:
        q, k, v, _, _, _, _, gradient, *_ = arrays
        zero = zero_after(gradient)
        results = [jnp.full(q.shape, zero, jnp.float32 if self.widens else q.dtype)]
        results += [jnp.full(k.shape, zero), jnp.full(v.shape, zero)]
        if attention.gradient_of is not None:
            sizes = (*q.shape[:-1], k.shape[-2], q.shape[-2] + k.shape[-2] - 1)
            dims = attention.dimensions([array.shape for array in arrays])[1][-1]
            results.append(jnp.full([1 if dim is None else sizes[dim] for dim in dims], zero))
        dq, dk, dv, *of_bias = self._filled(attention, arrays, results)
        return [dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), *of_bias]

    def _filled(self, attention: Attention, arrays: Sequence[Array], results: list[Array]) -> list[Array]:
        (*heads, queries, _), keys = arrays[0].shape, arrays[1].shape[-2]
        # A row that sees no key may give weight to all of them, and then none can be skipped.
        skips = attention.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO)
        behind = attention.behind if skips and attention.behind is not None else queries
        ahead = attention.ahead if skips and attention.ahead is not None else keys
        for run in self._runs(queries, keys, behind, ahead):
            tile = _largest_tile(heads, self.most_scores // (run.rows * run.width))
            shape = [*tile, run.rows, run.width, run.rows + run.width - 1]
            results = _with_run(attention, run, shape, behind, arrays, results)
        return results

    def _runs(self, queries: int, keys: int, behind: int, ahead: int) -> Iterator[_Run]:
        """Split the queries evenly, and round the width of each block up to that of its stage."""
        most = _MOST_ROWS
        if behind < queries or ahead < keys:
            most = min(most, max(_FEWEST_ROWS, queries // self.stages))
        count = math.ceil(queries / most)
        rows = rounded_up(queries, count * _SUBLANES) // count if queries % count else queries // count
        widths = {
            first: max(1, min(keys, first + rows + ahead) - max(0, first - behind))
            for first in range(0, queries, rows)
        }
        widest, step = max(widths.values()), rounded_up(math.ceil(keys / self.stages), rows)

        def shape_at(first: int) -> tuple[int, int]:
            return min(rows, queries - first), min(widest, rounded_up(widths[first], step))

        for shape, group in itertools.groupby(widths, shape_at):
            firsts = list(group)
            yield _Run(range(firsts[0], firsts[-1] + 1, rows), *shape)


def zero_after(array: Array) -> Array:
    """Return a float32 zero that exists only once the array does, for a loop's results to start as.

    With a constant, XLA may fill the results of all layers at the outset. A barrier would do too, but
    `rematerialize` leaves a layer that has one alone.
    """
    return (array[(0,) * array.ndim] > jnp.inf).astype(jnp.float32)


def _with_run(
    attention: Attention,
    run: _Run,
    shape: list[int],
    behind: int,
    arrays: Sequence[Array],
    results: list[Array],
) -> list[Array]:
    """Put the run's blocks, which have these sizes of the composite's dimensions, into the results."""
    operand_dims, result_dims = attention.dimensions([array.shape for array in arrays])
    counts = [whole // size for whole, size in zip(arrays[0].shape[:-2], shape)] + [len(run.firsts)]
    spare_keys = arrays[1].shape[-2] - run.width

    def with_block(number: Array | int, results: list[Array]) -> list[Array]:
        *tile, row = _digits(number, counts)
        first_query = run.firsts.start + row * run.firsts.step
        first_key = (
            jnp.clip(first_query - behind, 0, spare_keys) if spare_keys and behind < run.firsts[-1] else 0
        )
        corner = [*(index * size for index, size in zip(tile, shape)), first_query, first_key]
        corner.append(first_key - first_query + arrays[0].shape[-2] - run.rows)  # It is the least distance.

        def starts(dims: Sequence[int | None]) -> list[Array]:
            return [jnp.int32(0 if dim is None else corner[dim]) for dim in dims]

        def part(array: Array, dims: Sequence[int | None]) -> Array:
            sizes = [size if dim is None else shape[dim] for dim, size in zip(dims, array.shape)]
            return lax.dynamic_slice(array, starts(dims), sizes, allow_negative_indices=False)

        def put(result: Array, block: Array, dims: Sequence[int | None]) -> Array:
            is_shared = attention.is_backward and dims is not result_dims[0]  # Only dq has a block to itself.
            block = part(result, dims) + block if is_shared else block.astype(result.dtype)
            return lax.dynamic_update_slice(result, block, starts(dims), allow_negative_indices=False)

        blocks = attention.block(*map(part, arrays, operand_dims), offset=first_query - first_key)
        return list(map(put, results, blocks, result_dims))

    trips = math.prod(counts)
    if trips == 1:
        return with_block(0, results)
    return list(lax.fori_loop(jnp.int32(0), jnp.int32(trips), with_block, results))


def _digits(number: Array | int, counts: Sequence[int]) -> list[Array | int]:
    """Return the index that has this number in an array of the shape `counts`."""
    strides = [math.prod(counts[dim + 1 :]) for dim in range(len(counts))]
    return [
        lax.rem(lax.div(number, jnp.int32(stride)), jnp.int32(count)) if count > 1 else 0
        for count, stride in zip(counts, strides)
    ]


def _largest_tile(shape: Sequence[int], most: int) -> list[int]:
    """Return sizes that divide the shape's and have up to `most` elements, the last dimension first."""
    tile = list[int]()
    for whole in reversed(shape):
        room = max(1, min(whole, most // math.prod(tile)))
        tile.insert(0, next(size for size in range(room, 0, -1) if whole % size == 0))
    return tile


def rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
