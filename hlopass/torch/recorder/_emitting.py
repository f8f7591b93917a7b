"""Writes a graph as a module.

JAX lowers all the distinct recipes side by side, in one function. The ops behind a recipe's results are its
*template*, which is copied for each node. So the time in JAX does not grow with the number of layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax

from hlopass.analysis import Phase, reachable
from hlopass.compat import jax_settings, mlir, tracing
from hlopass.dialects import ir
from hlopass.errors import HlopassError, SourceLocation, abridged
from hlopass.ir import (
    PHASE,
    Function,
    Module,
    Op,
    defining_op,
    from_array,
    inputs_of,
    remap_inputs,
    tensor_type,
    to_attribute,
    walk,
)
from hlopass.kernels import lower
from hlopass.rewrite import erase_unused_functions
from hlopass.runtime import from_torch
from hlopass.torch.recorder._graph import Constant, GraphNode, GraphValue, Recipe, Verbatim, nodes_before
from hlopass.torch.tracing import REWRITE, Place, numpy_dtype
from hlopass.transforms import inline_calls

_CONSTANT = "stablehlo.constant"


def build_module(
    inputs: Sequence[GraphValue], outputs: Sequence[GraphValue], platform: str, source: str
) -> Module:
    """Return a module that computes the outputs from the inputs, which may be any values of the graph."""
    nodes = nodes_before(outputs, set(inputs))
    first_nodes: dict[Recipe, GraphNode] = {}
    for node in nodes:
        if isinstance(node.operation, Recipe):
            first_nodes.setdefault(node.operation, node)
    module = _lower_recipes(first_nodes, platform, source)
    with module.scope():
        side_by_side = module.main
        writer = _Writer(module, dict(zip(first_nodes, _templates(side_by_side, list(first_nodes)))), inputs)
        for node in nodes:
            writer.write(node)
        main = writer.finish(outputs)
        side_by_side.erase()
        main.attributes.update({"sym_name": "main", "sym_visibility": None})
        erase_unused_functions(module)
        _locate_decompositions(module)
    return module


def _lower_recipes(recipes: Mapping[Recipe, GraphNode], platform: str, source: str) -> Module:
    def side_by_side(*operands: Sequence[Any]) -> list[Sequence[Any]]:
        return [_lower(*pair, arrays) for pair, arrays in zip(recipes.items(), operands)]

    types = list(map(_operand_types, recipes))
    with jax_settings.without_the_callers(), jax_settings.at_defaults():
        module = lower(
            side_by_side, types, context=mlir.new_context(), source=source, platform=platform, x64=True
        )
    with module.scope():
        # The pass inlines only into public functions, and the decompositions of composites have calls too.
        composites = module.find("stablehlo.composite")
        private = [module.function(op.attributes["decomposition"]) for op in composites]
        for visibility in ("public", "private"):
            for function in filter(None, private):
                function.attributes["sym_visibility"] = visibility
            inline_calls(module)
    for name in ("jax.uses_shape_polymorphism", "mhlo.num_replicas"):
        module.attributes[name] = None
    return module


def require_lowering(recipe: Recipe) -> None:
    """Raise now what lowering the recipe would raise later, when its op could no longer run in PyTorch."""
    with (
        jax_settings.without_the_callers(),
        jax_settings.at_defaults(),
        tracing.off_the_accelerators(1),
        tracing.tracing_settings(x64=True),
    ):
        jax.eval_shape(lambda *arrays: recipe.lower(*arrays), *_operand_types(recipe))


def _operand_types(recipe: Recipe) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, numpy_dtype(dtype)) for shape, dtype in recipe.operands]


def _lower(recipe: Recipe, node: GraphNode, arrays: Sequence[Any]) -> Sequence[Any]:
    try:
        return recipe.lower(*arrays)
    except (ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        reason = abridged(str(error).strip().partition("\n")[0], 240)
        place = node.place and SourceLocation(node.place.file, node.place.line, 1)
        raise HlopassError(
            f"{recipe.name} has no lowering for these operands: {reason}", place, [REWRITE]
        ) from None


class _TemplateOp(NamedTuple):
    """An op of a template, with what copying it needs read out once."""

    op: ir.Operation
    name: str
    types: list[ir.Type]
    attributes: dict[str, ir.Attribute]
    inputs: list[ir.Value]
    results: list[ir.Value]
    has_regions: bool

    @classmethod
    def of(cls, op: ir.Operation) -> _TemplateOp:
        types, attributes = list(op.results.types), dict(mlir.attributes_of(op))
        return cls(op, op.name, types, attributes, inputs_of(op), list(op.results), len(op.regions) > 0)


class _RecipeTemplate(NamedTuple):
    arguments: list[ir.Value]
    steps: list[_TemplateOp]
    results: list[ir.Value]


def _templates(function: Function, recipes: Sequence[Recipe]) -> Iterator[_RecipeTemplate]:
    arguments, results = iter(function.block.arguments), iter(function.terminator.raw.operands)
    positions = {op: position for position, op in enumerate(function.ops)}

    def producers(values: Iterable[ir.Value]) -> list[Op]:
        return [Op(op, function.module) for op in map(defining_op, values) if op is not None]

    for recipe in recipes:
        returned = list(itertools.islice(results, len(recipe.results)))
        ops = reachable(producers(returned), lambda op: producers(inputs_of(op.raw)))
        steps = [_TemplateOp.of(op.raw) for op in sorted(ops, key=positions.__getitem__)]
        yield _RecipeTemplate(list(itertools.islice(arguments, len(recipe.operands))), steps, returned)


class _Writer:
    """Writes nodes into a new function of the module."""

    def __init__(
        self, module: Module, templates: Mapping[Recipe, _RecipeTemplate], inputs: Sequence[GraphValue]
    ) -> None:
        self._module, self._templates, context = module, templates, module.context
        self._type = cache(lambda type: tensor_type(type.shape, numpy_dtype(type.dtype), context))
        self._location = cache(lambda place, name: _location(place, name, context))
        self._marks = {phase: {PHASE: to_attribute(phase.value, context)} for phase in Phase}
        self._main = module.add_function(
            "recorded", [self._type(value.type) for value in inputs], ir.Location.unknown(context)
        )
        self._end = ir.InsertionPoint(self._main.terminator.raw)
        self._constants: dict[ir.Attribute, ir.Operation] = {}
        self._misplaced: dict[Op, ir.Location] = {}
        """These were cloned, and so have their template's location. Each is given with its own."""
        self._values: dict[GraphValue, ir.Value] = dict(zip(inputs, self._main.block.arguments))

    def write(self, node: GraphNode) -> None:
        operands = [self._values[value] for value in node.operands]
        mark = self._marks[node.place.phase] if node.place else {}
        match operation := node.operation:
            case Recipe(name=name):
                location = self._location(node.place, name)
                results = self._copy(self._templates[operation], operands, location, mark)
            case Verbatim(name, attributes):
                results = self._create(node, name, operands, {**attributes, **mark})
            case Constant(tensor):
                value = from_array(from_torch(tensor), self._module.context)
                results = self._constant(value, self._location(node.place, "constant")).results
            case None:
                return
        for value, result in zip(node.results, results, strict=True):
            self._values.setdefault(value, result)  # One of several results may be an input.

    def finish(self, outputs: Sequence[GraphValue]) -> Function:
        self._module.note_raw_edits()
        self._main.set_outputs([self._values[value] for value in outputs])
        for op, location in self._misplaced.items():
            _relocate(self._module, walk(op.raw), location)
        return self._main

    def _constant(self, value: ir.Attribute, location: ir.Location) -> ir.Operation:
        if value not in self._constants:
            self._constants[value] = ir.Operation.create(
                _CONSTANT, [value.type], [], {"value": value}, loc=location, ip=self._end
            )
        return self._constants[value]

    def _create(
        self, node: GraphNode, name: str, operands: list[ir.Value], attributes: Mapping[str, Any]
    ) -> Any:
        converted = {key: to_attribute(item, self._module.context) for key, item in attributes.items()}
        types = list(map(self._type, node.types))
        location = self._location(node.place, name.partition(".")[2])
        return ir.Operation.create(name, types, operands, converted, loc=location, ip=self._end).results

    def _copy(
        self,
        template: _RecipeTemplate,
        operands: Sequence[ir.Value],
        location: ir.Location,
        mark: dict[str, ir.Attribute],
    ) -> list[ir.Value]:
        """Write a template's ops, each with the `mark` of its phase. Constants are shared, and have none."""
        copies = dict(zip(template.arguments, operands, strict=True))
        for op, name, types, attributes, inputs, results, has_regions in template.steps:
            if has_regions:
                copy = op.clone(ip=self._end).operation
                remap_inputs(copy, copies)
                for key, attribute in mark.items():
                    copy.attributes[key] = attribute
                self._misplaced[Op(copy, self._module)] = location
            elif name == _CONSTANT:
                copy = self._constant(attributes["value"], location)
            else:
                read = [copies[value] for value in inputs]
                copy = ir.Operation.create(name, types, read, attributes | mark, loc=location, ip=self._end)
            copies.update(zip(results, copy.results))
        return [copies[value] for value in template.results]


def _location(place: Place | None, name: str, context: ir.Context) -> ir.Location:
    return place.location(name, context) if place else ir.Location.unknown(context)


def _locate_decompositions(module: Module) -> None:
    """Give the ops that define a composite its location, in place of the lines of its lowering."""
    sites = {op.attributes["decomposition"]: op for op in reversed(module.find("stablehlo.composite"))}
    for function in module.functions:
        if site := sites.get(function.symbol):
            _relocate(module, walk(function.raw)[1:], site.raw.location)


def _relocate(module: Module, ops: Sequence[ir.Operation], location: ir.Location) -> None:
    for op in ops:
        if replaced := mlir.set_location(op, location):
            module._bury(replaced)
