"""Says which queries may see which keys as one number for each, which is how kernels take padding."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from hlopass.passes.lower_attention._structure import EmptyRows, Structure


def segment_ids(
    structure: Structure, queries: Any, keys: Any, lengths: tuple[int, int]
) -> tuple[Any, Any] | None:
    """Return ids that are padded to the kernel's `lengths`, or None if every query may see every key.

    A real query and a real key share the segment 1. No other two share one.
    """
    if structure.empty_rows is EmptyRows.IMPOSSIBLE and lengths[1] == len(keys):
        return None
    queries, keys = (jnp.pad(each, (0, length - len(each))) for each, length in zip((queries, keys), lengths))
    return jnp.where(queries, 1, 2), jnp.where(keys, 1, 0)
