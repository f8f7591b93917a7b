"""An attention with a band, padding or packing in plain ops, a block of queries at a time.

It serves where no kernel can. The mask is a term of `_blocks`, and is built for one block only.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from hlopass.passes.lower_attention import _blocks
from hlopass.passes.lower_attention._segments import as_ids
from hlopass.passes.lower_attention._structure import LOWEST, Structure
from hlopass.passes.lower_attention._terms import Term, Terms


def attend(structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> Sequence[Any]:
    band = _Band(structure, *real)

    def step(_: None, q: Any, *queries: Any) -> tuple[None, Any]:
        start, seen = band.reach(*queries)
        return None, _blocks.attend_block(band.terms, q, band.part(k, start), band.part(v, start), seen)

    output, normalizer = _blocks.by_blocks(step, None, [q, *band.queries])[1]
    return output, jnp.maximum(normalizer, LOWEST)


def pull_back(structure: Structure, q: Any, k: Any, v: Any, *arrays: Any) -> Sequence[Any]:
    *real, output, _, gradient = arrays
    band = _Band(structure, *real)

    def step(sums: Any, q: Any, gradient: Any, means: Any, is_real: Any, *queries: Any) -> tuple[Any, Any]:
        start, seen = band.reach(*queries)
        own = band.part(k, start), band.part(v, start)
        dq, *shares = _blocks.pull_back_block(band.terms, q, *own, gradient, means, is_real, seen)
        added = (band.part(total, start) + share for total, share in zip(sums, shares))
        return [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in zip(sums, added)], [dq]

    return _blocks.gradients_by_blocks(step, q, k, v, output, gradient, band.queries)


class _Band:
    """Says which keys a block of queries sees. With a limit on both sides, only those near it are read."""

    def __init__(self, structure: Structure, real_queries: Any, real_keys: Any) -> None:
        query_ids, self._key_ids = as_ids(real_queries, real_keys)
        self.queries = [array[None, :, None] for array in (jnp.arange(len(query_ids)), query_ids)]
        """Each query's position and id, shaped for `by_blocks`."""
        self.terms = Terms((Term.KEEP,), (-math.inf,), structure.cap, is_safe=True)
        self._behind = len(query_ids) if structure.behind is None else structure.behind
        self._ahead = len(real_keys) if structure.ahead is None else structure.ahead
        self._width = min(len(real_keys), self._behind + _blocks.MOST_ROWS + self._ahead)

    def reach(self, positions: Any, ids: Any) -> tuple[Any, Any]:
        """Return the first key that these queries read, and their mask from that key on."""
        last_start = len(self._key_ids) - self._width
        start = jnp.clip(positions[0, 0, 0] - self._behind, 0, last_start) if last_start else 0
        distances = positions - (start + jnp.arange(self._width))
        is_near = (distances <= self._behind) & (-distances <= self._ahead)
        return start, is_near & (ids == self.part(self._key_ids, start))

    def part(self, of_keys: Any, start: Any) -> Any:
        return lax.dynamic_slice_in_dim(of_keys, start, self._width)
