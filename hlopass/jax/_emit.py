"""A replacement written as a JAX function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from hlopass.analysis import ManualScopes, Survey
from hlopass.errors import HlopassError
from hlopass.ir import Module, Op, Value, types_of
from hlopass.kernels import PythonKernel, function_key, static_key
from hlopass.passes.splice import Splicer
from hlopass.pipeline import RUNNING, KernelRequest
from hlopass.rewrite import MATCHED_OP
from hlopass.sharding import Mesh


def emit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Insert the ops of `function(*args, **kwargs)`, and return its value, or a tuple of them.

    Call it in a pattern, or inside `op.building()`. IR values, also in lists, tuples and dicts, become
    arrays, and every other argument is static. In a pass, the function is traced under the module's mesh and
    lowered for the target, so it may be a `shard_map` around a Pallas kernel.
    """
    import jax

    leaves, tree = jax.tree.flatten((args, kwargs))
    operands = [each for each in leaves if isinstance(each, ir.Value)]
    before = _insertion_point(operands)
    module = before.module

    def applied(*arrays: Any) -> Any:
        remaining = iter(arrays)
        filled = [next(remaining) if isinstance(each, ir.Value) else each for each in leaves]
        positional, named = tree.unflatten(filled)
        return function(*positional, **named)

    request = _request(before, types_of(operands))
    spelled = (each.type if isinstance(each, ir.Value) else static_key(each) for each in leaves)
    context, name = RUNNING.get(None), getattr(function, "__name__", "function")
    platform = context.platform if context else "tpu"
    splicer = module._remember(Splicer, context, lambda: Splicer(module, None, {}))

    def trace() -> Module:
        return splicer.instance(name, PythonKernel(lambda _: applied, name, platform), request, before)

    instance = module._remember(
        (emit, function_key(function), tree, platform, request.key, *spelled), None, trace
    )
    if context and Survey.of(instance).styles:
        context._has_new_shardings = True
    results = tuple(_copy_in(instance, name, splicer, operands, before))
    return results[0] if len(results) == 1 else results


def _request(before: Op, types: list[ir.Type]) -> KernelRequest:
    """The function sees the mesh and the manual axes of the place where it goes, if those are certain."""
    module, context = before.module, RUNNING.get(None)
    is_wide = KernelRequest.any_is_wide([*types, *before.result_types])
    if context is not None and context.module is module:  # One look at the module serves a whole pass.
        mesh, scopes, is_marked = module._remember(
            _request, context, lambda: _surroundings(module, context.mesh)
        )
    else:
        mesh, scopes, is_marked = _surroundings(module, Survey.of(module).mesh)
    if is_marked or not scopes.is_certain(before):
        return KernelRequest(types, {}, module.context, is_wide)
    return KernelRequest(
        types, {}, module.context, is_wide, scopes.mesh(before) or mesh, scopes.manual_axes(before)
    )


def _surroundings(module: Module, mesh: Mesh | None) -> tuple[Mesh | None, ManualScopes, bool]:
    """GSPMD's markers do not say which ops are between them, so a module that has any gives no mesh."""
    return mesh, ManualScopes(module), bool(Survey.of(module).manual_markers)


def _copy_in(
    instance: Module, name: str, splicer: Splicer, operands: list[ir.Value], before: Op
) -> list[Value]:
    module = before.module
    if len(instance.functions) == 1 and not Survey.of(instance).collectives:
        return instance.main.body.copy_to(before, operands)
    # Importing gives the helper functions and the channels names that are free.
    entry = splicer.import_into(module, name, instance)
    results = entry.body.copy_to(before, operands)
    module._bury(entry.raw)
    return results


def _insertion_point(operands: list[ir.Value]) -> Op:
    matched = MATCHED_OP.get(None)
    modules = [value._module for value in operands if isinstance(value, Value)] + (
        [matched.module] if matched else []
    )
    try:
        return Op(ir.InsertionPoint.current.ref_operation.operation, modules[0])
    except (ValueError, AttributeError, IndexError):
        raise HlopassError(
            "emit has nowhere to insert: call it in a pattern, or inside op.building()"
        ) from None
