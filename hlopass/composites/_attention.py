"""The composites for attention.

*Scores* are the products of each query with each key. *Logits* are those once they are capped, biased and
masked, and *weights* are the softmax of the logits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from hlopass.composites._composite import Composite, Dims, Shapes
from hlopass.composites._masks import EmptyRows, Term


@dataclass(frozen=True)
class Attention(Composite):
    """Softmax attention, and its gradients. The fields say all that is known of it before it runs.

    Forward:   (q, k, v, real_queries, real_keys, *terms)  ->  (output, logsumexp)
    Backward:  (q, k, v, real_queries, real_keys, output, logsumexp, d_output, *terms)
               ->  (dq, dk, dv, [d_bias])
    """

    names = ("hlopass.attention", "hlopass.attention_backward")
    LOWEST: ClassVar[float] = float(np.finfo(np.float32).min)
    """The log-sum-exp of a query that sees no key is near this."""

    behind: int | None = None
    """The most that a query's position may exceed that of a key which it sees."""
    ahead: int | None = None
    """The most that a key's position may exceed the query's. It is 0 for a causal mask."""
    cap: float | None = None
    """The logits start as `cap * tanh(scores / cap)`."""
    empty_rows: EmptyRows = EmptyRows.IMPOSSIBLE
    """What a query that sees no key gives."""
    precision: str | None = None
    """It is `highest` if a float32 matmul asked for more than the default."""
    terms: tuple[Term, ...] = ()
    """The masks, biases and dropouts that further operands give, in order."""
    fills: tuple[float, ...] = ()
    """There is one for each term. The terms that change the weights come last, and ignore theirs."""
    gradient_of: int | None = None
    """The number of the term whose bias gets a gradient."""
    summed: tuple[int, ...] = ()
    """The dimensions of the scores that this gradient is summed over."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "empty_rows", EmptyRows(self.empty_rows))
        object.__setattr__(self, "terms", tuple(map(Term, self.terms)))
        if len(self.fills) != len(self.terms):
            raise ValueError("each term needs a fill")

    @property
    def bias_number(self) -> int | None:
        """The number, among the backward composite's operands, of the bias that gets a gradient."""
        if self.gradient_of is None:
            return None
        return 7 + sum(2 if term is Term.ADD_WHERE else 1 for term in self.terms[: self.gradient_of + 1])

    def dimensions(self, shapes: Shapes) -> tuple[list[Dims], list[Dims]]:
        """Number the dimensions as those of the scores, `[*batch, *group, queries, keys]`, and then distance.

        A term's operand of the shape `[..., 1, queries + keys - 1]` has one element for each diagonal.
        """
        *rows, last = scores = range(len(shapes[0]))
        batch = range(len(shapes[1]) - 2)
        like_q, like_k = (*rows, None), (*batch, last, None)
        operands: list[Dims] = [like_q, like_k, like_k, (*batch, rows[-1]), (*batch, last)]
        results: list[Dims] = [like_q, tuple(rows)]
        if self.is_backward:
            operands, results = [*operands, *results, like_q], operands[:3]
        for shape in shapes[len(operands) :]:
            dims = tuple(None if size == 1 else dim for dim, size in enumerate(shape))
            operands.append((*dims[:-1], len(scores)) if shape[-1] > shapes[1][-2] else dims)
        if self.bias_number is not None:
            dims = tuple(None if dim in self.summed else dim for dim in scores)
            is_by_distance = len(scores) in operands[self.bias_number]
            results.append((*dims[:-2], None, len(scores)) if is_by_distance else dims)
        return operands, results

    def batch(self, shapes: Shapes) -> Sequence[int]:
        """Return the dimensions that queries and keys share, and that no bias's gradient is summed over."""
        return [dim for dim in range(len(shapes[1]) - 2) if dim not in self.summed]

    def decompose(self, *arrays: Any) -> Sequence[Any]:
        """Compute the results in plain ops, from all the scores at once."""
        q, k, v = arrays[:3]
        dtypes = [q.dtype, k.dtype, v.dtype, np.float32] if self.is_backward else [v.dtype, np.float32]
        return [result.astype(dtype) for result, dtype in zip(self.block(*arrays), dtypes)]

    def block(self, *arrays: Any, offset: Any = 0) -> Sequence[Any]:
        """Return, in float32, what some queries and all the keys that they see add to the results.

        `offset` is the first query's position less the first key's.
        """
        from hlopass.composites import _scores

        return (_scores.pull_back if self.is_backward else _scores.attend)(self, offset, *arrays)
