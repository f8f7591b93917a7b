"""Between JAX functions and modules. jax itself is imported on first use."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from hlopass.jax._cudnn import cudnn_attention, cudnn_gradients
from hlopass.jax._emit import emit
from hlopass.jax._export import NamedArguments as NamedArguments
from hlopass.jax._export import Selection as Selection
from hlopass.jax._export import export
from hlopass.jax._intercept import intercept
from hlopass.jax._splash import splash_gradients
from hlopass.pipeline import Showing
from hlopass.running import run

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from hlopass.ir import Module
    from hlopass.kernels import Binding
    from hlopass.pipeline import PipelineSpec

__all__ = [
    "as_function",
    "cudnn_attention",
    "cudnn_gradients",
    "emit",
    "export",
    "intercept",
    "jit",
    "splash_gradients",
]


def as_function(module: Module) -> Callable[..., Any]:
    """A function of JAX arrays that runs `module`, by itself or inside `jax.jit`. It has no gradient."""
    from hlopass.jax import _call

    return _call.as_function(module)


def jit(
    function: Callable[..., Any] | None = None,
    *,
    pipeline: PipelineSpec = "optimize",
    bind: Mapping[str, Binding] | None = None,
    memory: int | str | None = None,
    verbose: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """Do as `jax.jit` does with these `options`, and run passes that may stack the arguments of layers.

    The function takes and returns its own pytrees. A result that is a row of a stack is copied out only when
    it is read, so a loop that passes its state back in pays for no stacking after the first step.
    """
    if function is None:
        return functools.partial(jit, pipeline=pipeline, bind=bind, memory=memory, verbose=verbose, **options)
    from hlopass.jax._jit import Jitted

    def rewrite(module: Module, target: str) -> Module:
        passes = functools.partial(run, pipeline=pipeline, bind=bind, target=target, memory=memory)
        return Showing(verbose, None).around(passes, module)

    return Jitted(function, rewrite, options)
