"""The first choice for a GPU: cuDNN's attention.

It takes `[batch, length, heads, features]`. That is how a projection gives its result, so XLA cancels the
transposes here against those that made the composite's operands.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from hlopass.jax import cudnn_attention, cudnn_gradients
from hlopass.passes.lower_attention._structure import Structure


@dataclass(frozen=True)
class Cudnn:
    def attend(self, structure: Structure, q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
        rank = _batch_rank(k)
        output, normalizer = cudnn_attention(
            *(_by_token(each, rank) for each in (q, k, v)), **_mask(structure)
        )
        return _by_head(output, rank, (*q.shape[:-1], v.shape[-1])), normalizer.reshape(q.shape[:-1])

    def pull_back(self, structure: Structure, *arrays: Any) -> list[Any]:
        q, k, v, _, _, output, normalizer, gradient = arrays
        rank = _batch_rank(k)
        found = cudnn_gradients(
            *(_by_token(each, rank) for each in (q, k, v)),
            output=_by_token(output, rank),
            logsumexp=normalizer.reshape(math.prod(q.shape[:rank]), -1, q.shape[-2]),
            output_gradient=_by_token(gradient, rank),
            **_mask(structure),
        )
        return [_by_head(each, rank, like.shape) for each, like in zip(found, (q, k, v))]


def _mask(structure: Structure) -> dict[str, Any]:
    return {
        "is_causal": structure.ahead == 0,
        "window": None if structure.behind is None else structure.behind + 1,
    }


def _batch_rank(k: Any) -> int:
    """Of the dimensions that queries and keys share, the last counts as the heads."""
    return max(0, int(k.ndim) - 3)


def _by_token(array: Any, rank: int) -> Any:
    length, features = array.shape[-2:]
    return jnp.moveaxis(array, -2, rank).reshape(math.prod(array.shape[:rank]), length, -1, features)


def _by_head(array: Any, rank: int, shape: tuple[int, ...]) -> Any:
    return jnp.moveaxis(array.reshape(*shape[:rank], shape[-2], *shape[rank:-2], shape[-1]), rank, -2)
