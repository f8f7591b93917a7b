"""What the two writers share: constraints on values, and storing port attributes in one go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jaxlib.mlir import ir

from hlopass.annotations._survey import Survey
from hlopass.ir import Op, Port, Value
from hlopass.ir._editing import pack, unpack
from hlopass.ir._types import leaf_types
from hlopass.ir._walk import ops_in
from hlopass.sharding._model import Sharding

# Inserts, before the op, a constraint on the value, and returns the constrained value.
Constrain = Callable[[ir.Value, Sharding, Op], ir.Value]


@contextmanager
def batching_ports(survey: Survey) -> Iterator[None]:
    with ExitStack() as stack:
        for function in survey.functions:
            stack.enter_context(function.batch())
        yield


def first_op_after(value: Value) -> Op:
    """The earliest op before which `value` is available."""
    producer = value.producer
    if producer is None:
        return Op(value.owner.operations[0].operation, value._module)
    siblings = (ops_in(block) for region in producer.raw.parent.regions for block in region.blocks)
    ops = next(ops for ops in siblings if producer.raw in ops)
    return Op(ops[ops.index(producer.raw) + 1], value._module)


def constrain_holder(holder: Op | Port, shardings: Sequence[Sharding | None], constrain: Constrain) -> None:
    """Say with constraints what the holder's own attribute cannot, tuple by tuple and leaf by leaf."""
    remaining = iter(shardings)

    def constrained(value: Value, before: Op) -> ir.Value:
        pairs = zip(unpack([value], before), remaining)
        leaves = [constrain(leaf, sharding, before) if sharding else leaf for leaf, sharding in pairs]
        return pack(iter(leaves), value.type, before)

    if isinstance(holder, Port) and not holder.is_input:
        terminator = holder.function.terminator
        terminator.set_operand(holder.index, constrained(holder.value, terminator))
        return
    for value in [holder.value] if isinstance(holder, Port) else holder.results:
        uses = [(use.owner.operation, use.operand_number) for use in value.uses]
        replacement = constrained(value, first_op_after(value))
        for user, index in uses:
            user.operands[index] = replacement


def with_flat_results(call: Op) -> Op:
    """Shardy cannot shard a tuple. To XLA, a custom call with several results returns one anyway."""
    types = leaf_types(call.raw.results.types)
    if len(types) == 1 or types == list(call.raw.results.types):
        return call
    if len(call.raw.results) != 1 or len(types) != call.result.type.num_types:
        raise call.error("Shardy cannot express the sharding of a nested tuple")
    flat = call.insert_before(call.name, call.operands, types, call.attributes.raw_items())
    flat.attributes.discard("xla_shape")
    call.replace_with(pack(iter(flat.results), call.result.type, call))
    return flat
