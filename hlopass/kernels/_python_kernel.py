"""A kernel that is a Python function of JAX arrays, traced on an abstract mesh and without any device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from hlopass.compat.mlir import module_of
from hlopass.errors import HlopassError, suggestion
from hlopass.formats import parse_into
from hlopass.ir import Module, dtype_of, is_static, shape_of
from hlopass.pipeline import KernelRequest, summary, user_frames
from hlopass.sharding import NUM_PARTITIONS, Mesh


@dataclass(eq=False)
class PythonKernel:
    """A kernel that traces a function for each request. Only then is jax imported, and `load` called."""

    load: Callable[[Mesh | None], Callable[..., Any]]
    description: str
    platform: str

    is_traced = True

    def instantiate(self, request: KernelRequest) -> Module:
        for type in request.operands:
            if not is_static(type):
                raise HlopassError(
                    f"cannot be traced for a {type}", notes=["--arg-types makes shapes static"]
                )
        function = self.load(request.mesh)
        _check_signature(function, request)
        try:
            return self._trace_on_a_mesh(function, request)
        except HlopassError:
            raise
        except (Exception, SystemExit) as error:
            raise _raised_by_user(error, request.mesh) from error

    def _trace_on_a_mesh(self, function: Callable[..., Any], request: KernelRequest) -> Module:
        try:
            return self._trace(function, request, request.mesh)
        except ValueError as error:
            if not request.mesh or request.manual_axes or "context mesh" not in str(error).lower():
                raise
        # It brings a mesh of its own, which JAX allows only where there is no other.
        return self._trace(function, request, None)

    def _trace(self, function: Callable[..., Any], request: KernelRequest, mesh: Mesh | None) -> Module:
        import jax

        from hlopass.compat.tracing import abstract_mesh

        def kernel(*operands: Any) -> Any:
            return function(*operands, **request.statics)

        return lower(
            kernel,
            [jax.ShapeDtypeStruct(shape_of(type), dtype_of(type)) for type in request.operands],
            context=request.context,
            source=self.description,
            platform=self.platform,
            x64=request.needs_x64,
            ambient=abstract_mesh(mesh.shape) if mesh else None,
            manual_axes=request.manual_axes,
        )


def _check_signature(function: Callable[..., Any], request: KernelRequest) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A built-in, which will complain by itself.
        return
    try:
        signature.bind(*request.operands, **request.statics)
    except TypeError as error:
        unknown = [name for name in request.statics if name not in signature.parameters]
        takes_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()
        )
        problem = f"cannot be called by this site: {error}"
        if unknown and not takes_any:
            problem = f"has no static argument '{unknown[0]}'{suggestion(unknown[0], signature.parameters)}"
        raise HlopassError(problem, notes=[f"the kernel takes {signature}"]) from None


def lower(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *,
    context: ir.Context,
    source: str,
    platform: str,
    x64: bool,
    ambient: Any = None,
    manual_axes: frozenset[str] = frozenset(),
    donated: Sequence[int] = (),
) -> Module:
    """Lower under the abstract mesh `ambient`.

    With `manual_axes`, `function` sees one device's part, and is wrapped in a stand-in manual region.
    """
    import jax

    from hlopass.compat import tracing

    if manual_axes:
        whole = jax.sharding.PartitionSpec()
        function = jax.shard_map(
            function, in_specs=whole, out_specs=whole, axis_names=manual_axes, check_vma=False
        )
    with (
        tracing.off_the_accelerators(ambient.size if ambient else 1),
        tracing.tracing_settings(x64=x64),
        tracing.shard_maps_that_forget(),
        tracing.use_abstract_mesh(ambient) if ambient else nullcontext(),
    ):
        traced = jax.jit(function, keep_unused=True, donate_argnums=tuple(donated)).trace(*arguments)
        lowered = tracing.lower_without_callbacks(traced, platform)
    if lowered is None:
        raise HlopassError("calls back into Python, as jax.debug.print does, which a module cannot carry")
    bytecode, _ = module_of(lowered)
    module = parse_into(context, bytecode, source)
    if module.attributes.get(NUM_PARTITIONS) == 1:  # JAX counts only the devices of the arguments' shardings.
        del module.attributes[NUM_PARTITIONS]
    return module


def _raised_by_user(error: BaseException, mesh: Mesh | None) -> HlopassError:
    notes = user_frames(error)
    if any(word in str(error).lower() for word in ("mesh", "axis name", "shard_map")):
        notes.append(_describe_host(mesh))
    cause = summary(error).partition("\n--------------------\nFor simplicity, JAX")[0]
    return HlopassError(f"raised {cause}", notes=notes)


def _describe_host(mesh: Mesh | None) -> str:
    if mesh is None:
        return "the host has no mesh; pass --mesh to give it one"
    advice = ", which was inferred; pass --mesh to name its axes" if mesh.is_inferred else ""
    return f"the host's mesh is {mesh}{advice}"
