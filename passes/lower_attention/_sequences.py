"""Finds, at run time, the sequences of a padded or packed batch, which is how cuDNN takes a mask.

A *sequence* is some queries and some keys of one example, over which the attention has no mask but its band.
A `Side` puts sequences into one call of cuDNN, in one of two ways. All arrays are `[examples, tokens, ...]`.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hlopass.composites import Attention

NO_QUERY, NO_KEY = -1, -2
NO_SEQUENCE = -1


def as_ids(queries: Array, keys: Array) -> tuple[Array, Array]:
    """Turn the composite's flags into ids, by which a real query and a real key share the segment 1."""
    if queries.dtype != bool:
        return queries, keys
    return jnp.where(queries, 1, NO_QUERY), jnp.where(keys, 1, NO_KEY)


class Sequences(NamedTuple):
    """The arrays are `[examples, tokens]`. Each query of a sequence has a key of it within its band."""

    of_queries: Array
    """The number of each query's sequence within its example, or `NO_SEQUENCE`."""
    of_keys: Array
    sees: Array
    """Whether the query has its sequence's result. If not, it sees no key, or its example is irregular."""
    is_irregular: Array | None = None
    """For each example, whether sequences cannot express its mask. It is None if they always can."""


def sequences_of(attention: Attention, real_queries: Array, real_keys: Array) -> Sequences:
    if real_keys.dtype != bool or attention.ahead is not None:
        return _runs(attention, *as_ids(real_queries, real_keys))
    # With no band, places do not matter: an example's real keys are one sequence, wherever they lie.
    has_keys = jnp.broadcast_to(real_keys.any(1, keepdims=True), real_queries.shape)
    of_queries, of_keys = (jnp.where(flags, 0, NO_SEQUENCE) for flags in (has_keys, real_keys))
    return Sequences(of_queries, of_keys, has_keys & real_queries)


def _runs(attention: Attention, query_ids: Array, key_ids: Array) -> Sequences:
    """Make a sequence of each run of keys with one id, and of the queries from its start to the next run's.

    That is the whole mask if no id has a second run, and no query has the id of another run that it could
    see. Both are checked in linear time by asking that ids rise, as those of `raise-attention` do.
    """
    places, is_real = jnp.arange(key_ids.shape[1]), key_ids != NO_KEY
    is_first, highest = is_real & (key_ids != _previous(key_ids)), lax.cummax(key_ids, 1)
    is_astray = query_ids != highest if attention.ahead is None else query_ids < highest
    is_irregular = ((is_first & (key_ids <= _previous(highest))) | (is_astray & (query_ids >= 0))).any(1)
    numbers = jnp.where(is_irregular[:, None], NO_SEQUENCE, jnp.cumsum(is_first, 1, jnp.int32) - 1)
    of_queries = numbers
    if attention.behind is not None:
        last_key = lax.cummax(jnp.where(is_real, places, 0), 1)
        of_queries = jnp.where(places - last_key <= attention.behind, numbers, NO_SEQUENCE)
    sees = (of_queries != NO_SEQUENCE) & (query_ids == highest)
    return Sequences(of_queries, jnp.where(is_real, numbers, NO_SEQUENCE), sees, is_irregular)


def _previous(ids: Array) -> Array:
    return jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=NO_KEY)


class Gathered:
    """One sequence of each example, moved to the example's front. Every card with cuDNN takes that."""

    starts = None

    def __init__(self, numbers: Array, number: Array | int) -> None:
        count = numbers.shape[1]
        self.holds = numbers == number
        """Whether each token is in the call."""
        # cuDNN gives NaN for a sequence with no keys, so an example with no such sequence gets one of zeros.
        self.lengths = jnp.maximum(1, self.holds.sum(1, jnp.int32))
        self._places = jnp.where(self.holds, jnp.cumsum(self.holds, 1, jnp.int32) - 1, count)
        self._sources = jax.vmap(lambda places: _inverse(places, count, count))(self._places)

    def there(self, array: Array) -> Array:
        """Move each token to where cuDNN expects it."""
        return jax.vmap(_taken)(array, self._sources)

    def back(self, array: Array) -> Array:
        """Move each token of the call to its own place again."""
        return jax.vmap(_taken)(array, self._places)

    def normalizer_there(self, normalizer: Array) -> Array:
        """Turn `[examples, tokens, heads]` into cuDNN's `[sequences, heads, tokens]`."""
        return self.there(normalizer).swapaxes(1, 2)

    def normalizer_back(self, normalizer: Array) -> Array:
        return self.back(normalizer.swapaxes(1, 2))


class InPlace:
    """A number of `slots` for sequences of any examples, which stay where they are and are named by offsets.

    The sequences are numbered through the whole batch, and each is one run of tokens. Slots that are left
    over come last, have no length and start at the batch's end.
    """

    def __init__(self, numbers: Array, first: Array, slots: int) -> None:
        self.holds = (numbers != NO_SEQUENCE) & (numbers >= first) & (numbers < first + slots)
        self._slots = jnp.where(self.holds, numbers - first, slots)
        flat = self._slots.ravel()
        edges = jnp.pad(flat[1:] != flat[:-1], 1, constant_values=True)
        starts = _inverse(jnp.where(edges[:-1], flat, slots), slots, flat.size)
        lasts = _inverse(jnp.where(edges[1:], flat, slots), slots, flat.size - 1)
        self.lengths, self.starts = lasts + 1 - starts, starts

    def there(self, array: Array) -> Array:
        return array

    back = there

    def normalizer_there(self, normalizer: Array) -> Array:
        tokens = self.starts[:, None] + jnp.arange(normalizer.shape[1])
        return _taken(normalizer.reshape(self.holds.size, -1), tokens).swapaxes(1, 2)

    def normalizer_back(self, normalizer: Array) -> Array:
        places = jnp.arange(self.holds.size).reshape(self.holds.shape) - _taken(self.starts, self._slots)
        return normalizer.at[self._slots, :, places].get(mode="clip")


Side = Gathered | InPlace
"""The queries, or the keys, of one call. What cuDNN gives past a sequence's end is never used."""


def _inverse(places: Array, count: int, default: int) -> Array:
    """Return, for each of `count` places, the index at which `places` has it, or else the `default`."""
    defaults = jnp.full(count, default, jnp.int32)
    return defaults.at[places].set(jnp.arange(len(places), dtype=jnp.int32), mode="drop")


def _taken(array: Array, indices: Array) -> Array:
    """Look up rows, with zeros for an index past the end."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
