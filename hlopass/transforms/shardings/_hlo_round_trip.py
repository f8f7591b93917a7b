"""Restores Shardy that was carried through HLO, which has no Shardy of its own.

XLA carries a sharding in an `xla.sdy.*` frontend attribute or, since jax 0.12, as `mhlo.sharding =
"{mesh[...]}"`. It carries Shardy's ops as `xla.sdy.*` custom calls, and a manual region as a call between two
of those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlopass.analysis import Calls, Survey
from hlopass.dialects import ir
from hlopass.errors import HlopassError, abridged
from hlopass.ir import Function, Module, Op, Port, entries_of, leaf_types, pack, parse_attribute, unpack
from hlopass.rewrite import erase_unused_functions
from hlopass.sharding import (
    GSPMD,
    MANUAL_COMPUTATION,
    SHARDING_GROUP,
    SHARDY,
    Axis,
    ManualRegion,
    Mesh,
    Sharding,
    Style,
    constrain,
    is_constraint,
    meshes_of,
    parse_tuple,
    set_shardings,
)
from hlopass.transforms.shardings._constraints import with_flat_results

_PREFIX = "xla.sdy."
_CARRIED_ENTER, _CARRIED_LEAVE = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"

# These are the carried attributes of one holder, without their prefix. Shardings and axes are already read.
Carried = dict[str, Any]


def restore_carried_shardy(survey: Survey) -> None:
    module = survey.module
    for collective in survey.collectives:  # HLO declares meshes of its own for them, under the same names.
        collective.spell_out_groups()
    carried = {holder: _take_frontend_entries(holder) for holder in survey.carriers}
    _discard_stand_ins(module, carried)
    named = {holder: shardings for holder, shardings in survey.annotated if _is_named(holder, shardings)}
    _restore_meshes(survey, carried.get(module.op, {}).pop("meshes", "{}"))
    for holder, entries in carried.items():
        _read_shardings(holder, entries, meshes_of(module))
    _take_named_shardings(named, carried)
    _restore_signature(module, carried.pop(module.op, {}))
    for holder, entries in carried.items():
        if isinstance(holder, Port) and "sharding" in entries:
            _restore_port(holder, entries["sharding"])
    for holder, entries in carried.items():
        if isinstance(holder, Op) and not holder.is_erased:
            _restore_op(holder, entries)
    _restore_manual_regions(module, carried)
    for op in module.find("stablehlo.custom_call"):
        if str(op.target).startswith(_PREFIX):
            raise op.error(f"cannot restore Shardy from this @{op.target}")
    module.verify()


def _take_frontend_entries(holder: Op | Port) -> Carried:
    entries = {key: str(text) for key, text in holder.attributes.frontend.items() if key.startswith(_PREFIX)}
    holder.attributes.update_frontend(dict.fromkeys(entries))
    # Before JAX 0.5, the quotes were escaped twice.
    return {key.removeprefix(_PREFIX): text.replace('\\"', '"') for key, text in entries.items()}


def _read_shardings(holder: Op | Port, entries: Carried, meshes: Mapping[str, Mesh]) -> None:
    for key in [key for key in entries if key.endswith(("sharding", "shardings"))]:
        try:
            entries[key] = parse_tuple(entries[key], meshes)
        except HlopassError as error:
            raise holder.error(error.message) from None
    if "manual_axes" in entries:  # MLIR reads the names between the braces once they stand in a list.
        names = entries["manual_axes"].partition("{")[2].rpartition("}")[0]
        entries["manual_axes"] = tuple(Axis(name.value) for name in _attribute(holder, f"[{names}]"))


def _attribute(holder: Op | Port, text: str) -> ir.Attribute:
    try:
        return parse_attribute(text, ir.Context.current)
    except HlopassError:
        raise holder.error(f"invalid Shardy attribute '{abridged(text)}'") from None


def _is_named(holder: Op | Port, shardings: Sequence[Sharding]) -> bool:
    is_gspmd = GSPMD in holder.attributes and SHARDY not in holder.attributes
    return is_gspmd and any(not sharding.mesh.is_stand_in for sharding in shardings)


def _take_named_shardings(
    named: Mapping[Op | Port, Sequence[Sharding]], carried: dict[Op | Port, Carried]
) -> None:
    """Take each named sharding off its holder, and note it as the frontend attributes would have."""
    for holder, shardings in named.items():
        target, entries = holder.target if isinstance(holder, Op) else None, carried.setdefault(holder, {})
        if target == _CARRIED_ENTER or _is_manual_body(target or ""):
            entries.setdefault("manual_axes", shardings[0].manual)
        else:
            key = "out_shardings" if target == _CARRIED_LEAVE else "sharding"
            entries.setdefault(key, _on_one_mesh(shardings))
        set_shardings(holder, [])
    for entry in [op for op in named if isinstance(op, Op) and op.target == _CARRIED_ENTER]:
        # The `@Sharding` before each operand only spells the region's own input sharding.
        constraints = [op for operand in entry.operands if (op := operand.producer) and op in named]
        if len(constraints) != len(entry.operands):
            raise entry.error(f"cannot tell how the operands of @{_CARRIED_ENTER} are sharded")
        carried[entry].setdefault("in_shardings", tuple(carried[op]["sharding"][0] for op in constraints))
        for constraint in dict.fromkeys(constraints):
            if is_constraint(constraint) and constraint.result.users == [entry]:
                constraint.replace_with(*constraint.operands)


def _on_one_mesh(shardings: Sequence[Sharding]) -> tuple[Sharding, ...]:
    """Put a tuple's shardings on its named mesh. Those that Shardy left out are a plain `{replicated}`."""
    mesh = next(sharding.mesh for sharding in shardings if not sharding.mesh.is_stand_in)
    return tuple(
        replace(sharding if sharding.mesh.axes else sharding.on(mesh), manual=()) for sharding in shardings
    )


def _discard_stand_ins(module: Module, carried: dict[Op | Port, Carried]) -> None:
    """Remove the shardings that HLO made up for results.

    HLO shards a result as the op that it returns, with open dimensions closed, or else as replicated.
    """
    for function in filter(lambda function: function.has_body, module.functions):
        with function.batch():
            for port in function.outputs:
                producer = port.value.producer
                copied = producer.attributes.get(GSPMD) if producer and carried.get(producer) else None
                if port.attributes.get(GSPMD) in ("{replicated}", copied):
                    port.attributes.discard(GSPMD)


def _restore_meshes(survey: Survey, text: str) -> None:
    module = survey.module
    attribute = _attribute(module.op, text)
    carried = entries_of(attribute) if isinstance(attribute, ir.DictAttr) else None
    if carried is None or not all(str(mesh).startswith("#sdy.mesh<") for mesh in carried.values()):
        raise module.op.error(f"{_PREFIX}meshes must be a dictionary of meshes")
    if not module.functions:
        return
    meshes = meshes_of(module)
    declared = {op.attributes["sym_name"]: op for op in module.children("sdy.mesh")}
    for symbol, mesh in carried.items():
        if old := declared.get(symbol):
            is_used = any(sharding.mesh is meshes[symbol] for sharding in survey.shardings)
            if is_used and old.attributes.raw("mesh") != mesh:
                raise old.error(f"{_PREFIX}meshes has another mesh called @{symbol}")
            old.erase()
        module.functions[0].insert_before("sdy.mesh", attributes={"sym_name": symbol, "mesh": mesh})


def _restore_signature(module: Module, entries: Carried) -> None:
    for key in ("tuple_args_shardings", "tuple_results_shardings"):
        if key in entries:
            ports = module.main.inputs if "args" in key else module.main.outputs
            if len(ports) != len(entries[key]):
                raise module.main.error(
                    f"{len(entries[key])} Shardy shardings are carried for {len(ports)} values"
                )
            for port, sharding in zip(ports, entries[key]):
                _restore_port(port, [sharding])


def _only(holder: Op | Port, shardings: Sequence[Sharding]) -> Sharding:
    if len(shardings) != 1:
        raise holder.error(f"{len(shardings)} Shardy shardings are carried for one value")
    return shardings[0]


def _restore_port(port: Port, shardings: Sequence[Sharding]) -> None:
    set_shardings(port, [_only(port, shardings)], Style.SHARDY)


def _restore_op(op: Op, entries: Carried) -> None:
    target = op.target if op.name == "stablehlo.custom_call" else None
    if "sharding_rule" in entries:
        op.attributes["sdy.sharding_rule"] = _attribute(op, entries["sharding_rule"])
    if target == "xla.sdy.ShardingGroup" and "sharding_group_id" in entries:
        group = {"group_id": _attribute(op, entries["sharding_group_id"])}
        op.insert_before(SHARDING_GROUP, op.operands, (), group)
        op.erase()
    elif target == "xla.sdy.PropagationBarrier" and "allowed_direction" in entries:
        direction = {"allowed_direction": _attribute(op, entries["allowed_direction"])}
        barrier = op.insert_before("sdy.propagation_barrier", op.operands, op.result_types, direction)
        op.replace_with(barrier.result)
    elif "sharding" not in entries or target in (_CARRIED_ENTER, _CARRIED_LEAVE):
        return
    elif target == "xla.sdy.FuncResultSharding" and (ports := _ports_returning(op)):
        for port in ports:
            _restore_port(port, entries["sharding"])
        op.replace_with(*op.operands)
    elif target == "xla.sdy.FuncResultSharding" or is_constraint(op):
        op.replace_with(constrain(op.operands[0], _only(op, entries["sharding"]), op, Style.SHARDY))
    elif op.name == "stablehlo.get_tuple_element":  # It repeats the shardings of the whole tuple.
        set_shardings(op, [])
    else:
        set_shardings(with_flat_results(op) if target else op, entries["sharding"], Style.SHARDY)


def _ports_returning(op: Op) -> list[Port]:
    returns = (use for use in op.result.readers if use.op.name == "func.return")
    return [end.function.outputs[position] for end, position in returns]


def _is_manual_body(symbol: str) -> bool:
    """Whether a function is a manual region's body. Like XLA, test a part of the name: callers add to it."""
    return "xla.sdy." in symbol and "manual_computation_body" in symbol


def _restore_manual_regions(module: Module, carried: Mapping[Op | Port, Carried]) -> None:
    calls = Calls(module)
    for function in calls.bottom_up():  # Inner regions go first, because bodies are copied.
        for call, symbol in calls.references[function.symbol]:
            if _is_manual_body(symbol):
                _restore_region(call, calls.functions[symbol], carried)
                calls.functions[symbol].attributes["sym_visibility"] = "private"
    erase_unused_functions(module)


def _restore_region(call: Op, function: Function, carried: Mapping[Op | Port, Carried]) -> None:
    enter, leave = _marker_beside(call, _CARRIED_ENTER), _marker_beside(call, _CARRIED_LEAVE)
    entries = {key: entry for op in (call, enter, leave) if op for key, entry in carried.get(op, {}).items()}
    if (call.operands and not enter) or (call.is_used and not leave):
        raise call.error(
            f"cannot restore a manual computation without its @{_CARRIED_ENTER} and @{_CARRIED_LEAVE}"
        )
    types, at = leaf_types(leave.result_types) if leave else [], leave or call
    region = at.insert_before(MANUAL_COMPUTATION, enter.operands if enter else (), types, regions=1)
    edge = ManualRegion(*(entries.get(key, ()) for key in ("in_shardings", "out_shardings", "manual_axes")))
    edge.write_to(region)
    [body] = region.regions
    arguments = body.create_body(function.type.inputs)
    returned = unpack(function.body.copy_to(body.terminator, arguments), body.terminator)
    body.set_returned(returned[: len(types)])
    leaves = iter(region.results)
    if leave:
        for result in leave.results:
            result.replace_uses_with(pack(leaves, result.type, at))
    _erase_chain(enter, at)


def _marker_beside(op: Op, target: str) -> Op | None:
    """Return the marker before or after a body's call, past the tuple ops that HLO put between."""
    if target == _CARRIED_ENTER:
        neighbours = [producer for operand in op.operands if (producer := operand.producer)]
    else:
        neighbours = [user for result in op.results for user in result.users]
    for neighbour in neighbours:
        is_between = neighbour.name == "stablehlo.get_tuple_element"
        marker = _marker_beside(neighbour, target) if is_between else neighbour
        if marker and marker.target == target:
            return marker
    return None


def _erase_chain(enter: Op | None, last: Op) -> None:
    pending = [last]
    while pending:
        op = pending.pop()
        if not op.is_erased and not op.is_used:
            if op != enter:
                pending += filter(None, (operand.producer for operand in op.operands))
            op.erase()
