"""Makes the stand-ins the arguments of a graph.

torch_xla's own arguments are whatever data its traversal met: lifted scalars, captured tensors and the seed.
A stand-in is a custom call there, which has no data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlopass.compat import xla_tensors
from hlopass.ir import Function, Op
from hlopass.rewrite import erase_dead_ops
from hlopass.sharding import GSPMD, is_constraint
from hlopass.torch.tracing import bake_in, type_of
from hlopass.torch.xla._seeds import derive_seeds

STAND_IN = "hlopass.input"


def take_stand_ins(
    main: Function, inputs: Sequence[Any], data: Sequence[tuple[int, Any]], first_seed: int
) -> None:
    """`inputs` are the tensors that have stand-ins, and `data` has the id and tensor behind each argument."""
    calls = {
        int(op.attributes["backend_config"]): op for op in main.find("stablehlo.custom_call", target=STAND_IN)
    }
    shardings = [_take_sharding(calls.get(index), each) for index, each in enumerate(inputs)]
    seeds = []
    for port, (id, tensor) in zip(main.inputs, data, strict=True):
        if id == xla_tensors.random_seed_id():
            seeds.append((port, int(tensor)))
        else:
            bake_in(port, tensor)
    types = [type_of(each, main.module.context) for each in inputs]
    arguments = main.add_inputs(types, [{GSPMD: each} if each else {} for each in shardings])
    for index, call in calls.items():
        call.result.replace_uses_with(arguments[index])
    if seeds:
        derive_seeds(main, seeds, first_seed, main.add_input(seeds[0][0].type))
    erase_dead_ops(main.module)
    main.keep_inputs(range(len(data), len(main.inputs)))


def _take_sharding(call: Op | None, tensor: Any) -> str | None:
    """How the function marked the input before anything read it, or else how the caller had."""
    users = call.result.users if call else []
    if call and len(users) == 1 and is_constraint(users[0]) and not users[0].attributes.get("backend_config"):
        marked = str(users[0].attributes[GSPMD])
        users[0].replace_with(call.result)
        return marked
    if call and GSPMD in call.attributes:
        return str(call.attributes[GSPMD])
    text = xla_tensors.sharding_text(tensor) if tensor.is_xla else ""
    return text if text not in ("", "{unknown}") else None
