"""Writes collected shardings as GSPMD, with each manual region as a call between markers, as JAX does."""

from __future__ import annotations

from dataclasses import replace

from jaxlib.mlir import ir

from hlopass.annotations._collecting import Annotation, Annotations, Region, is_unconstrained
from hlopass.annotations._writing import batching_ports, constrain_holder, first_op_after
from hlopass.ir import Module, Op, Port
from hlopass.ir._editing import insert_call
from hlopass.ir._effects import is_constraint
from hlopass.ir._module import SymbolNames
from hlopass.ir._types import is_tensor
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
from hlopass.sharding._model import Sharding

_FULLY_MANUAL = Sharding(fully_manual=True)


def write_gspmd(found: Annotations) -> None:
    module = found.survey.module
    texts: dict[tuple[Sharding, int], str] = {}
    with batching_ports(found.survey):
        for annotation in found.values:
            _annotate(annotation, texts)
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


def _annotate(annotation: Annotation, texts: dict[tuple[Sharding, int], str]) -> None:
    holder = annotation.holder
    manual = annotation.region.manual_axes if annotation.region else ()
    shardings = [_under(each, manual) for each in annotation.shardings]
    if unreduced := next((each for each in shardings if each.unreduced), None):
        raise holder.error(f"GSPMD cannot express the unreduced axes of {unreduced}")
    if isinstance(holder, Op) and (is_constraint(holder.raw) or holder.name == "sdy.reshard"):
        holder.replace_with(_constrain(holder.operands[0], shardings[0], holder))
        return
    holder.attributes.discard(SHARDY, GSPMD)
    # Only a constraint can leave a dimension open. An entry's argument needs a layout, so it closes.
    is_argument = isinstance(holder, Port) and holder.is_input and holder.function.is_public
    if not is_argument and any(each.is_open and not is_unconstrained(each) for each in shardings):
        constrain_holder(holder, [None if is_unconstrained(each) else each for each in shardings], _constrain)
        return
    keys = [(each, len(each.dims)) for each in shardings]
    texts.update({key: _text(key[0]) for key in keys if key not in texts})
    types = [holder.type] if isinstance(holder, Port) else holder.raw.results.types
    is_tuple = len(keys) > 1 or (
        len(types) == 1 and isinstance(types[0], ir.TupleType) and types[0].num_types
    )
    text = ", ".join(map(texts.__getitem__, keys))
    holder.attributes[GSPMD] = f"{{{text}}}" if is_tuple else text


def _write_region(region: Region, names: SymbolNames) -> None:
    op, outer, inner = region.op, region.outer_axes, region.manual_axes
    block = op.raw.regions[0].blocks[0]
    adds_axes = Sharding(region.mesh)._count(region.own_axes) > 1

    def cross(target: str, value: ir.Value, type: ir.Type, before: Sharding, after: Sharding) -> ir.Value:
        if not adds_axes or not is_tensor(type):
            return value
        return _marker(target, _constrain(value, before, op), type, after, op)

    operands = [
        cross(ENTER_MANUAL, operand, argument.type, _under(sharding, outer), _under(sharding, inner))
        for operand, argument, sharding in zip(op.operands, block.arguments, region.inputs())
    ]
    outputs = region.outputs()
    call = _call_body(op, block, operands, names)
    op.replace_with(
        *(
            cross(LEAVE_MANUAL, local, result.type, _under(sharding, inner), _under(sharding, outer))
            for local, result, sharding in zip(call.results, op.results, outputs)
        )
    )


def _call_body(region: Op, block: ir.Block, operands: list[ir.Value], names: SymbolNames) -> Op:
    module = region.module
    *body, terminator = ops_in(block)
    function = module._add_function(
        names.claim("manual_body"), [each.type for each in block.arguments], region.raw.location
    )
    for old, new in zip(block.arguments, function.block.arguments):
        old.replace_all_uses_with(new)
    end = function.terminator.raw
    for op in body:
        op.move_before(end)
    function._return(list(terminator.operands), [{} for _ in terminator.operands])
    return insert_call(region, function, operands)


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
        value.replace_uses_with(_constrain(value, alike, first_op_after(value)))
    else:
        raise op.error(f"GSPMD cannot express '{op.name}'")
