"""Replaces call sites with calls to their kernels, instantiating each distinct kernel once."""

from __future__ import annotations

import itertools
import json
import logging
import re
from collections.abc import Container, Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hlopass.analysis import Calls, ManualScopes, OpIndex, Survey
from hlopass.dialects import ir
from hlopass.errors import HlopassError, suggestion
from hlopass.ir import Function, Module, Op, PallasKernel, describe_types, leaf_types, pack, unpack
from hlopass.pipeline import Kernel, KernelRequest
from hlopass.rewrite import (
    copy_for_each_scope,
    erase_dead_ops,
    erase_unused_functions,
    import_function,
    replace_op,
    take_tuples_apart,
)
from hlopass.sharding import COLLECTIVES, MANUAL_COMPUTATION, Collective, ManualRegion, Mesh, Style
from hlopass.transforms._memory_kinds import normalize_memory_kinds
from hlopass.transforms.shardings import normalize_shardings
from hlopass.transforms.splicing._mesh_bridge import place_kernel
from hlopass.transforms.splicing._module_kernel import ModuleKernel

_DEEPEST_KERNEL = 64
_LOG = logging.getLogger("hlopass.passes")
SITE_OPS = ("stablehlo.custom_call", "stablehlo.composite")


def splice_kernels(module: Module, kernels: Mapping[str, Kernel], mesh: Mesh | None = None) -> None:
    """Replace the call sites of `kernels` and of nested modules with calls, as the pass `splice` does.

    `kernels` are some or all of `context.kernels`. One that matches no site is an error.
    """
    survey = Survey.of(module)
    style = survey.style
    if style is Style.GSPMD or survey.is_mixed or mesh not in (None, *survey.named_meshes[:1]):
        normalize_shardings(module, Style.SHARDY, mesh)
    splicer = Splicer(module, next(iter(Survey.of(module).named_meshes), None), kernels)
    splicer.run()
    for name in kernels:
        if name not in splicer.targets_seen:
            raise module.error(f"no call site is named '{name}'{suggestion(name, splicer.targets_seen)}")
    if style is Style.GSPMD:
        normalize_shardings(module, style, mesh)


class _Binding(NamedTuple):
    """A kernel, and the bindings that its own sites see: those of the place where it is defined."""

    name: str
    kernel: Kernel
    scope: Mapping[str, _Binding]


class _Partitioning(NamedTuple):
    """The mesh and the manual axes under which a module or a site runs."""

    mesh: Mesh | None
    manual_axes: frozenset[str] = frozenset()


class Splicer:
    """One run of splicing into a host, whose shardings must be Shardy."""

    def __init__(self, host: Module, mesh: Mesh | None, bound: Mapping[str, Kernel]) -> None:
        self.host = host
        self.targets_seen: set[str] = set()
        self._mesh = mesh
        self._bound = bound
        self._instances: dict[Hashable, tuple[Kernel, Module]] = {}
        self._stack: list[_Binding] = []

    def run(self) -> None:
        self._splice(self.host, {}, _Partitioning(self._mesh))

    def instance(self, name: str, kernel: Kernel, request: KernelRequest, site: Op) -> Module:
        """Return an instance of the kernel, ready for `import_into`."""
        return self._instance(_Binding(name, kernel, {}), request, site)

    def import_into(self, module: Module, name: str, instance: Module) -> Function:
        """Copy an instance's functions into a module, under names and channels that are free there."""
        for collective in Collective.all_in(instance):
            if collective.channel:
                collective.set_channel(next(self._free_channels))
        stem = re.sub(r"\W", "_", name.rpartition(".")[2], flags=re.ASCII)
        return import_function(instance.main, module, f"kernel_{stem}")

    @cached_property
    def _free_channels(self) -> Iterator[int]:
        users = self.host.find(*COLLECTIVES, "stablehlo.send", "stablehlo.recv")
        return itertools.count(max((Collective(op).channel for op in users), default=0) + 1)

    def _splice(self, module: Module, outer: Mapping[str, _Binding], place: _Partitioning) -> None:
        nested = {view.name: view for view in module.nested_modules if view.name}
        defined: dict[str, Kernel] = {
            name: ModuleKernel(view, f"module @{name}")
            for name, view in nested.items()
            if name not in self._bound
        }
        if module is self.host:
            defined.update(self._bound)
        scope = dict(outer)
        scope.update({name: _Binding(name, kernel, scope) for name, kernel in defined.items()})
        found = OpIndex.of(module).find(*SITE_OPS, MANUAL_COMPUTATION)
        self.targets_seen.update(filter(None, (op.target for op in found)))
        if sites := [op for op in found if op.target in scope]:
            if any(op.name == MANUAL_COMPUTATION for op in found):
                copy_for_each_scope(module, sites, lambda op: _inside(op, place))
            self._replace_sites(module, scope, place)
        for op in module.children("builtin.module"):
            if op.attributes.get("sym_name") in nested:
                op.erase()

    def _replace_sites(self, module: Module, scope: Mapping[str, _Binding], outer: _Partitioning) -> None:
        scopes = ManualScopes.of(module)
        functions: dict[Module, Function] = {}
        by_spelling: dict[Hashable, Function] = {}
        for site in _live_sites(module, scope):
            place = outer
            for region in reversed(scopes.chain(site)):
                place = _inside(region, place)
            binding, operands = scope[str(site.target)], unpack(site.operands, site)
            types, results = [operand.type for operand in operands], leaf_types(site.result_types)
            statics = site.attributes.raw(statics_attribute(site) or "backend_config")
            spelling = (binding.name, statics, place, tuple(types), tuple(results))
            if spelling not in by_spelling:
                wide = KernelRequest.any_is_wide([*types, *results])
                request = KernelRequest(types, _read_statics(site), module.context, wide, *place)
                instance = self._instance(binding, request, site)
                _check_results(site, instance, binding.kernel, request)
                if instance not in functions:
                    functions[instance] = self.import_into(module, binding.name, instance)
                by_spelling[spelling] = functions[instance]
            _replace(site, site.insert_call(by_spelling[spelling], operands))
        erase_unused_functions(module)

    def _instance(self, binding: _Binding, request: KernelRequest, site: Op) -> Module:
        is_cycle = any(outer.kernel is binding.kernel for outer in self._stack)
        if is_cycle or len(self._stack) >= _DEEPEST_KERNEL:
            problem = "form a cycle" if is_cycle else f"are nested more than {_DEEPEST_KERNEL} deep"
            path = " -> ".join(link.name for link in [*self._stack, binding])
            raise site.error(f"the kernels {problem}: {path}")
        key = (id(binding.kernel), request.key)
        if key not in self._instances:
            instance = _instantiate(binding, request, site)
            self._stack.append(binding)
            try:
                self._splice(instance, binding.scope, _Partitioning(request.mesh, request.manual_axes))
            except HlopassError as error:
                error.notes.append(f"inside the kernel '{binding.name}', called at {site.location}")
                raise
            finally:
                self._stack.pop()
            make_internal(instance.main)
            erase_dead_ops(instance)
            _warn_of_gathering(binding, instance, request, site)
            self._instances[key] = (binding.kernel, instance)  # Holding the kernel keeps its id its own.
        return self._instances[key][1]


def _instantiate(binding: _Binding, request: KernelRequest, site: Op) -> Module:
    kernel = binding.kernel
    try:
        instance = place_kernel(kernel.instantiate(request), request, is_traced=kernel.is_traced)
        normalize_memory_kinds(instance)
    except HlopassError as error:
        inner = f"is invalid: {error.location}: {error.message}" if error.location else error.message
        notes = [*error.notes, _provenance(kernel, request)]
        raise site.error(f"kernel '{binding.name}' {inner}", *notes) from error.__cause__
    return instance


def _provenance(kernel: Kernel, request: KernelRequest) -> str:
    return f"{'traced' if kernel.is_traced else 'instantiated'} {kernel.description} with {request}"


def _inside(op: Op, outer: _Partitioning) -> _Partitioning:
    """Return the partitioning inside a manual region, on the region's own mesh: there may be several."""
    region = ManualRegion.of(op)
    mesh = region.mesh if region.mesh.axes else outer.mesh
    return _Partitioning(mesh, outer.manual_axes.union(axis.name for axis in region.axes))


def _warn_of_gathering(binding: _Binding, instance: Module, request: KernelRequest, site: Op) -> None:
    """Warn of a Pallas kernel outside a manual region. XLA cannot partition it, and gathers its operands."""
    kernels, scopes = PallasKernel.all_in(instance) if request.mesh else [], ManualScopes(instance)
    split = {name for name, size in request.mesh.axes if size > 1} if request.mesh else set()
    if any(split - request.manual_axes - scopes.manual_axes(kernel.op) for kernel in kernels):
        _LOG.warning(
            "%s: warning: kernel '%s' calls Pallas outside shard_map, "
            "so XLA would gather its operands on every device",
            site.location,
            binding.name,
        )


def _live_sites(module: Module, kernels: Container[str]) -> list[Op]:
    """Return the sites, without those that only the decomposition of a bound composite would reach."""
    graph = Calls(module, OpIndex.of(module))
    for symbol, references in graph.references.items():
        graph.references[symbol] = [
            (op, to) for op, to in references if op.name == "func.call" or op.target not in kernels
        ]
    live = graph.reachable()
    return [op for op in graph.index.find(*SITE_OPS) if op.target in kernels and op.function.symbol in live]


def make_internal(entry: Function) -> None:
    """Remove donation, layouts and memory kinds from the ports of what is no longer an executable's entry."""
    with entry.batch():
        for port in entry.ports:
            port.attributes.discard(
                *(name for name in port.attributes if name not in ("mhlo.sharding", "sdy.sharding"))
            )


def _check_results(site: Op, instance: Module, kernel: Kernel, request: KernelRequest) -> None:
    given, expected = leaf_types(instance.main.type.results), leaf_types(site.result_types)
    if given != expected:
        texts = [str(types[0]) if len(types) == 1 else describe_types(types) for types in (given, expected)]
        raise site.error(
            f"kernel '{site.target}' returns {texts[0]}, but this call site expects {texts[1]}",
            _provenance(kernel, request),
        )


def _replace(site: Op, call: Op) -> None:
    call.attributes.update_frontend(site.attributes.frontend)
    leaves = iter(unpack(call.results, site))
    values = replace_op(site, [pack(leaves, type, site) for type in site.result_types])
    take_tuples_apart([op for value in values if (op := value.produced_by("stablehlo.tuple"))])


def statics_attribute(site: Op) -> str | None:
    names = ("composite_attributes", "mhlo.backend_config", "backend_config")
    return next(filter(site.attributes.__contains__, names), None)


def _read_statics(site: Op) -> dict[str, Any]:
    name = statics_attribute(site)
    statics = site.attributes[name] if name else {}
    if isinstance(statics, str):
        try:
            statics = json.loads(statics or "{}")
        except (ValueError, RecursionError) as error:
            raise site.error(f"the backend_config of '{site.target}' is not JSON: {error}") from None
    if not isinstance(statics, dict):
        raise site.error(f"the backend_config of '{site.target}' must be a JSON object of static arguments")
    return {key: _plain(value, site) for key, value in statics.items()}


def _plain(value: Any, site: Op) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return [_plain(element, site) for element in value]
    if isinstance(value, dict):
        return {key: _plain(entry, site) for key, entry in value.items()}
    if isinstance(value, ir.Attribute | ir.Type):
        raise site.error(f"the static argument {value} of '{site.target}' has no Python value")
    return value
