"""Writes collected shardings as GSPMD, with each manual region as a call between markers, as JAX does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jaxlib.mlir import ir

from hlopass.annotations._collecting import Annotation, Annotations, Region, is_unconstrained, says_nothing
from hlopass.annotations._region_building import is_token
from hlopass.annotations._writing import batching_ports, constrain_holder, constrained, just_after
from hlopass.ir import Module, Op, Port, Value
from hlopass.ir._editing import insert_call
from hlopass.ir._effects import is_constraint
from hlopass.ir._module import SymbolNames
from hlopass.ir._types import is_static, is_tensor, leaf_types, shape_of
from hlopass.ir._walk import ops_in
from hlopass.sharding._attributes import (
    CONSTRAINT_TARGET,
    ENTER_MANUAL,
    GSPMD,
    LEAVE_MANUAL,
    SHARDY,
    ShardingReader,
)
from hlopass.sharding._gspmd import open_dims_text, to_gspmd
from hlopass.sharding._mesh import Axis
from hlopass.sharding._model import Dim, Sharding

_FULLY_MANUAL = Sharding(fully_manual=True)


def write_gspmd(found: Annotations) -> None:
    module = found.survey.module
    with batching_ports(found.survey):
        for annotation in found.values:
            _annotate(annotation)
    for op in found.per_device_effects if found.survey.device_count > 1 else ():
        _store(op, [to_gspmd(_FULLY_MANUAL)] * max(len(leaf_types(op.raw.results.types)), 1))
    names = module._symbol_names()
    for region in found.regions:
        _write_region(region, names)
    for op in found.survey.shardy_ops:
        if not op.is_erased and op.name != "sdy.return":
            _replace_shardy_op(op)
    for op in module.find("stablehlo.custom_call"):
        op.attributes.discard("sdy.sharding_rule")
    for op in module.children("sdy.mesh"):
        op.erase()


def move_port_shardings_inside(module: Module) -> None:
    """As constraints. XLA ignores the shardings on the signature of a computation that is only called."""
    reader, main = ShardingReader(module), module.main
    with main.batch():
        for port in main.ports:
            if shardings := reader.of_port(port):
                port.attributes.discard(GSPMD)
                constrain_holder(port, shardings, _constrain)


def _text(sharding: Sharding) -> str:
    return to_gspmd(Sharding(unknown=True, group=sharding.group) if is_unconstrained(sharding) else sharding)


def _marker(target: str, value: ir.Value, type: ir.Type, sharding: Sharding, before: Op) -> ir.Value:
    if sharding.unreduced:
        raise before.error(f"GSPMD cannot express the unreduced axes of {sharding}")
    groups_only = sharding.group is not None and is_unconstrained(sharding)
    attributes = {
        "call_target_name": target,
        "backend_config": "" if groups_only else open_dims_text(sharding),
        GSPMD: _text(sharding) if groups_only else to_gspmd(sharding),
    }
    return before.insert_before("stablehlo.custom_call", [value], [type], attributes).result


def _constrain(value: ir.Value, sharding: Sharding, before: Op) -> ir.Value:
    return _marker(CONSTRAINT_TARGET, value, value.type, sharding, before)


def _under(sharding: Sharding, manual: tuple[Axis, ...]) -> Sharding:
    """The sharding of a value inside a region with these manual axes."""
    if not manual or sharding.mesh.is_maximal:
        return sharding
    if len(manual) == len(sharding.mesh.axes):
        return _FULLY_MANUAL
    dims = (
        dim._replace(axes=tuple(axis for axis in dim.axes if Axis(axis.name) not in manual))
        for dim in sharding.dims
    )
    return replace(sharding, dims=tuple(dims), replicated=(), manual=manual)


def _annotate(annotation: Annotation) -> None:
    holder = annotation.holder
    manual = annotation.region.manual_axes if annotation.region else ()
    shardings = [_under(each, manual) for each in annotation.shardings]
    if unreduced := next((each for each in shardings if each.unreduced), None):
        raise holder.error(f"GSPMD cannot express the unreduced axes of {unreduced}")
    if isinstance(holder, Op) and (is_constraint(holder.raw) or holder.name == "sdy.reshard"):
        holder.replace_with(constrained(holder.operands[0], shardings, _constrain, holder))
        return
    holder.attributes.discard(SHARDY, GSPMD)
    # Only a constraint can leave a dimension open, and XLA aborts on `{unknown}` in a tuple.
    is_bare_unknown = len(shardings) == 1 and is_unconstrained(shardings[0])
    # An entry's argument needs a layout, so it closes.
    is_argument = isinstance(holder, Port) and holder.is_input and holder.function.is_public
    if any(each.is_open for each in shardings) and not (is_bare_unknown or is_argument):
        constrain_holder(holder, [None if says_nothing(each) else each for each in shardings], _constrain)
        return
    _store(holder, [_text(each) for each in shardings])


def _store(holder: Op | Port, texts: Sequence[str]) -> None:
    types = [holder.type] if isinstance(holder, Port) else holder.raw.results.types
    is_tuple = len(texts) > 1 or any(isinstance(type, ir.TupleType) and type.num_types for type in types)
    holder.attributes[GSPMD] = f"{{{', '.join(texts)}}}" if is_tuple else texts[0]


def _evenly_tiled(sharding: Sharding, type: ir.Type, manual: tuple[Axis, ...]) -> Sharding:
    """Without the free axes that would pad a manually split dimension, and so shift its manual parts."""
    if not is_static(type):
        return sharding
    dims = list(sharding.dims)
    for index, (dim, tiles, size) in enumerate(zip(dims, sharding.tiles, shape_of(type))):
        if size % tiles and (axes := tuple(axis for axis in dim.axes if axis in manual)):
            dims[index] = Dim(axes)
    return replace(sharding, dims=tuple(dims))


def _write_region(region: Region, names: SymbolNames) -> None:
    op, outer, inner = region.op, region.outer_axes, region.manual_axes
    block = op.raw.regions[0].blocks[0]
    adds_axes = Sharding(region.mesh)._count(region.own_axes) > 1

    def cross(target: str, value: ir.Value, type: ir.Type, sharding: Sharding) -> ir.Value:
        if not adds_axes or not is_tensor(type):
            return value
        enters = target == ENTER_MANUAL
        sharding = _evenly_tiled(sharding, value.type if enters else type, inner)
        before, after = (outer, inner) if enters else (inner, outer)
        return _marker(
            target, _constrain(value, _under(sharding, before), op), type, _under(sharding, after), op
        )

    operands = [
        cross(ENTER_MANUAL, operand, argument.type, sharding)
        for operand, argument, sharding in zip(op.operands, block.arguments, region.inputs())
    ]
    outputs = region.outputs()
    results = _call_body(op, block, operands, names)
    op.replace_with(
        *(
            cross(LEAVE_MANUAL, local, result.type, sharding)
            for local, result, sharding in zip(results, op.results, outputs)
        )
    )


def _call_body(region: Op, block: ir.Block, operands: list[ir.Value], names: SymbolNames) -> list[Value]:
    """Move the block into a function, and return what a call gives for each of the block's results."""
    *body, terminator = ops_in(block)
    arguments, returned = _tokens_last(operands), _tokens_last(terminator.operands)
    function = region.module._add_function(
        names.claim("manual_body"), [operands[index].type for index in arguments], region.raw.location
    )
    for index, new in zip(arguments, function.block.arguments):
        block.arguments[index].replace_all_uses_with(new)
    end = function.terminator.raw
    for op in body:
        op.move_before(end)
    function._return([terminator.operands[index] for index in returned], [{} for _ in returned])
    results = dict(zip(returned, insert_call(region, function, [operands[at] for at in arguments]).results))
    return [results[index] for index in range(len(results))]


def _tokens_last(values: Sequence[ir.Value]) -> list[int]:
    """The order in which the region is read back, since only tensors have markers."""
    return sorted(range(len(values)), key=lambda index: is_token(values[index]))


def _replace_shardy_op(op: Op) -> None:
    if op.name == "sdy.constant":
        op.replace_with(
            op.insert_before("stablehlo.constant", (), [op.result.type], op.attributes.raw_items()).result
        )
    elif op.name == "sdy.propagation_barrier":  # Only a hint.
        op.replace_with(*op.operands)
    elif op.name == "sdy.sharding_group":
        [value], alike = op.operands, Sharding(unknown=True, group=op.attributes["group_id"])
        op.erase()
        with just_after(value) as place:
            value.replace_uses_with(_constrain(value, alike, place))
    else:
        raise op.error(f"GSPMD cannot express '{op.name}'")
