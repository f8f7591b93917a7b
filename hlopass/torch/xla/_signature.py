"""Gives an exported graph the user's signature.

torch_xla's own arguments are whatever data its traversal met: lifted scalars, captured tensors and the seed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlopass.analysis import Role
from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.ir import DONOR, NAME, ROLE, Function, Op, Value
from hlopass.rewrite import erase_dead_ops
from hlopass.runtime import from_torch
from hlopass.sharding import GSPMD, Style, constrain, is_constraint, parse
from hlopass.torch.xla._seeds import derive_seeds
from hlopass.torch.xla._stand_ins import STAND_IN, Input
from hlopass.torch.xla._tensors import type_of
from hlopass.torch.xla._tracing import Traced


def arrange_signature(main: Function, traced: Traced) -> tuple[list[Input], dict[int, int]]:
    """Rewrite the signature.

    Return the inputs that are arguments and, for each that is updated, the number of its new value's result.
    """
    inputs = traced.inputs
    calls = {
        int(op.attributes["backend_config"]): op for op in main.find("stablehlo.custom_call", target=STAND_IN)
    }
    shardings = [_take_sharding(calls.get(index), each) for index, each in enumerate(inputs)]
    updates = _arrange_results(main, inputs, traced.result_names, calls)

    seeds = [
        (port, int(seed))
        for port, (id, seed) in zip(main.inputs, traced.data)
        if id == pytorch.random_seed_id()
    ]
    for port, (id, tensor) in zip(main.inputs, traced.data, strict=True):
        if id != pytorch.random_seed_id():
            _bake_in(port.value, tensor, port.attributes.get(GSPMD), main.first_op)
    kept = []
    for index, (each, sharding) in enumerate(zip(inputs, shardings)):
        if not each.is_frozen:
            kept.append((index, each, sharding))
        elif index in calls:
            _bake_in(calls[index].result, each.tensor, sharding, calls[index])

    first = len(traced.data)
    arguments = main.add_inputs([type_of(each.tensor, main.module.context) for _, each, _ in kept])
    for (index, _, _), argument in zip(kept, arguments):
        if index in calls:
            calls[index].result.replace_uses_with(argument)
    if seeds:
        derive_seeds(main, seeds, traced.first_seed, main.add_input(seeds[0][0].type))
    erase_dead_ops(main.module)
    main.keep_inputs(range(first, len(main.inputs)))
    with main.batch():
        for port, (index, each, sharding) in zip(main.inputs, kept):
            port.attributes[ROLE] = each.role and each.role.value
            port.attributes.update({NAME: each.name} | ({GSPMD: sharding} if sharding else {}))
            port.attributes.update(
                {DONOR: True} if each.is_donated or (each.is_state and index in updates) else {}
            )
        for port in main.inputs[len(kept) :]:
            port.attributes.update({NAME: "rng_seed", ROLE: Role.OTHER.value})
        for index in traced.losses:
            main.outputs[index].attributes[ROLE] = "loss"
    updated = {number: updates[index] for number, (index, _, _) in enumerate(kept) if index in updates}
    return [each for _, each, _ in kept], updated


def _take_sharding(call: Op | None, input: Input) -> str | None:
    """How the function marked the input before anything read it, or else how the caller had."""
    users = call.result.users if call else []
    if call and len(users) == 1 and is_constraint(users[0]) and not users[0].attributes.get("backend_config"):
        marked = str(users[0].attributes[GSPMD])
        users[0].replace_with(call.result)
        return marked
    if call and GSPMD in call.attributes:
        return str(call.attributes[GSPMD])
    text = pytorch.sharding_text(input.tensor) if input.tensor.is_xla else ""
    return text if text not in ("", "{unknown}") else None


def _arrange_results(
    main: Function, inputs: Sequence[Input], names: list[str], calls: dict[int, Op]
) -> dict[int, int]:
    unchanged, kept, updates = [], list(names), {}
    for index, (each, value) in enumerate(zip(inputs, main.terminator.operands[len(names) :], strict=True)):
        while value.producer and _passes_through(value.producer):
            [value] = value.producer.operands
        if value.producer and value.producer == calls.get(index):
            unchanged.append(len(names) + index)
        elif each.is_frozen:
            raise HlopassError(
                f"cannot freeze '{each.name}': the function changes it", notes=["call eval() first?"]
            )
        else:
            updates[index] = len(kept)
            kept.append(each.name)
    main.drop_outputs(*unchanged)
    with main.batch():
        for port, name in zip(main.outputs, kept, strict=True):
            port.attributes[NAME] = name
    return updates


def _passes_through(op: Op) -> bool:
    """An unsigned stand-in is converted to the type that it already has."""
    is_idle = op.name == "stablehlo.convert" and op.operands[0].type == op.result.type
    return is_idle or is_constraint(op)


def _bake_in(value: Value, tensor: Any, sharding: str | None, before: Op) -> None:
    if tensor.is_meta:
        raise HlopassError("cannot freeze a weight on the meta device: it has no values")
    # It is made beside an op that reads it, so that it has that op's line.
    constant = next(iter(value.users), before).insert_constant(from_torch(tensor).astype(value.dtype))
    assert constant.producer
    constant.producer.move_before(before)
    if value.shape and sharding not in (None, "{unknown}"):
        constant = constrain(constant, parse(str(sharding)), before, Style.GSPMD)
    value.replace_uses_with(constant)
