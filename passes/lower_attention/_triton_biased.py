"""Flash attention with terms, in Pallas on Triton, for one head of keys. It can skip no block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from hlopass.passes.lower_attention._biased import logits_of, pulled_through
from hlopass.passes.lower_attention._terms import Terms
from hlopass.passes.lower_attention._triton_grid import Grid, like, product


@dataclass(frozen=True)
class BiasedTriton:
    interprets: bool

    def attend(self, terms: Terms, q: Any, k: Any, v: Any, *operands: Any) -> Sequence[Any]:
        grid = Grid.of(k, v, interprets=self.interprets)
        tiles, (wide_q, wide_k, wide_v) = _Tiles(grid, terms, q.shape[1], len(k)), map(grid.padded, (q, k, v))
        rows = wide_q.shape[:2]
        output, normalizer = grid.call(
            "biased_attention",
            partial(_attend, tiles),
            [[wide_q], [wide_k, wide_v], tiles.padded(operands)],
            [like(q, (*rows, wide_v.shape[1])), like(q, rows, jnp.float32)],
        )
        return output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]

    def pull_back(self, terms: Terms, q: Any, k: Any, v: Any, *arrays: Any) -> Sequence[Any]:
        output, normalizer, gradient, *operands = arrays
        grid = Grid.of(k, v, interprets=self.interprets)
        tiles, means = (
            _Tiles(grid, terms, q.shape[1], len(k)),
            (gradient.astype(jnp.float32) * output).sum(-1),
        )
        of_queries = [*map(grid.padded, (q, gradient)), *map(grid.padded_rows, (normalizer, means))]
        of_keys, operands = list(map(grid.padded, (k, v))), tiles.padded(operands)
        for_bias = [like(means, (*of_queries[0].shape[:2], len(of_keys[0])))] * (
            terms.gradient_of is not None
        )
        dq, totals, *of_bias = grid.call(
            "biased_attention_query_gradient",
            partial(_query_gradient, tiles),
            [of_queries, of_keys, operands],
            [like(of_queries[0]), like(of_queries[-1]), *for_bias],
        )
        dk, dv = grid.call(
            "biased_attention_key_gradients",
            partial(_key_gradients, tiles),
            [of_keys, [*of_queries, totals], operands],
            list(map(like, of_keys)),
        )
        return [
            *(each[..., : own.shape[-2], : own.shape[-1]] for each, own in zip((dq, dk, dv), (q, k, v))),
            *(_divided(each, totals[..., None])[:, : q.shape[1], : len(k)] for each in of_bias),
        ]


@dataclass(frozen=True)
class _Tiles:
    """The scores of one head's block of queries against one block of keys. A *place* names those three."""

    grid: Grid
    terms: Terms
    queries: int
    keys: int

    def padded(self, operands: Sequence[Any]) -> list[Any]:
        """Triton loads a mask as bytes."""
        return [
            jnp.pad(
                each.astype(jnp.int8) if each.dtype == bool else each,
                [(0, 0), *((0, self.grid.length(size) - size if size > 1 else 0) for size in each.shape[1:])],
            )
            for each in operands
        ]

    def loaded(self, references: Sequence[Any], place: Sequence[Any]) -> list[Any]:
        def load(reference: Any) -> Any:
            heads, *sizes = reference.shape
            parts = (self.grid.part(at) if size > 1 else slice(None) for at, size in zip(place[1:], sizes))
            tile = jnp.broadcast_to(reference[place[0] if heads > 1 else 0, *parts], (self.grid.rows,) * 2)
            return tile != 0 if tile.dtype == jnp.int8 else tile

        return list(map(load, references))

    def within(self, values: Any, fill: float, place: Sequence[Any]) -> Any:
        """Put `fill` where the blocks reach past the last query or the last key."""
        for dim, (at, length) in enumerate(zip(place[1:], (self.queries, self.keys))):
            if length % self.grid.rows:
                is_real = at * self.grid.rows + lax.broadcasted_iota(jnp.int32, values.shape, dim) < length
                values = jnp.where(is_real, values, fill)
        return values

    def pulled(
        self, of_queries: Sequence[Any], k: Any, v: Any, references: Sequence[Any], place: Sequence[Any]
    ) -> list[Any]:
        """Return the weights, and the gradients of the scores and the bias, each times its row's total.

        That total is 1, unless the logits are so large that the log-sum-exp has lost the logarithm.
        """
        q, gradient, normalizer, means = of_queries
        scores, operands = product(q, k, 1, 1), self.loaded(references, place)
        shift = jnp.where(normalizer == -jnp.inf, 0, normalizer)[:, None]
        weights = jnp.exp(logits_of(self.terms, scores, operands) - shift)
        of_logits = weights * (product(gradient, v, 1, 1) - means[:, None])
        found = weights, *pulled_through(self.terms, of_logits, scores, operands)
        return [self.within(each, 0.0, place) for each in found]


def _divided(values: Any, totals: Any) -> Any:
    """A row with no weight, or of NaNs, keeps the zeros that its masks gave it."""
    return values / jnp.where(totals > 0, totals, 1)


def _attend(
    tiles: _Tiles, own: Any, others: Any, operands: Any, output_ref: Any, normalizer_ref: Any
) -> None:
    q, (k_ref, v_ref), grid = own[0][...], others, tiles.grid
    queries, head = pl.program_id(0), pl.program_id(1)

    def step(keys: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        (output, highest, total), place = state, (head, queries, keys)
        scores = product(q, k_ref[grid.part(keys), :], 1, 1)
        logits = tiles.within(logits_of(tiles.terms, scores, tiles.loaded(operands, place)), -jnp.inf, place)
        higher = jnp.maximum(highest, logits.max(1))
        shift = jnp.where(higher == -jnp.inf, 0, higher)
        kept, weights = jnp.exp(highest - shift), jnp.exp(logits - shift[:, None])
        added = product(weights.astype(q.dtype), v_ref[grid.part(keys), :], 1, 0)
        return output * kept[:, None] + added, higher, total * kept + weights.sum(1)

    zeros = jnp.zeros(grid.rows, jnp.float32)
    start = jnp.zeros(output_ref.shape, jnp.float32), zeros - jnp.inf, zeros
    output, highest, total = lax.fori_loop(0, k_ref.shape[0] // grid.rows, step, start)
    total = jnp.where(highest == -jnp.inf, 1 if tiles.terms.is_safe else jnp.nan, total)
    output_ref[...] = (output / total[:, None]).astype(output_ref.dtype)
    normalizer_ref[...] = highest + jnp.log(total)


def _query_gradient(tiles: _Tiles, own: Any, others: Any, operands: Any, *result_refs: Any) -> None:
    of_queries, (k_ref, v_ref), grid = [each[...] for each in own], others, tiles.grid
    (dq_ref, totals_ref, *bias_refs), queries, head = result_refs, pl.program_id(0), pl.program_id(1)

    def step(keys: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        k, v = k_ref[grid.part(keys), :], v_ref[grid.part(keys), :]
        weights, pulled, *of_bias = tiles.pulled(of_queries, k, v, operands, (head, queries, keys))
        for reference, each in zip(bias_refs, of_bias):
            reference[:, grid.part(keys)] = each
        return sums[0] + product(pulled.astype(k.dtype), k, 1, 0), sums[1] + weights.sum(1)

    zeros = tuple(jnp.zeros(each.shape, jnp.float32) for each in (dq_ref, totals_ref))
    dq, totals = lax.fori_loop(0, k_ref.shape[0] // grid.rows, step, zeros)
    dq_ref[...], totals_ref[...] = _divided(dq, totals[:, None]).astype(dq_ref.dtype), totals


def _key_gradients(tiles: _Tiles, own: Any, others: Any, operands: Any, *gradient_refs: Any) -> None:
    keys, (k, v), (heads, length, _) = pl.program_id(0), (each[...] for each in own), others[0].shape

    def step(head: Any, queries: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        *of_queries, totals = (each[head, tiles.grid.part(queries)] for each in others)
        found = tiles.pulled(of_queries, k, v, operands, (head, queries, keys))
        weights, pulled = (_divided(each, totals[:, None]).astype(k.dtype) for each in found[:2])
        return sums[0] + product(pulled, of_queries[0], 0, 0), sums[1] + product(weights, of_queries[1], 0, 0)

    def for_head(head: Any, sums: Any) -> Any:
        return lax.fori_loop(0, length // tiles.grid.rows, partial(step, head), sums)

    zeros = tuple(jnp.zeros(each.shape, jnp.float32) for each in gradient_refs)
    for reference, each in zip(gradient_refs, lax.fori_loop(0, heads, for_head, zeros)):
        reference[...] = each.astype(reference.dtype)
