"""A replacement written as a JAX function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from hlopass._errors import HlopassError
from hlopass.ir import Op, Value
from hlopass.ir._editing import copy_body
from hlopass.ir._types import types_of
from hlopass.jax._python_kernel import PythonKernel
from hlopass.jax._statics import function_key, static_key
from hlopass.pipeline._patterns import MATCHED_OP
from hlopass.splicing._sites import Request, has_wide_elements
from hlopass.splicing._splicer import Splicer


def emit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Insert the ops of `function(*args, **kwargs)`, and return its value, or a tuple of them.

    Call it in a pattern, or inside `op.building()`. IR values, also in lists, tuples and dicts, become
    arrays, and every other argument is static.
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

    types = types_of(operands)
    is_wide = has_wide_elements([*types, *types_of(before.results)])
    spelled = (each.type if isinstance(each, ir.Value) else static_key(each) for each in leaves)
    key = (function_key(function), tree, is_wide, *spelled)
    name = getattr(function, "__name__", "function")
    splicer = Splicer(module, None, {})
    if key not in module._emitted:
        kernel = PythonKernel(lambda _: applied, name, "tpu")
        module._emitted[key] = splicer.instance(
            name, kernel, Request(types, {}, module.context, is_wide), before
        )
    instance = module._emitted[key]
    has_helpers = len(instance.functions) > 1
    body = (
        splicer.import_into(module, name, instance, module._symbol_names()) if has_helpers else instance.main
    )
    results = tuple(map(module.value, copy_body(body.block, operands, before)))
    if has_helpers:
        body._erase_unreferenced()
    return results[0] if len(results) == 1 else results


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
