"""A replacement written as a JAX function."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from jaxlib.mlir import ir

from hlopass.analysis import ManualScopes, Survey
from hlopass.compat import jax_settings
from hlopass.errors import HlopassError
from hlopass.ir import Module, Op, Value, types_of
from hlopass.kernels import PythonKernel, function_key, static_key
from hlopass.pipeline import RUNNING, KernelRequest
from hlopass.rewrite import MATCHED_OP
from hlopass.sharding import Mesh, Style, meshes_of
from hlopass.transforms import expand_scans, inline_calls, normalize_shardings
from hlopass.transforms.splicing import Splicer


def emit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Insert the ops of `function(*args, **kwargs)`, and return its value, or a tuple of them.

    Call it in a pattern, or inside `op.building()`. IR values, also in lists, tuples and dicts, become
    arrays, and every other argument is static. In a pass, the function is traced under the module's mesh and
    lowered for the target, so it may be a `shard_map` around a Pallas kernel. JAX's settings are at their
    defaults, but for those that the pass itself chooses in a `with` block.
    """
    import jax

    leaves, tree = jax.tree.flatten((args, kwargs))
    operands = [leaf for leaf in leaves if isinstance(leaf, ir.Value)]
    before = _insertion_point(operands)
    module = before.module

    def applied(*arrays: Any) -> Any:
        remaining = iter(arrays)
        filled = [next(remaining) if isinstance(leaf, ir.Value) else leaf for leaf in leaves]
        positional, named = tree.unflatten(filled)
        return function(*positional, **named)

    around = _surroundings(module)
    request = around.request(before, types_of(operands))
    spelled = (leaf.type if isinstance(leaf, ir.Value) else static_key(leaf) for leaf in leaves)
    running, name = RUNNING.get(None), getattr(function, "__name__", "function")
    context = running.context if running else None
    platform = context.platform if context else "tpu"
    splicer = module._remember(Splicer, context, lambda: Splicer(module, None, {}))

    def trace() -> Module:
        with jax_settings.at_defaults():
            traced = splicer.instance(name, PythonKernel(lambda _: applied, name, platform), request, before)
        with traced.scope():  # Each copy would otherwise bring its own copies of JAX's helper functions.
            inline_calls(traced)
            expand_scans(traced)
        return traced

    instance = module._remember(
        (emit, function_key(function), tree, platform, request.key, jax_settings.chosen(), *spelled),
        None,
        trace,
    )
    if (fitted := around.on_own_mesh(instance, request)) is None and running and Survey.of(instance).styles:
        running.has_new_shardings = True
    results = tuple(_copy_in(fitted or instance, name, splicer, operands, before))
    return results[0] if len(results) == 1 else results


class _Surroundings:
    """What a function that is emitted into a module has to fit."""

    def __init__(self, survey: Survey, mesh: Mesh | None) -> None:
        self._survey, self._mesh, self._entry = survey, mesh, survey.module.entry
        self._fitted: dict[Module, Module] = {}

    @cached_property
    def _scopes(self) -> ManualScopes:
        return ManualScopes.of(self._survey.module)

    def request(self, before: Op, types: list[ir.Type]) -> KernelRequest:
        """Return the request for a function that is emitted before an op.

        The function sees the mesh and the manual axes of the place where it goes, if those are certain.

        GSPMD's markers do not say which ops are between them, so a module that has any gives no mesh.
        """
        is_wide = KernelRequest.any_is_wide([*types, *before.result_types])
        request = partial(KernelRequest, types, {}, before.module.context, is_wide)
        if self._survey.manual_markers:
            return request()
        if before.parent == self._entry:  # No region is around it, so the module need not be read.
            return request(self._mesh)
        if not self._scopes.is_certain(before):
            return request()
        return request(self._scopes.mesh(before) or self._mesh, self._scopes.manual_axes(before))

    def on_own_mesh(self, instance: Module, request: KernelRequest) -> Module | None:
        """Return a copy of the instance that names the module's own mesh, and so needs no conversion."""
        declared = meshes_of(self._survey.module)
        if request.manual_axes or self._survey.is_mixed or [*declared.values()] != [request.mesh]:
            return None
        if instance not in self._fitted and Survey.of(instance).styles:
            self._fitted[instance] = instance.copy()
            normalize_shardings(self._fitted[instance], Style.SHARDY)
        fitted = self._fitted.get(instance)
        return fitted if fitted and meshes_of(fitted) == declared else None


def _surroundings(module: Module) -> _Surroundings:
    running = RUNNING.get(None)
    if running is None or (context := running.context).module is not module:
        return _Surroundings(survey := Survey.of(module), survey.mesh)
    return module._remember(
        _Surroundings, context, lambda: _Surroundings(context._first_survey, context.mesh)
    )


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
    holders = [*operands, MATCHED_OP.get(None)]
    modules = [holder.module for holder in holders if isinstance(holder, Value | Op)]
    try:
        return Op(ir.InsertionPoint.current.ref_operation.operation, modules[0])
    except (ValueError, AttributeError, IndexError):
        raise HlopassError(
            "emit has nowhere to insert: call it in a pattern, or inside op.building()"
        ) from None
