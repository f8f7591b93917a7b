"""The first choice for a GPU: cuDNN's attention.

It takes `[batch, length, heads, features]`. That is how a projection gives its result, so with no padding XLA
cancels the transposes here against those that made the composite's operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from hlopass.composites import Attention
from hlopass.jax import cudnn_attention, cudnn_gradients
from hlopass.passes.lower_attention._blocks import Blocks, zero_after
from hlopass.passes.lower_attention._cudnn_limits import MOST_SEQUENCES, padded_width
from hlopass.passes.lower_attention._sequences import (
    NO_SEQUENCE,
    Gathered,
    InPlace,
    Sequences,
    Side,
    sequences_of,
)

# cuDNN sizes its workspace as if each sequence were a whole example long, so a call takes only this many for
# each example.
_SLOTS_PER_EXAMPLE = 8
# A query with this log-sum-exp gives no weight to any key.
_WEIGHTLESS = 1e30


@dataclass(frozen=True)
class Cudnn:
    """The kernel for an attention with no padding and no packing."""

    def attend(self, attention: Attention, q: Array, k: Array, v: Array, *_: Array) -> tuple[Array, Array]:
        rank, width = _batch_rank(k), padded_width(q, v)
        output, normalizer = cudnn_attention(
            *(_by_token(array, rank, width) for array in (q, k, v)), **_band(attention)
        )
        return _by_head(output, rank, (*q.shape[:-1], v.shape[-1])), normalizer.reshape(q.shape[:-1])

    def pull_back(self, attention: Attention, *arrays: Array) -> list[Array]:
        q, k, v, _, _, output, normalizer, gradient = arrays
        rank, width = _batch_rank(k), padded_width(q, v)
        found = cudnn_gradients(
            *(_by_token(array, rank, width) for array in (q, k, v)),
            output=_by_token(output, rank, width),
            logsumexp=normalizer.reshape(math.prod(q.shape[:rank]), -1, q.shape[-2]),
            output_gradient=_by_token(gradient, rank, width),
            **_band(attention),
        )
        return [_by_head(array, rank, like.shape) for array, like in zip(found, (q, k, v))]


@dataclass(frozen=True)
class CudnnOnSequences:
    """The kernel for a padded or packed attention. Each head of keys is an example, as it has its own mask.

    cuDNN gets the sequences that the mask has at run time, in as many calls as they need. An example whose
    mask is not made of sequences, such as a causal one with a hole, goes through `blocks` instead.
    """

    takes_offsets: bool
    blocks: Blocks

    def attend(self, attention: Attention, q: Array, k: Array, v: Array, *real: Array) -> Sequence[Array]:
        sequences, width = sequences_of(attention, *real), padded_width(q, v)
        by_token = [_by_token(array, 1, width) for array in (q, k, v)]

        def call(queries: Side, keys: Side, results: Sequence[Array]) -> list[Array]:
            moved = _there(queries, keys, *by_token)
            output, normalizer = cudnn_attention(*moved, **_mask(attention, queries, keys))
            found = queries.back(output), queries.normalizer_back(normalizer)
            return [_where(queries.holds & sequences.sees, *pair) for pair in zip(found, results)]

        zero = zero_after(q)
        empty = [jnp.full_like(by_token[0], zero), jnp.full(by_token[0].shape[:-1], zero + Attention.LOWEST)]
        output, normalizer = self._in_calls(call, sequences, real[0].dtype == bool, empty)
        results = [_by_head(output, 1, (*q.shape[:-1], v.shape[-1])), normalizer.swapaxes(1, 2)]
        return _with_irregular(partial(self.blocks.attend, attention), sequences, [q, k, v, *real], results)

    def pull_back(self, attention: Attention, *arrays: Array) -> Sequence[Array]:
        q, k, v, *real, output, normalizer, gradient = arrays
        sequences, width = sequences_of(attention, *real), padded_width(q, v)
        by_token = [_by_token(array, 1, width) for array in (q, k, v)]
        normalizer = _where(sequences.sees, normalizer.swapaxes(1, 2), _WEIGHTLESS)
        output, gradient = (_by_token(array, 1, width) for array in (output, gradient))

        def call(queries: Side, keys: Side, results: Sequence[Array]) -> list[Array]:
            sides = queries, keys, keys
            found = cudnn_gradients(
                *_there(queries, keys, *by_token),
                output=queries.there(output),
                logsumexp=queries.normalizer_there(normalizer),
                output_gradient=queries.there(gradient),
                **_mask(attention, queries, keys),
            )
            return [_where(side.holds, side.back(new), old) for side, new, old in zip(sides, found, results)]

        empty = [jnp.full_like(array, zero_after(gradient)) for array in by_token]
        found = self._in_calls(call, sequences, real[0].dtype == bool, empty)
        results = [_by_head(array, 1, like.shape) for array, like in zip(found, (q, k, v))]
        return _with_irregular(partial(self.blocks.pull_back, attention), sequences, arrays, results)

    def _in_calls(
        self,
        call: Callable[..., list[Array]],
        sequences: Sequences,
        is_only_padded: bool,
        results: list[Array],
    ) -> list[Array]:
        """Let `call` fill in the `results` for some sequences at a time, until it has had them all."""
        both = sequences.of_queries, sequences.of_keys
        if is_only_padded:
            return call(*(Gathered(numbers, 0) for numbers in both), results)
        counts, slots = sequences.of_keys.max(1) + 1, _SLOTS_PER_EXAMPLE * len(sequences.of_keys)
        # An offset counts elements, in 32 bits.
        if not self.takes_offsets or slots > MOST_SEQUENCES or results[0].size > jnp.iinfo(jnp.int32).max:

            def with_one_of_each(number: Array, results: list[Array]) -> list[Array]:
                return call(*(Gathered(numbers, number) for numbers in both), results)

            return _loop(counts.max(), with_one_of_each, results, expected_trips=1)
        earlier = (jnp.cumsum(counts) - counts)[:, None]
        overall = [jnp.where(numbers == NO_SEQUENCE, NO_SEQUENCE, numbers + earlier) for numbers in both]

        def with_next_slots(trip: Array, results: list[Array]) -> list[Array]:
            return call(*(InPlace(numbers, trip * slots, slots) for numbers in overall), results)

        return _loop((counts.sum() + slots - 1) // slots, with_next_slots, results, expected_trips=1)


def _with_irregular(
    function: Callable[..., Sequence[Array]],
    sequences: Sequences,
    arrays: Sequence[Array],
    results: list[Array],
) -> list[Array]:
    """Replace the results of each irregular example by what `function` gives for it."""
    if sequences.is_irregular is None:
        return results
    counts = jnp.cumsum(sequences.is_irregular)

    def replace(trip: Array, results: list[Array]) -> list[Array]:
        example = (counts <= trip).sum()
        found = function(*(array[example] for array in arrays))
        return [lax.dynamic_update_index_in_dim(old, new, example, 0) for old, new in zip(results, found)]

    return _loop(counts[-1], replace, results, expected_trips=0)


def _loop(
    trips: Array, body: Callable[..., list[Array]], state: list[Array], *, expected_trips: int
) -> list[Array]:
    """Run a loop of a run-time length. `estimate` cannot know that, and counts the expected trips."""
    return list(set_xla_metadata(lax.fori_loop(0, trips, body, state), expected_trips=expected_trips))


def _band(attention: Attention) -> dict[str, Any]:
    return {
        "is_causal": attention.ahead == 0,
        "window": None if attention.behind is None else attention.behind + 1,
    }


def _there(queries: Side, keys: Side, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return queries.there(q), keys.there(k), keys.there(v)


def _mask(attention: Attention, queries: Side, keys: Side) -> dict[str, Any]:
    starts = None if queries.starts is None else (queries.starts, keys.starts)
    return _band(attention) | {"lengths": (queries.lengths, keys.lengths), "starts": starts}


def _where(by_token: Array, chosen: Array, other: Array | float) -> Array:
    return jnp.where(jnp.expand_dims(by_token, range(2, chosen.ndim)), chosen, other)


def _batch_rank(k: Array) -> int:
    """Return how many dimensions are the batch. Of those that queries and keys share, the last is heads."""
    return max(0, int(k.ndim) - 3)


def _by_token(array: Array, rank: int, width: int) -> Array:
    """Return `[batch, length, heads, width]`. Features of zero change neither the scores nor the output."""
    length, features = array.shape[-2:]
    array = jnp.moveaxis(array, -2, rank).reshape(math.prod(array.shape[:rank]), length, -1, features)
    return jnp.pad(array, [(0, 0)] * 3 + [(0, width - features)]) if width > features else array


def _by_head(array: Array, rank: int, shape: tuple[int, ...]) -> Array:
    by_token = array[..., : shape[-1]].reshape(*shape[:rank], shape[-2], *shape[rank:-2], shape[-1])
    return jnp.moveaxis(by_token, rank, -2)
