"""Moves code between functions: inlining, outlining, and extracting a module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlopass.analysis import Effects
from hlopass.dialects import ir
from hlopass.ir import (
    ALIASED_OUTPUT,
    FRONTEND_ATTRIBUTES,
    LISTING_PORTS,
    PORT_LAYOUTS,
    TERMINATORS,
    CallingConvention,
    Function,
    Module,
    Op,
    Port,
    Value,
    clone_ops,
    defining_op,
    inputs_of,
    reporting_diagnostics,
    types_of,
)
from hlopass.rewrite._dead_code import erase_unused_functions
from hlopass.rewrite._op_order import in_order

_LOST_BY_INLINING = ("sdy.sharding", "mhlo.sharding", "mhlo.memory_kind", FRONTEND_ATTRIBUTES)


def inline(call: Op) -> None:
    """Replace a call, or a composite, with the body of its function."""
    callee = call.callee
    if callee is None or not callee.has_body:
        raise call.error(f"cannot inline '{call.name}': it does not call a function with a body")
    if name := inlining_obstacle(call):
        raise call.error(f"cannot inline @{callee.symbol}: that would drop a {name}")
    _verify_before_copying(callee)
    call.replace_with(*callee.body.copy_to(call, call.operands))


def inlining_obstacle(call: Op) -> str | None:
    """Return the attribute that inlining a call would lose, or `body` if its function has none."""
    if (callee := call.callee) is None or not callee.has_body:
        return "body"
    holders: list[Op | Port] = [call, callee, *callee.ports]
    return next((name for holder in holders for name in _LOST_BY_INLINING if name in holder.attributes), None)


def _verify_before_copying(op: Op) -> None:
    """Verify an op, since the copy of a use before its definition would go on reading the original."""
    with reporting_diagnostics(op.module.context, op.module.source):
        op.raw.verify()


def outline(ops: Sequence[Op], symbol: str) -> Op:
    """Move ops of one block into a new private function, and return the call that replaces them."""
    ordered = _outlinable(ops)
    chosen, last = set(ordered), ordered[-1]
    _require_nothing_between(ordered)
    defined: dict[Value, None] = {}
    inputs: dict[Value, None] = {}
    for op in ordered:
        inputs.update((value, None) for value in op.reads if value not in defined)
        defined.update(dict.fromkeys(op.results))
    if not defined.keys().isdisjoint(inputs):
        _verify_before_copying(last.region.op)
    outputs = [value for value in defined if not chosen.issuperset(_readers_beside(value))]
    call = last.insert_call(_function_of(last.module, symbol, ordered, list(inputs), outputs), list(inputs))
    for old, new in zip(outputs, call.results):
        old.replace_all_uses_with(new)
    for op in reversed(ordered):
        op.erase()
    return call


def _outlinable(ops: Sequence[Op]) -> list[Op]:
    if not ops:
        raise ValueError("nothing to outline")
    if ops[0].parent in (None, ops[0].module.op):
        raise ops[0].error("can only outline ops that are in a function")
    if any(op.raw.block != ops[0].raw.block or op.name in TERMINATORS for op in ops):
        raise ops[0].error("can only outline ops of one block, and not its terminator")
    return in_order(ops)


def _require_nothing_between(ordered: Sequence[Op]) -> None:
    """Refuse if another op must run among these, since their call goes where the last one is."""
    chosen, first, last, effects = set(ordered), ordered[0], ordered[-1], Effects.of(ordered[0].module)
    others = [reader for op in ordered for value in op.results for reader in _readers_beside(value)]
    if any(op in effects for op in ordered[:-1]):
        others += [
            op for op in last.region.ops if first.is_before(op) and op.is_before(last) and op in effects
        ]
    for op in others:
        if op not in chosen and op.is_before(last):
            raise op.error(f"cannot outline: this '{op.name}' must run between the chosen ops")


def _readers_beside(value: Value) -> Iterator[Op]:
    """Return the ops of the value's own region that read it, themselves or in their regions."""
    return filter(None, map(value.region.op_around, value.users))


def extract(outputs: Sequence[Value], inputs: Sequence[Value] = ()) -> Module:
    """Return a new module that computes `outputs`, which are values in a function's own block.

    Its arguments are `inputs`, then those arguments of the function that `outputs` also need.
    """
    if not outputs or not isinstance(outputs[0], Value):
        raise TypeError("extract takes a list of values, such as `op.results`")
    module = outputs[0]._module
    for value in inputs:
        module._require_live_value(value)
    needed: set[Op] = set()
    arguments: dict[ir.Value, None] = dict.fromkeys(inputs)
    free: set[ir.Value] = set()
    pending: list[ir.Value] = list(outputs)
    while pending:
        value = pending.pop()
        module._require_live_value(value)
        if value in arguments:
            continue
        if (op := defining_op(value)) is None:
            free.add(value)
        elif (producer := Op(op, module)) not in needed:
            needed.add(producer)
            pending += inputs_of(op)
    for function in filter(lambda function: function.has_body, module.functions):
        ordered = [op for op in function.ops if op in needed]
        ports = [port for port in function.inputs if port.value in free]
        if len(ordered) == len(needed) and len(ports) == len(free):
            break
    else:
        raise module.error("can only extract values that are directly in one function")

    _verify_before_copying(function)
    result = module.copy()
    CallingConvention().record(result)
    result.attributes.discard(*LISTING_PORTS, *PORT_LAYOUTS)
    for old in result.functions:
        old.attributes["sym_visibility"] = "private"
        if old.symbol == "main":
            result._bury(old.raw)
    taken = [*arguments, *(port.value for port in ports)]
    main = _function_of(result, "main", ordered, taken, outputs)
    main.attributes.discard("sym_visibility")
    originals = {port.value: port for port in function.inputs}
    with main.batch():
        for value, port in zip(taken, main.inputs):
            if value in originals:
                port.attributes.update(originals[value].attributes.raw_items())
                port.attributes.discard(ALIASED_OUTPUT)
    erase_unused_functions(result)
    return result


def _function_of(
    module: Module, symbol: str, ops: Sequence[Op], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> Function:
    function = module.add_function(symbol, types_of(inputs), ops[0].raw.location if ops else None)
    arguments = dict(zip(inputs, function.body.arguments))
    values = dict(arguments)
    for op in ops:
        clone_ops([op], function.terminator, values)
        values.update((result, arguments[result]) for result in op.results if result in arguments)
    function.set_outputs([values[value] for value in outputs])
    return function
