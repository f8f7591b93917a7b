"""Finds, at run time, the sequences of a padded or packed batch, which is how cuDNN takes a mask.

A *sequence* is some queries and some keys of one example, over which the attention has no mask but its band.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from hlopass.passes.lower_attention._segments import NO_KEY, as_ids
from hlopass.passes.lower_attention._structure import Structure

NO_SEQUENCE = -1


class Sequences(NamedTuple):
    """The arrays are `[examples, tokens]`. Each query of a sequence has a key of it within its band."""

    of_queries: Any
    """The number of each query's sequence within its example, or `NO_SEQUENCE`."""
    of_keys: Any
    sees: Any
    """Whether the query has its sequence's result. If not, it sees no key, or its example is irregular."""
    is_irregular: Any = None
    """For each example, whether sequences cannot express its mask. It is None if they always can."""


def sequences_of(structure: Structure, real_queries: Any, real_keys: Any) -> Sequences:
    if real_keys.dtype != bool or structure.ahead is not None:
        return _runs(structure, *as_ids(real_queries, real_keys))
    # With no band, places do not matter: an example's real keys are one sequence, wherever they lie.
    has_keys = jnp.broadcast_to(real_keys.any(1, keepdims=True), real_queries.shape)
    of_queries, of_keys = (jnp.where(flags, 0, NO_SEQUENCE) for flags in (has_keys, real_keys))
    return Sequences(of_queries, of_keys, has_keys & real_queries)


def _runs(structure: Structure, query_ids: Any, key_ids: Any) -> Sequences:
    """Make a sequence of each run of keys with one id, and of the queries from its start to the next run's.

    That is the whole mask if no id has a second run, and no query has the id of another run that it could
    see. Both are checked in linear time by asking that ids rise, as those of `raise-attention` do.
    """
    places, is_real = jnp.arange(key_ids.shape[1]), key_ids != NO_KEY
    is_first, highest = is_real & (key_ids != _previous(key_ids)), lax.cummax(key_ids, 1)
    is_astray = query_ids != highest if structure.ahead is None else query_ids < highest
    is_irregular = ((is_first & (key_ids <= _previous(highest))) | (is_astray & (query_ids >= 0))).any(1)
    numbers = jnp.where(is_irregular[:, None], NO_SEQUENCE, jnp.cumsum(is_first, 1, jnp.int32) - 1)
    of_queries = numbers
    if structure.behind is not None:
        last_key = lax.cummax(jnp.where(is_real, places, 0), 1)
        of_queries = jnp.where(places - last_key <= structure.behind, numbers, NO_SEQUENCE)
    sees = (of_queries != NO_SEQUENCE) & (query_ids == highest)
    return Sequences(of_queries, jnp.where(is_real, numbers, NO_SEQUENCE), sees, is_irregular)


def _previous(ids: Any) -> Any:
    return jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=NO_KEY)
