"""The forward and the backward half of attention kernels, as calls of their own.

JAX offers them only joined by `jax.grad`, and cuDNN's only on real devices.
"""

from __future__ import annotations

from typing import Any


def cudnn_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    is_causal: bool,
    window: int | None = None,
    lengths: tuple[Any, Any] | None = None,
    starts: tuple[Any, Any] | None = None,
) -> tuple[Any, Any]:
    """Return the output and the log-sum-exp, `[sequences, heads, queries]`, of one device's attention.

    The arrays are `[batch, length, heads, features]`, and `q` is already scaled. With a `window`, a query
    sees that many keys, up to its own. `lengths` has two int32 vectors, with the number of queries and of
    keys in each sequence. The results for all other tokens are undefined. A sequence starts at the front of
    its example, or else at the tokens that `starts` gives, which count through the whole batch. That needs
    Hopper or later, one width for all three arrays, and two or more sequences for each example.
    """
    from hlopass.compat import cudnn

    output, logsumexp = cudnn.forward(q, k, v, cudnn.Masking(is_causal, window, lengths, starts))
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
    lengths: tuple[Any, Any] | None = None,
    starts: tuple[Any, Any] | None = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of q, k and v, from the results of an earlier `cudnn_attention`."""
    from hlopass.compat import cudnn

    mask = cudnn.Masking(is_causal, window, lengths, starts)
    dq, dk, dv = cudnn.backward(q, k, v, mask, logsumexp, output, output_gradient)
    return dq, dk, dv


def splash_gradients(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    segment_ids: Any,
    output: Any,
    logsumexp: Any,
    output_gradient: Any,
) -> tuple[Any, Any, Any]:
    """Return the gradients of q, k and v for a splash attention `kernel`, from an earlier call's residuals.

    `jax.vjp` would run the forward kernel again, which a pass that emits the two apart does not want.
    """
    from hlopass.compat import tracing

    return tracing.splash_backward(kernel, (q, k, v, segment_ids, None, output, logsumexp), output_gradient)
