"""cuDNN's attention as two calls, which JAX offers only joined by `jax.grad` and on real devices."""

from __future__ import annotations

from typing import Any


def cudnn_attention(q: Any, k: Any, v: Any, *, is_causal: bool, window: int | None = None) -> tuple[Any, Any]:
    """Return the output and the log-sum-exp, which is `[batch, heads, queries]`, of one device's attention.

    The arrays are `[batch, length, heads, features]`, and `q` is already scaled. With a `window`, a query
    sees that many keys, up to its own.
    """
    from hlopass.compat import cudnn

    output, logsumexp = cudnn.forward(q, k, v, is_causal=is_causal, window=window)
    return output, logsumexp


def cudnn_gradients(
    q: Any,
    k: Any,
    v: Any,
    *,
    output: Any,
    logsumexp: Any,
    output_gradient: Any,
    is_causal: bool,
    window: int | None = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of q, k and v, from the results of an earlier `cudnn_attention`."""
    from hlopass.compat import cudnn

    dq, dk, dv = cudnn.backward(
        q, k, v, logsumexp, output, output_gradient, is_causal=is_causal, window=window
    )
    return dq, dk, dv
