"""Between JAX functions and modules. jax itself is imported on first use."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Literal

from hlopass.errors import HlopassError
from hlopass.jax._attention import cudnn_attention, cudnn_gradients, splash_gradients
from hlopass.jax._emit import emit
from hlopass.jax._export import NamedArguments as NamedArguments
from hlopass.jax._export import Selection as Selection
from hlopass.jax._export import export
from hlopass.jax._intercept import intercept
from hlopass.pipeline import Showing, memory_limit_of
from hlopass.running import choose_shardings, run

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
    mesh: Any = None,
    shardings: Literal["auto"] | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """Do as `jax.jit` does with these `options`, and run passes that may stack the arguments of layers.

    The function takes and returns its own pytrees. A result that is a row of a stack is copied out only when
    it is read, so a loop that passes its state back in pays for no stacking after the first step. With
    `shardings="auto"`, `auto-shard` places the arguments that are on no mesh yet. `mesh` is JAX's, or a dict
    of axis sizes.
    """
    if shardings not in (None, "auto") or (mesh and not shardings):
        raise HlopassError('a mesh goes with shardings="auto"', notes=["give other shardings as to jax.jit"])
    if function is None:
        options |= {"pipeline": pipeline, "bind": bind, "memory": memory, "verbose": verbose}
        return functools.partial(jit, mesh=mesh, shardings=shardings, **options)
    from hlopass.jax._jit import AutoPlacement, JittedFunction
    from hlopass.jax._program import Rewriter

    def rewrite(module: Module, pipeline: PipelineSpec, **settings: Any) -> Module:
        passes = functools.partial(run, pipeline=pipeline, bind=bind, memory=memory, **settings)
        return Showing(verbose).around(passes, module)

    def choose(module: Module, **settings: Any) -> Module:
        passes = functools.partial(choose_shardings, memory=memory_limit_of(memory), **settings)
        return Showing(verbose).around(passes, module)

    placing = AutoPlacement(mesh, choose) if shardings else None
    return JittedFunction(function, Rewriter(pipeline, rewrite), options, placing)
