"""What the two writers share: constraints on values, and storing port attributes in one go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jaxlib.mlir import ir

from hlopass.annotations._survey import Survey
from hlopass.dialects import stablehlo
from hlopass.ir import Op, Port, Value
from hlopass.ir._editing import pack, unpack
from hlopass.ir._types import leaf_types
from hlopass.sharding._model import Sharding

# Inserts, before the op, a constraint on the value, and returns the constrained value.
Constrain = Callable[[ir.Value, Sharding, Op], ir.Value]


@contextmanager
def batching_ports(survey: Survey) -> Iterator[None]:
    with ExitStack() as stack:
        for function in survey.functions:
            stack.enter_context(function.batch())
        yield


@contextmanager
def just_after(value: Value) -> Iterator[Op]:
    """An op to insert before, at the earliest place where `value` is available."""
    producer = value.producer
    if producer is None:
        yield Op(value.owner.operations[0].operation, value._module)
        return
    anchor = insert_anchor(producer)  # The bindings find an op's successor only by reading its whole block.
    anchor.raw.move_after(producer.raw)
    yield anchor
    anchor.erase()


def insert_anchor(before: Op) -> Op:
    """An op that only marks a place, for the caller to erase."""
    return before.insert_before(
        "stablehlo.create_token", (), [stablehlo.TokenType.get(before.module.context)]
    )


def constrained(
    value: ir.Value, shardings: Iterable[Sharding | None], constrain: Constrain, before: Op
) -> ir.Value:
    """The value with each of its leaves under the next of `shardings`."""
    pairs = zip(unpack([value], before), shardings)
    leaves = [constrain(leaf, sharding, before) if sharding else leaf for leaf, sharding in pairs]
    return pack(iter(leaves), value.type, before)


def constrain_holder(holder: Op | Port, shardings: Sequence[Sharding | None], constrain: Constrain) -> None:
    """Say with constraints what the holder's own attribute cannot, tuple by tuple and leaf by leaf."""
    if isinstance(holder, Port) and not holder.function.has_body:
        return
    if isinstance(holder, Port) and not holder.is_input:
        end = holder.function.terminator
        end.set_operand(holder.index, constrained(holder.value, shardings, constrain, end))
        return
    remaining = iter(shardings)
    for value in [holder.value] if isinstance(holder, Port) else holder.results:
        uses = [(use.owner.operation, use.operand_number) for use in value.uses]
        with just_after(value) as place:
            replacement = constrained(value, remaining, constrain, place)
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
