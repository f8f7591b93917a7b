"""JAX's primitives for cuDNN's attention.

Its public function wraps them in a partitioner that needs devices, and jax 0.10 gives the wrong offsets there
for keys that have fewer heads than the queries.
"""

from __future__ import annotations

import inspect
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

_SEED = 42


class Masking(NamedTuple):
    """The fields are the arguments of `hlopass.jax.cudnn_attention`."""

    is_causal: bool
    window: int | None
    lengths: tuple[Array, Array] | None
    starts: tuple[Array, Array] | None


def forward(q: Array, k: Array, v: Array, mask: Masking) -> Any:
    operands = _optional_operands(q, k, mask)
    return fused._dot_product_attention_fwd_p.bind(q, k, v, *operands, **_settings(mask), is_training=True)


def backward(q: Array, k: Array, v: Array, mask: Masking, *residuals: Array) -> Any:
    operands = _optional_operands(q, k, mask)
    return fused._dot_product_attention_bwd_p.bind(q, k, v, *operands, *residuals, **_settings(mask))


def _optional_operands(q: Array, k: Array, mask: Masking) -> list[Array]:
    """Return the bias, two of lengths, two of offsets and two page tables. An empty array stands for none."""
    absent = [jnp.zeros(0, q.dtype)] * 2
    if mask.lengths is None or mask.starts is None:
        return [absent[0], *(mask.lengths or absent), *absent, *absent]
    lengths = (array.reshape(len(q), -1) for array in mask.lengths)
    return [absent[0], *lengths, *map(_offsets, mask.starts, (q, k)), *absent]


def _offsets(starts: Array, array: Array) -> Array:
    """cuDNN reads one flat list of elements' offsets, and the end. JAX infers their count from the shape."""
    examples, tokens, *rest = array.shape
    padded = jnp.pad(starts, (0, examples), constant_values=examples * tokens)
    return (padded * math.prod(rest)).reshape(examples, -1)


def _settings(mask: Masking) -> dict[str, Any]:
    taken = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
    kinds = ("NO_MASK", "CAUSAL") if mask.lengths is None else ("PADDING", "PADDING_CAUSAL")
    return {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in taken} | {
        "scale": 1.0,
        "seed": _SEED,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType[kinds[mask.is_causal]],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": mask.window,
    }
