"""Between JAX functions and modules. jax itself is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hlopass.jax._cudnn import cudnn_attention, cudnn_gradients
from hlopass.jax._emit import emit
from hlopass.jax._export import NamedArguments as NamedArguments
from hlopass.jax._export import Selection as Selection
from hlopass.jax._export import export
from hlopass.jax._intercept import intercept
from hlopass.jax._splash import splash_gradients

if TYPE_CHECKING:
    from collections.abc import Callable

    from hlopass.ir import Module

__all__ = [
    "as_function",
    "cudnn_attention",
    "cudnn_gradients",
    "emit",
    "export",
    "intercept",
    "splash_gradients",
]


def as_function(module: Module) -> Callable[..., Any]:
    """A function of JAX arrays that runs `module`, by itself or inside `jax.jit`. It has no gradient."""
    from hlopass.jax import _call

    return _call.as_function(module)
