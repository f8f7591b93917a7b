"""Writes collected shardings as GSPMD, with each manual region as a call between markers, as JAX does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hlopass.dialects import ir
from hlopass.ir import Module, Op, Port, Value, is_static, is_tensor, is_token, leaf_types
from hlopass.rewrite import erase_if_dead
from hlopass.sharding import (
    ENTER_MANUAL,
    LEAVE_MANUAL,
    SHARDING_GROUP,
    Axis,
    Dim,
    Sharding,
    Style,
    constrain,
    insert_marker,
    is_constraint,
    set_shardings,
    shardings_of,
)
from hlopass.transforms.shardings._annotations import (
    Annotation,
    Annotations,
    CollectedRegion,
    is_unconstrained,
    says_nothing,
)
from hlopass.transforms.shardings._constraints import batching_ports, constrain_holder, constrained

_FULLY_MANUAL = Sharding(fully_manual=True)


def write_gspmd(found: Annotations) -> None:
    module, is_sharded = found.survey.module, found.device_count > 1
    for op in found.survey.need_shardy:
        if is_sharded and op not in found.per_device:
            raise op.error(
                f"GSPMD cannot partition '{op.name}'", "keep it as Shardy, or put it in a shard_map"
            )
    # What GSPMD has no use for may be all that keeps other ops alive. Those go at the end.
    orphans: list[Value] = []
    with batching_ports(module):
        for annotation in found.values:
            orphans += _annotate(annotation)
    if is_sharded:
        for op in found.per_device:
            set_shardings(op, [_FULLY_MANUAL] * max(len(leaf_types(op.result_types)), 1), Style.GSPMD)
    for region in found.regions:
        if region.mesh.size_along(region.own_axes) > 1:
            _write_region(region)
        else:
            orphans += _dissolve(region)
    for op in found.survey.shardy_ops:
        if not op.is_erased and op.name not in ("sdy.return", SHARDING_GROUP):
            _replace_shardy_op(op)
    _write_groups(module)
    erase_if_dead(filter(None, (value.producer for value in orphans if not value.is_erased)))
    for op in module.children("sdy.mesh"):
        op.erase()
    _discard_shardy_notes(module)


def move_port_shardings_inside(module: Module) -> None:
    """Turn the entry's GSPMD shardings into constraints. XLA ignores those on a function that is called."""
    main = module.main
    with main.batch():
        for port in main.ports:
            if shardings := shardings_of(port):
                set_shardings(port, [])
                constrain_holder(port, shardings, _constrain)


def _annotate(annotation: Annotation) -> list[Value]:
    """Write the shardings, and return the values that may have lost their only reader."""
    holder, manual = annotation.holder, annotation.region.manual_axes if annotation.region else ()
    shardings = [_under(sharding, manual) for sharding in annotation.shardings]
    _require_reduced(holder, *shardings)
    telling = [None if says_nothing(sharding) else sharding for sharding in shardings]
    if isinstance(holder, Op) and (is_constraint(holder) or holder.name == "sdy.reshard"):
        [operand] = holder.operands
        holder.replace_with(constrained(operand, telling, _constrain, holder))
        return [] if any(telling) else [operand]
    # Only a constraint can leave a dimension open, and XLA aborts on `{unknown}` in a tuple.
    is_bare_unknown = len(shardings) == 1 and is_unconstrained(shardings[0])
    # An entry's argument needs a layout, so it closes.
    is_argument = isinstance(holder, Port) and holder.is_input and holder.function.is_public
    if not any(telling):
        set_shardings(holder, [])
    elif any(sharding.is_open for sharding in shardings) and not (is_bare_unknown or is_argument):
        set_shardings(holder, [])
        constrain_holder(holder, telling, _constrain)
    else:
        set_shardings(holder, list(map(_as_unknown, shardings)), Style.GSPMD)
    return []


def _require_reduced(holder: Op | Port, *shardings: Sharding) -> None:
    for sharding in shardings:
        if sharding.unreduced:
            raise holder.error(f"GSPMD cannot express the unreduced axes of {sharding}")


def _as_unknown(sharding: Sharding) -> Sharding:
    """Return a sharding that is open in every way as GSPMD's `{unknown}`, and any other as it is."""
    return Sharding(unknown=True, group=sharding.group) if is_unconstrained(sharding) else sharding


def _constrain(value: Value, sharding: Sharding, before: Op) -> Value:
    _require_reduced(before, sharding)
    stated = sharding if sharding.group is None else _as_unknown(sharding)
    return constrain(value, stated, before, Style.GSPMD)


def _under(sharding: Sharding, manual: tuple[Axis, ...]) -> Sharding:
    """Return the sharding inside a region with these manual axes, without Shardy's `replicated`."""
    if not manual or sharding.mesh.is_maximal:
        return replace(sharding, replicated=()) if sharding.replicated else sharding
    if len(manual) == len(sharding.mesh.axes):
        return _FULLY_MANUAL
    dims = (
        dim._replace(axes=tuple(axis for axis in dim.axes if Axis(axis.name) not in manual))
        for dim in sharding.dims
    )
    return replace(sharding, dims=tuple(dims), replicated=(), manual=manual)


def _evenly_tiled(sharding: Sharding, type: ir.Type, manual: tuple[Axis, ...]) -> Sharding:
    """Drop the free axes that would pad a manually split dimension, and so shift its manual parts."""
    if not is_static(type):
        return sharding
    dims = list(sharding.dims)
    for index, (dim, tiles, size) in enumerate(zip(dims, sharding.tiles, type.shape)):
        if size % tiles and (axes := tuple(axis for axis in dim.axes if axis in manual)):
            dims[index] = Dim(axes)
    return replace(sharding, dims=tuple(dims))


def _write_region(region: CollectedRegion) -> None:
    op, outer, inner = region.op, region.outer_axes, region.manual_axes

    def cross(target: str, value: Value, type: ir.Type, sharding: Sharding) -> Value:
        if not is_tensor(type):
            return value
        whole, before, after = (value.type, outer, inner) if target == ENTER_MANUAL else (type, inner, outer)
        sharding = _evenly_tiled(sharding, whole, inner)
        _require_reduced(op, sharding)
        stated = _constrain(value, _under(sharding, before), op)
        return insert_marker(target, stated, type, _under(sharding, after), op)

    local_types = [argument.type for argument in op.regions[0].arguments]
    operands = list(map(partial(cross, ENTER_MANUAL), op.operands, local_types, region.inputs()))
    returned = _call_body(op, operands)
    op.replace_with(*map(partial(cross, LEAVE_MANUAL), returned, op.result_types, region.outputs()))


def _call_body(op: Op, operands: list[Value]) -> list[Value]:
    """Move the region's body into a function, and return what a call gives for each of the body's results."""
    [body] = op.regions
    arguments, results = _tokens_last(operands), _tokens_last(body.returned)
    function = op.module.add_function("manual_body", [operands[index].type for index in arguments], op)
    inside = dict(zip(arguments, function.body.arguments))
    returned = body.move_to(function.terminator, [inside[index] for index in range(len(operands))])
    function.set_outputs([returned[index] for index in results])
    given = dict(zip(results, op.insert_call(function, [operands[index] for index in arguments]).results))
    return [given[index] for index in range(len(results))]


def _tokens_last(values: Sequence[Value]) -> list[int]:
    """Return the order in which the region is read back, since only tensors have markers."""
    return sorted(range(len(values)), key=lambda index: is_token(values[index].type))


def _dissolve(region: CollectedRegion) -> list[Value]:
    """Replace a region that splits nothing with its ops. Return the values that may now be unread."""
    op = region.op

    def under_constraints(values: Sequence[Value], shardings: Sequence[Sharding]) -> list[Value]:
        stated = (_under(sharding, region.outer_axes) for sharding in shardings)
        return [
            _constrain(value, sharding, op)
            if sharding.dims and sharding.mesh.size > 1 and not says_nothing(sharding)
            else value
            for value, sharding in zip(values, stated)
        ]

    operands = op.operands
    returned = op.regions[0].move_to(op, under_constraints(operands, region.inputs()))
    op.replace_with(*under_constraints(returned, region.outputs()))
    return [*operands, *returned]


def _replace_shardy_op(op: Op) -> None:
    if op.name == "sdy.constant":
        constant = op.insert_before("stablehlo.constant", (), op.result_types, op.attributes.raw_items())
        op.replace_with(constant.result)
    elif op.name == "sdy.propagation_barrier":  # It is only a hint.
        op.replace_with(*op.operands)
    else:
        raise op.error(f"GSPMD cannot express '{op.name}'")


def _write_groups(module: Module) -> None:
    """Write sharding groups as constraints. Each goes in front of its value's others, so work backwards."""
    groups = [(op, op.operands[0], op.attributes["group_id"]) for op in module.find(SHARDING_GROUP)]
    for op, _, _ in groups:
        op.erase()
    for _, value, group in reversed(groups):
        value.wrap(partial(_join_group, group))


def _join_group(group: int, value: Value, before: Op) -> Value:
    return _constrain(value, Sharding(unknown=True, group=group), before)


def _discard_shardy_notes(module: Module) -> None:
    """Remove the `sdy.*` attributes that are left: rules and debugging notes, which only Shardy reads."""
    ports = [port for function in module.functions for port in function.ports]
    holders: list[Op | Port] = [module.op, *module.functions, *module.find(), *ports]
    with batching_ports(module):
        for holder in holders:
            holder.attributes.discard(*[name for name in holder.attributes if name.startswith("sdy.")])
