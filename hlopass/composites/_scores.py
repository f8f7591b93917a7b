"""The arithmetic of attention in JAX: from the scores to the output, and back to the gradients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hlopass.compat.tracing import CPU_WIDENS_MATMULS
from hlopass.composites._draws import draw
from hlopass.composites._masks import EmptyRows, Term

if TYPE_CHECKING:
    from hlopass.composites._attention import Attention


class _LogitTerm(NamedTuple):
    """One term of the logits. Where the mask holds, the bias is added, or with none they are kept."""

    mask: Array | None
    bias: Array | None
    fill: float


def attend(
    attention: Attention, offset: Array | int, q: Array, k: Array, v: Array, *rest: Array
) -> tuple[Array, Array]:
    scores = _Scores(attention, offset, q, k, rest[:2], rest[2:])
    exponentials, total, logsumexp = scores.softmax()
    return scores.over_keys(scores.dropped(exponentials), v) / total, logsumexp


def pull_back(
    attention: Attention, offset: Array | int, q: Array, k: Array, v: Array, *rest: Array
) -> list[Array]:
    scores, (output, logsumexp, gradient) = _Scores(attention, offset, q, k, rest[:2], rest[5:]), rest[2:5]
    weights = scores.weights(logsumexp)
    means = (gradient.astype(jnp.float32) * output).sum(-1, keepdims=True)
    of_weights = scores.dropped(scores.over_features(gradient, v))
    pulled, *of_bias = scores.pulled_through(weights * (of_weights - means))
    if attention.bias_number is not None and (q, k, v, *rest)[attention.bias_number].shape[-1] > k.shape[-2]:
        of_bias = [_sums_of_diagonals(*of_bias)]
    dk, dv = scores.over_queries(pulled, q), scores.over_queries(scores.dropped(weights), gradient)
    return [scores.over_keys(pulled, k), dk, dv, *of_bias]


class _Scores:
    """The scores of `q` and `k`, with their logits. All that it returns is float32."""

    def __init__(
        self,
        attention: Attention,
        offset: Array | int,
        q: Array,
        k: Array,
        real: Sequence[Array],
        terms: Sequence[Array],
    ) -> None:
        self._attention, self._batch = attention, tuple(range(k.ndim - 2))
        scores = self.over_features(q, k)
        self._capped = scores if attention.cap is None else attention.cap * lax.tanh(scores / attention.cap)
        self._terms, self._factors = list[_LogitTerm](), list[Array]()
        operands = (_by_key(term, scores.shape) for term in terms)
        for term, fill in zip(attention.terms, attention.fills):
            if term is Term.DRAW:
                self._factors.append(draw(*itertools.islice(operands, 3)))
            elif term is Term.MULTIPLY:
                self._factors.append(next(operands))
            else:
                mask = None if term is Term.ADD else next(operands)
                self._terms.append(_LogitTerm(mask, None if term is Term.KEEP else next(operands), fill))
        logits = self._capped
        for mask, bias, fill in self._terms:
            if bias is None:
                logits = _where(mask, logits, fill)
            else:
                logits += _where(mask, bias.astype(jnp.float32), fill)
        self._seen = self._band_and_padding(scores.shape, offset, *real)
        is_level = attention.empty_rows in (EmptyRows.MEAN, EmptyRows.MEAN_WITH_GRADIENT)
        self._logits = _where(self._seen, logits, attention.LOWEST if is_level else -jnp.inf)

    def _band_and_padding(
        self, shape: Sequence[int], offset: Array | int, real_queries: Array, real_keys: Array
    ) -> Array | None:
        """Return whether each query sees each key, or None if all do."""
        attention, last, masks = self._attention, len(shape) - 1, []
        if attention.behind is not None or attention.ahead is not None:
            queries, keys = (lax.broadcasted_iota(jnp.int32, shape, dim) for dim in (last - 1, last))
            if attention.behind is not None:
                masks.append(queries + (offset - attention.behind) <= keys)
            if attention.ahead is not None:
                masks.append(queries + (offset + attention.ahead) >= keys)
        if attention.empty_rows is not EmptyRows.IMPOSSIBLE:
            queries = lax.broadcast_in_dim(real_queries, shape, (*self._batch, last - 1))
            keys = lax.broadcast_in_dim(real_keys, shape, (*self._batch, last))
            masks.append(queries & keys if keys.dtype == bool else queries == keys)
        return functools.reduce(lax.bitwise_and, masks) if masks else None

    def softmax(self) -> tuple[Array, Array, Array]:
        """Return the exponentials, what each row of them is to be divided by, and its log-sum-exp."""
        # Without the bound in between, a mask and the maximum become a loop that LLVM does not vectorize.
        highest = jnp.maximum(self._logits, self._attention.LOWEST).max(-1, keepdims=True)
        exponentials = lax.exp(self._logits - highest)
        total = exponentials.sum(-1, keepdims=True)
        nonzero = jnp.maximum(total, 1)  # Only a row of minus infinities has less.
        divisor = nonzero if self._attention.empty_rows is EmptyRows.ZERO else total
        return exponentials, divisor, (highest + lax.log(nonzero))[..., 0]

    def weights(self, logsumexp: Array) -> Array:
        """Return the weights. A row's log-sum-exp gives them, unless a huge penalty may have swallowed it."""
        if not self._terms and self._attention.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO):
            return lax.exp(self._logits - logsumexp[..., None])
        exponentials, total, _ = self.softmax()
        return exponentials / total

    def dropped(self, array: Array) -> Array:
        """Apply the dropout, if there is any, to the weights or to their gradient."""
        for factor in self._factors:
            array = _where(factor, array, 0) if factor.dtype == bool else array * factor.astype(jnp.float32)
        return array

    def pulled_through(self, pulled: Array) -> list[Array]:
        """Turn the logits' gradient into the scores', followed by the bias's if it has one."""
        attention, of_bias = self._attention, []
        if attention.empty_rows in (EmptyRows.MEAN, EmptyRows.GATED_NAN):
            pulled = _where(self._seen, pulled, 0)
        for number, (mask, bias, _) in reversed([*enumerate(self._terms)]):
            if number == attention.gradient_of:
                of_bias.append(_where(mask, pulled, 0).sum(attention.summed, keepdims=True))
            if bias is None:
                pulled = _where(mask, pulled, 0)
        if attention.cap is not None:
            pulled *= 1 - jnp.square(self._capped / attention.cap)
        return [pulled, *of_bias]

    def over_features(self, by_query: Array, by_key: Array) -> Array:
        return self._product(by_query, by_key, [by_query.ndim - 1], [by_key.ndim - 1])

    def over_keys(self, scores: Array, by_key: Array) -> Array:
        return self._product(scores.astype(by_key.dtype), by_key, [scores.ndim - 1], [by_key.ndim - 2])

    def over_queries(self, scores: Array, by_query: Array) -> Array:
        rows = range(len(self._batch), scores.ndim - 1)
        return self._product(scores.astype(by_query.dtype), by_query, rows, rows)

    def _product(self, left: Array, right: Array, *summed: Sequence[int]) -> Array:
        if not CPU_WIDENS_MATMULS:
            left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        numbers = (tuple(map(tuple, summed)), (self._batch, self._batch))
        return lax.dot_general(left, right, numbers, self._attention.precision, jnp.float32)


def _by_key(operand: Array, scores: Sequence[int]) -> Array:
    """Spread an operand by distance over its diagonals, by reading its copies in rows that are one short."""
    (*rest, _, count), (queries, keys) = operand.shape, scores[-2:]
    if count <= keys:
        return operand
    rows = jnp.broadcast_to(_padded(operand, 0, 1), (*rest, queries, count + 1))
    return rows.reshape(*rest, -1)[..., : queries * count].reshape(*rest, queries, count)[..., queries - 1 :]


def _sums_of_diagonals(array: Array) -> Array:
    """Return the gradient of an operand by distance, from that of what `_by_key` made of it."""
    *rest, queries, _ = array.shape
    flat = _padded(_padded(array, queries - 1, 0).reshape(*rest, -1), 0, queries)
    return flat.reshape(*rest, queries, -1).sum(-2, keepdims=True)[..., :-1]


def _padded(array: Array, before: int, after: int) -> Array:
    return lax.pad(array, array.dtype.type(0), [*[(0, 0, 0)] * (array.ndim - 1), (before, after, 0)])


def _where(mask: Array | None, array: Array, fill: float) -> Array:
    """Put `fill` where the mask, if there is one, is false."""
    if mask is None:
        return array
    mask, array = jnp.broadcast_arrays(mask, array)
    return lax.select(mask, array, lax.full_like(array, fill))
