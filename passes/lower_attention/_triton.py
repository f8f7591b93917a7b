"""The kernel for what cuDNN cannot do: flash attention in Pallas on Triton, for one head of keys.

Each program of the grid owns one block of queries or of keys, and loops over the blocks of the other kind
that the mask's band reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from hlopass.passes.lower_attention._segments import segment_ids
from hlopass.passes.lower_attention._settings import triton_settings
from hlopass.passes.lower_attention._structure import Structure

_LOWEST = -0.7 * float(jnp.finfo(jnp.float32).max)
# A block's rows take this many bytes, so that a program's blocks fit in the 99 KiB of the smallest cards.
_BLOCK_BYTES, _MOST_ROWS = 16 << 10, 64
_FEWEST = 16
"""Triton multiplies no matrix with a shorter side."""


@dataclass(frozen=True)
class Triton:
    interprets: bool

    def attend(self, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
        tiling = _Tiling(structure, q, k, v, *real)
        wide_q, wide_k, wide_v = map(tiling.padded, (q, k, v))
        like = [
            _like(wide_q, (*wide_q.shape[:2], wide_v.shape[1])),
            _like(wide_q, wide_q.shape[:2], jnp.float32),
        ]
        output, normalizer = self._call(_attend, tiling, [wide_q], [wide_k, wide_v], like)
        return output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]

    def pull_back(self, structure: Structure, *arrays: Any) -> list[Any]:
        q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
        tiling = _Tiling(structure, q, k, v, real_queries, real_keys)
        means = (gradient.astype(jnp.float32) * output).sum(-1)
        of_queries = [
            *map(tiling.padded, (q, gradient)),
            *map(tiling.padded_rows, (normalizer[..., 0], means)),
        ]
        of_keys = list(map(tiling.padded, (k, v)))
        found = (
            *self._call(_query_gradient, tiling, of_queries, of_keys, [_like(of_queries[0])]),
            *self._call(_key_gradients, tiling, of_keys, of_queries, list(map(_like, of_keys))),
        )
        return [each[..., : like.shape[-2], : like.shape[-1]] for each, like in zip(found, (q, k, v))]

    def _call(
        self,
        body: Callable[..., None],
        tiling: _Tiling,
        own: Sequence[Any],
        others: Sequence[Any],
        like: Sequence[Any],
    ) -> Any:
        """Run `body` for each block of `own`, which gets the whole of `others` and of the segments."""
        *groups, length, _ = own[0].shape

        def block(array: Any) -> Any:
            features = array.shape[len(groups) + 1 :]
            return pl.BlockSpec(
                (*[None] * len(groups), tiling.rows, *features),
                lambda at, *head: (*head, at, *[0] * len(features)),
            )

        def whole(array: Any) -> Any:
            return pl.BlockSpec(array.shape, lambda *_: (0,) * array.ndim)

        return pl.pallas_call(
            partial(body, _Band(tiling.structure, tiling.rows)),
            out_shape=list(like),
            grid=(length // tiling.rows, *groups),
            in_specs=[list(map(block, own)), list(map(whole, others)), list(map(whole, tiling.segments))],
            out_specs=list(map(block, like)),
            name=f"attention{body.__name__}",
            **triton_settings(interprets=self.interprets),
        )(list(own), list(others), list(tiling.segments))


def _like(array: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    return jax.ShapeDtypeStruct(shape or array.shape, dtype or array.dtype)


class _Tiling:
    """Pads the lengths to whole blocks, and the features to a power of two."""

    def __init__(self, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> None:
        row_bytes = self._width(max(k.shape[1], v.shape[1])) * q.dtype.itemsize
        self.structure, self.rows = structure, min(_MOST_ROWS, _BLOCK_BYTES // row_bytes)
        lengths = self._length(q.shape[1]), self._length(len(k))
        self.segments = segment_ids(structure, real[0], real[1], lengths) or ()

    def padded(self, array: Any) -> Any:
        *groups, length, features = array.shape
        more = [(0, self._length(length) - length), (0, self._width(features) - features)]
        return jnp.pad(array, [(0, 0)] * len(groups) + more)

    def padded_rows(self, array: Any) -> Any:
        return jnp.pad(array, [(0, 0), (0, self._length(array.shape[1]) - array.shape[1])])

    def _length(self, length: int) -> int:
        return length + -length % self.rows

    @staticmethod
    def _width(features: int) -> int:
        return max(_FEWEST, 1 << (features - 1).bit_length())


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
        scores, cap = _product(q, k, 1, 1), self.structure.cap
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
        pulled = weights * (_product(gradient, v, 1, 1) - means[:, None])
        if self.structure.cap is not None:
            pulled *= 1 - jnp.square(logits / self.structure.cap)
        return weights.astype(q.dtype), pulled.astype(q.dtype)


def _product(left: Any, right: Any, left_dim: int, right_dim: int) -> Any:
    return lax.dot_general(
        left, right, (((left_dim,), (right_dim,)), ((), ())), preferred_element_type=jnp.float32
    )


def _attend(band: _Band, own: Any, others: Any, segments: Any, output_ref: Any, normalizer_ref: Any) -> None:
    queries, q, (k_ref, v_ref) = pl.program_id(0), own[0][...], others

    def step(keys: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        output, highest, total = state
        logits = band.masked(band.logits(q, k_ref[band.part(keys), :]), _LOWEST, queries, keys, segments)
        higher = jnp.maximum(highest, logits.max(1))
        kept, weights = jnp.exp(highest - higher), jnp.exp(logits - higher[:, None])
        added = _product(weights.astype(q.dtype), v_ref[band.part(keys), :], 1, 0)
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
        return dq + _product(band.pulled(of_queries, k, v, queries, keys, segments)[1], k, 1, 0)

    reach = band.reach(queries, band.structure.behind, band.structure.ahead, k_ref.shape[0])
    dq_ref[...] = lax.fori_loop(*reach, step, jnp.zeros(dq_ref.shape, jnp.float32)).astype(dq_ref.dtype)


def _key_gradients(band: _Band, own: Any, others: Any, segments: Any, *gradient_refs: Any) -> None:
    keys, (k, v), (heads, length, _) = pl.program_id(0), (each[...] for each in own), others[0].shape

    def step(head: Any, queries: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        of_queries = [each[head, band.part(queries)] for each in others]
        weights, pulled = band.pulled(of_queries, k, v, queries, keys, segments)
        return sums[0] + _product(pulled, of_queries[0], 0, 0), sums[1] + _product(
            weights, of_queries[1], 0, 0
        )

    reach = band.reach(keys, band.structure.ahead, band.structure.behind, length)
    zeros = tuple(jnp.zeros(each.shape, jnp.float32) for each in gradient_refs)
    sums = lax.fori_loop(0, heads, lambda head, sums: lax.fori_loop(*reach, partial(step, head), sums), zeros)
    for reference, each in zip(gradient_refs, sums):
        reference[...] = each.astype(reference.dtype)
