"""Replaces call sites with calls to their kernels, instantiating each distinct kernel once."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxlib.mlir import ir

from hlopass._errors import HlopassError
from hlopass.annotations._collectives import COLLECTIVES, channel_of, renumber_channels
from hlopass.annotations._inheriting import with_sharding_of
from hlopass.annotations._scopes import ManualScopes
from hlopass.annotations._survey import MANUAL_COMPUTATION
from hlopass.annotations._transfers import respell_memory_kinds
from hlopass.ir import Function, MemoryKind, Module, Op
from hlopass.ir._call_graph import CallGraph, erase_unused_functions, import_function
from hlopass.ir._editing import erase_dead_ops, insert_call, pack, unpack
from hlopass.ir._module import SymbolNames
from hlopass.ir._port import FRONTEND_ATTRIBUTES
from hlopass.ir._types import describe_types, leaf_types, types_of
from hlopass.sharding._attributes import GSPMD, SHARDY, ShardingReader
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._shardy import parse_manual_axes
from hlopass.splicing._mesh_bridge import place_kernel
from hlopass.splicing._module_kernel import ModuleKernel
from hlopass.splicing._sites import (
    SITE_OPS,
    Kernel,
    Request,
    has_wide_elements,
    read_statics,
    statics_attribute,
)

_DEEPEST_KERNEL = 64


class _Binding(NamedTuple):
    """A kernel, and the bindings that its own sites see: those of the place where it is defined."""

    name: str
    kernel: Kernel
    scope: Mapping[str, _Binding]


class _Place(NamedTuple):
    """Where a module or a site runs."""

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
        self._splice(self.host, {}, _Place(self._mesh))

    def instance(self, name: str, kernel: Kernel, request: Request, site: Op) -> Module:
        """The kernel, ready for `import_into`."""
        return self._instance(_Binding(name, kernel, {}), request, site)

    def import_into(self, module: Module, name: str, instance: Module, names: SymbolNames) -> Function:
        if instance.find(*COLLECTIVES):
            renumber_channels(instance, self._free_channels)
        stem = re.sub(r"\W", "_", name.rpartition(".")[2], flags=re.ASCII)
        return import_function(instance.main, module, f"kernel_{stem}", names)

    @cached_property
    def _free_channels(self) -> Iterator[int]:
        users = self.host.find(*COLLECTIVES, "stablehlo.send", "stablehlo.recv")
        return itertools.count(max(map(channel_of, users), default=0) + 1)

    def _splice(self, module: Module, outer: Mapping[str, _Binding], place: _Place) -> None:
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
        found = module.find(*SITE_OPS, MANUAL_COMPUTATION)
        self.targets_seen.update(filter(None, (op.target for op in found)))
        if any(op.target in scope for op in found):
            self._replace_sites(module, found, scope, place)
        for view in nested.values():
            Op(view.op.raw, module).erase()

    def _replace_sites(
        self, module: Module, found: Sequence[Op], scope: Mapping[str, _Binding], outer: _Place
    ) -> None:
        reader = ShardingReader(module)
        regions: dict[Op, Hashable] = {
            op: _inside(op, reader, outer) for op in found if op.name == MANUAL_COMPUTATION
        }
        scopes = ManualScopes(module, [op for op in found if op.target in scope], regions)
        names = module._symbol_names()
        functions: dict[Module, Function] = {}
        by_spelling: dict[Hashable, Function] = {}
        for site in _live_sites(module, scope):
            place = outer
            for region in reversed(scopes.chain(site)):
                place = _inside(region, reader, place)
            binding, operands = scope[str(site.target)], unpack(site.operands, site)
            types, results = types_of(operands), leaf_types(site.raw.results.types)
            statics = site.attributes.raw(statics_attribute(site) or "backend_config")
            spelling = (binding.name, statics, place, tuple(types), tuple(results))
            if spelling not in by_spelling:
                wide = has_wide_elements([*types, *results])
                request = Request(types, read_statics(site), module.context, wide, *place)
                instance = self._instance(binding, request, site)
                _check_results(site, instance, binding.kernel, request)
                if instance not in functions:
                    functions[instance] = self.import_into(module, binding.name, instance, names)
                by_spelling[spelling] = functions[instance]
            _replace(site, insert_call(site, by_spelling[spelling], operands))
        erase_unused_functions(module)

    def _instance(self, binding: _Binding, request: Request, site: Op) -> Module:
        is_cycle = any(each.kernel is binding.kernel for each in self._stack)
        if is_cycle or len(self._stack) >= _DEEPEST_KERNEL:
            problem = "form a cycle" if is_cycle else f"are nested more than {_DEEPEST_KERNEL} deep"
            path = " -> ".join(each.name for each in [*self._stack, binding])
            raise site.error(f"the kernels {problem}: {path}")
        key = (id(binding.kernel), request.key)
        if key not in self._instances:
            instance = _instantiate(binding, request, site)
            self._stack.append(binding)
            try:
                self._splice(instance, binding.scope, _Place(request.mesh, request.manual_axes))
            except HlopassError as error:
                error.notes.append(f"inside the kernel '{binding.name}', called at {site.location}")
                raise
            finally:
                self._stack.pop()
            make_internal(instance.main)
            erase_dead_ops(instance)
            self._instances[key] = (binding.kernel, instance)  # Holding the kernel keeps its id its own.
        return self._instances[key][1]


def _instantiate(binding: _Binding, request: Request, site: Op) -> Module:
    kernel = binding.kernel
    try:
        instance = place_kernel(kernel.instantiate(request), request, is_traced=kernel.is_traced)
        respell_memory_kinds(instance, MemoryKind.DEVICE)
    except HlopassError as error:
        inner = f"is invalid: {error.location}: {error.message}" if error.location else error.message
        notes = [*error.notes, _provenance(kernel, request)]
        raise site.error(f"kernel '{binding.name}' {inner}", *notes) from error.__cause__
    return instance


def _provenance(kernel: Kernel, request: Request) -> str:
    return f"{'traced' if kernel.is_traced else 'instantiated'} {kernel.description} with {request}"


def _inside(region: Op, reader: ShardingReader, outer: _Place) -> _Place:
    """A module may have several meshes, and manual axes are those of their region's."""
    inputs = reader.read(region, region.attributes.raw("in_shardings"), types_of(region.operands))
    mesh = next((each.mesh for each in (*inputs, *reader.of_results(region)) if each.mesh.axes), outer.mesh)
    axes = parse_manual_axes(str(region.attributes.raw("manual_axes")))
    return _Place(mesh, outer.manual_axes.union(axis.name for axis in axes))


def _live_sites(module: Module, kernels: Container[str]) -> list[Op]:
    """The sites, without those that only the decomposition of a bound composite would reach."""
    graph = CallGraph(module)
    for symbol, references in graph.references.items():
        graph.references[symbol] = [
            (op, to) for op, to in references if op.name == "func.call" or op.target not in kernels
        ]
    live = graph.reachable(
        symbol for symbol, each in graph.functions.items() if each.is_public or symbol == "main"
    )
    functions = (function for symbol, function in graph.functions.items() if symbol in live)
    return [op for function in functions for op in function.find(*SITE_OPS) if op.target in kernels]


def make_internal(entry: Function) -> None:
    """Donation, layouts and memory kinds describe an executable's signature, which this no longer is."""
    with entry.batch():
        for port in entry.ports:
            port.attributes.discard(*(name for name in port.attributes if name not in (GSPMD, SHARDY)))


def _check_results(site: Op, instance: Module, kernel: Kernel, request: Request) -> None:
    given, expected = leaf_types(instance.main.type.results), leaf_types(site.raw.results.types)
    if given != expected:
        texts = [str(types[0]) if len(types) == 1 else describe_types(types) for types in (given, expected)]
        raise site.error(
            f"kernel '{site.target}' returns {texts[0]}, but this call site expects {texts[1]}",
            _provenance(kernel, request),
        )


def _replace(site: Op, call: Op) -> None:
    if site.attributes.get(FRONTEND_ATTRIBUTES):
        call.attributes[FRONTEND_ATTRIBUTES] = site.attributes.raw(FRONTEND_ATTRIBUTES)
    leaves = iter(unpack(call.results, site))
    values = with_sharding_of(site, [pack(leaves, type, site) for type in site.raw.results.types])
    site.replace_with(*values)
    _forward_tuples(values, site.module)


def _forward_tuples(values: Sequence[ir.Value], module: Module) -> None:
    for packed in filter(None, (module.value(value).produced_by("stablehlo.tuple") for value in values)):
        elements = packed.operands
        for user in packed.result.users:
            if user.name == "stablehlo.get_tuple_element":
                user.replace_with(*with_sharding_of(user, [elements[user.attributes["index"]]]))
        if not packed.is_used:
            packed.erase()
