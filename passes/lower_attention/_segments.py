"""Says which queries may see which keys as one number for each, which is how kernels take padding."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from hlopass.passes.lower_attention._structure import EmptyRows, Structure

NO_QUERY, NO_KEY = -1, -2


def as_ids(queries: Any, keys: Any) -> tuple[Any, Any]:
    """Turn the composite's flags into ids, by which a real query and a real key share the segment 1."""
    if queries.dtype != bool:
        return queries, keys
    return jnp.where(queries, 1, NO_QUERY), jnp.where(keys, 1, NO_KEY)


def segment_ids(
    structure: Structure, queries: Any, keys: Any, lengths: tuple[int, int]
) -> tuple[Any, Any] | None:
    """Return ids that are padded to the kernel's `lengths`, or None if every query may see every key."""
    if structure.empty_rows is EmptyRows.IMPOSSIBLE and lengths[1] == len(keys):
        return None
    queries, keys = as_ids(queries, keys)
    return (
        jnp.pad(queries, (0, lengths[0] - len(queries)), constant_values=NO_QUERY),
        jnp.pad(keys, (0, lengths[1] - len(keys)), constant_values=NO_KEY),
    )
