"""The kernel for what cuDNN cannot do: flash attention in Pallas on Triton, for one head of keys.

Each program of the grid owns one block of queries or of keys, and loops over the blocks of the other kind
that the mask's band reaches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from hlopass.passes.lower_attention._segments import segment_ids
from hlopass.passes.lower_attention._structure import Structure
from hlopass.passes.lower_attention._triton_grid import Grid, like, product

_LOWEST = -0.7 * float(jnp.finfo(jnp.float32).max)


@dataclass(frozen=True)
class Triton:
    interprets: bool

    def attend(self, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
        grid = Grid.of(k, v, interprets=self.interprets)
        wide_q, wide_k, wide_v = map(grid.padded, (q, k, v))
        output, normalizer = grid.call(
            "attention",
            partial(_attend, _Band(structure, grid.rows)),
            [[wide_q], [wide_k, wide_v], _segments(grid, structure, *real)],
            [like(q, (*wide_q.shape[:2], wide_v.shape[1])), like(q, wide_q.shape[:2], jnp.float32)],
        )
        return output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]

    def pull_back(self, structure: Structure, *arrays: Any) -> list[Any]:
        q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
        grid = Grid.of(k, v, interprets=self.interprets)
        band, segments = _Band(structure, grid.rows), _segments(grid, structure, real_queries, real_keys)
        means = (gradient.astype(jnp.float32) * output).sum(-1)
        of_queries = [*map(grid.padded, (q, gradient)), *map(grid.padded_rows, (normalizer[..., 0], means))]
        of_keys = list(map(grid.padded, (k, v)))
        [dq] = grid.call(
            "attention_query_gradient",
            partial(_query_gradient, band),
            [of_queries, of_keys, segments],
            [like(of_queries[0])],
        )
        dk, dv = grid.call(
            "attention_key_gradients",
            partial(_key_gradients, band),
            [of_keys, of_queries, segments],
            list(map(like, of_keys)),
        )
        return [each[..., : own.shape[-2], : own.shape[-1]] for each, own in zip((dq, dk, dv), (q, k, v))]


def _segments(grid: Grid, structure: Structure, queries: Any, keys: Any) -> Sequence[Any]:
    return segment_ids(structure, queries, keys, (grid.length(len(queries)), grid.length(len(keys)))) or ()


@dataclass(frozen=True)
class _Band:
    """The scores of one block of queries against one block of keys, each named by its number."""

    structure: Structure
    rows: int

    def part(self, block: Any) -> Any:
        return pl.ds(block * self.rows, self.rows)

    def reach(self, block: Any, before: int | None, after: int | None, length: int) -> tuple[Any, Any]:
        """Return the first block and the end of those that lie from `before` this one to `after` it."""
        count = length // self.rows
        first = 0 if before is None else jnp.maximum(0, block + -before // self.rows)
        return first, count if after is None else jnp.minimum(count, block + 1 - -after // self.rows)

    def logits(self, q: Any, k: Any) -> Any:
        scores, cap = product(q, k, 1, 1), self.structure.cap
        return scores if cap is None else cap * jnp.tanh(scores / cap)

    def masked(self, values: Any, fill: float, queries: Any, keys: Any, segments: Sequence[Any]) -> Any:
        places = [lax.broadcasted_iota(jnp.int32, values.shape, dim) for dim in (0, 1)]
        distances, structure = (queries - keys) * self.rows + places[0] - places[1], self.structure
        if structure.behind is not None:
            values = jnp.where(distances <= structure.behind, values, fill)
        if structure.ahead is not None:
            values = jnp.where(distances >= -structure.ahead, values, fill)
        if segments:
            is_shared = segments[0][self.part(queries)][:, None] == segments[1][self.part(keys)][None, :]
            values = jnp.where(is_shared, values, fill)
        return values

    def pulled(
        self, of_queries: Sequence[Any], k: Any, v: Any, queries: Any, keys: Any, segments: Sequence[Any]
    ) -> tuple[Any, Any]:
        """Return the weights, and the gradient of the scores."""
        q, gradient, normalizer, means = of_queries
        logits = self.logits(q, k)
        weights = self.masked(jnp.exp(logits - normalizer[:, None]), 0.0, queries, keys, segments)
        pulled = weights * (product(gradient, v, 1, 1) - means[:, None])
        if self.structure.cap is not None:
            pulled *= 1 - jnp.square(logits / self.structure.cap)
        return weights.astype(q.dtype), pulled.astype(q.dtype)


def _attend(band: _Band, own: Any, others: Any, segments: Any, output_ref: Any, normalizer_ref: Any) -> None:
    queries, q, (k_ref, v_ref) = pl.program_id(0), own[0][...], others

    def step(keys: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        output, highest, total = state
        logits = band.masked(band.logits(q, k_ref[band.part(keys), :]), _LOWEST, queries, keys, segments)
        higher = jnp.maximum(highest, logits.max(1))
        kept, weights = jnp.exp(highest - higher), jnp.exp(logits - higher[:, None])
        added = product(weights.astype(q.dtype), v_ref[band.part(keys), :], 1, 0)
        return output * kept[:, None] + added, higher, total * kept + weights.sum(1)

    zeros = jnp.zeros(band.rows, jnp.float32)
    reach = band.reach(queries, band.structure.behind, band.structure.ahead, k_ref.shape[0])
    output, highest, total = lax.fori_loop(
        *reach, step, (jnp.zeros(output_ref.shape, jnp.float32), zeros + _LOWEST, zeros)
    )
    output_ref[...] = (output / total[:, None]).astype(output_ref.dtype)
    normalizer_ref[...] = highest + jnp.log(total)


def _query_gradient(band: _Band, own: Any, others: Any, segments: Any, dq_ref: Any) -> None:
    queries, of_queries, (k_ref, v_ref) = pl.program_id(0), [each[...] for each in own], others

    def step(keys: Any, dq: Any) -> Any:
        k, v = k_ref[band.part(keys), :], v_ref[band.part(keys), :]
        return dq + product(band.pulled(of_queries, k, v, queries, keys, segments)[1], k, 1, 0)

    reach = band.reach(queries, band.structure.behind, band.structure.ahead, k_ref.shape[0])
    dq_ref[...] = lax.fori_loop(*reach, step, jnp.zeros(dq_ref.shape, jnp.float32)).astype(dq_ref.dtype)


def _key_gradients(band: _Band, own: Any, others: Any, segments: Any, *gradient_refs: Any) -> None:
    keys, (k, v), (heads, length, _) = pl.program_id(0), (each[...] for each in own), others[0].shape

    def step(head: Any, queries: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        of_queries = [each[head, band.part(queries)] for each in others]
        weights, pulled = band.pulled(of_queries, k, v, queries, keys, segments)
        return sums[0] + product(pulled, of_queries[0], 0, 0), sums[1] + product(weights, of_queries[1], 0, 0)

    reach = band.reach(keys, band.structure.ahead, band.structure.behind, length)
    zeros = tuple(jnp.zeros(each.shape, jnp.float32) for each in gradient_refs)
    sums = lax.fori_loop(0, heads, lambda head, sums: lax.fori_loop(*reach, partial(step, head), sums), zeros)
    for reference, each in zip(gradient_refs, sums):
        reference[...] = each.astype(reference.dtype)
