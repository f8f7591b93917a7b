"""JAX's primitives for cuDNN's attention.

Its public function wraps them in a partitioner that needs devices.
"""

from __future__ import annotations

import inspect
from typing import Any

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

# A bias, lengths, offsets and page tables are all left out, by passing an empty array for each.
_OPTIONAL_OPERANDS = 7
_SEED = 42


def forward(q: Any, k: Any, v: Any, *, is_causal: bool, window: int | None) -> Any:
    settings = _settings(is_causal, window)
    return fused._dot_product_attention_fwd_p.bind(q, k, v, *_left_out(q), **settings, is_training=True)


def backward(q: Any, k: Any, v: Any, *residuals: Any, is_causal: bool, window: int | None) -> Any:
    return fused._dot_product_attention_bwd_p.bind(
        q, k, v, *_left_out(q), *residuals, **_settings(is_causal, window)
    )


def _left_out(q: Any) -> list[Any]:
    return [jnp.zeros(0, q.dtype)] * _OPTIONAL_OPERANDS


def _settings(is_causal: bool, window: int | None) -> dict[str, Any]:
    taken = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
    return {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in taken} | {
        "scale": 1.0,
        "seed": _SEED,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": fused.MaskType.CAUSAL if is_causal else fused.MaskType.NO_MASK,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
