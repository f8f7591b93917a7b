"""Moves the stacking of arguments and results out of the program, to its caller."""

from __future__ import annotations

import string
from collections.abc import Sequence

from hlopass.analysis import Calls
from hlopass.ir import CallingConvention, Function, Port, Value
from hlopass.rewrite import Stacks, erase_dead_ops, stacked_sharding
from hlopass.sharding import Style, set_shardings, sharding_of, shardings_of

STACKED_FROM, _ROLE, _LAYER = "hlopass.stacked_from", "hlopass.role", "hlopass.layer"
_NAMES = ("hlopass.name", "jax.arg_info", "jax.result_info")
# A port with any other attribute, such as a layout, stays as it is.
_STACKABLE = frozenset({*_NAMES, _ROLE, _LAYER, "tf.aliasing_output", "jax.buffer_donor", "sdy.sharding"})


def stack_signature(main: Function, stacks: Stacks) -> bool:
    """Replace the ports that are layers of a stack with that stack, and return whether there were any.

    The stacks go last. Each records in `hlopass.stacked_from` which ports it stands for.
    """
    for call in Calls.of(main.module).callers(main.symbol):
        raise call.error(f"cannot stack the arguments of @{main.symbol}: it is called here")
    with main.batch():  # So that each port's attributes are fetched once.
        if any(STACKED_FROM in port.attributes for port in main.ports):
            return False
        inputs, outputs = _whole_stacks(main.inputs, stacks), _whole_stacks(main.outputs, stacks)
    convention = CallingConvention.of(main.module)

    main.add_outputs(list(outputs))
    arguments = main.add_inputs([stack.type for stack in inputs])
    with main.batch():
        for side, replaced in ((main.inputs, inputs), (main.outputs, outputs)):
            for port, layers in zip(reversed(side), reversed(replaced.values())):
                _describe(port, layers)
    main.drop_outputs(*(port.index for ports in outputs.values() for port in ports))
    for stack, argument in zip(inputs, arguments):
        stack.replace_uses_with(argument)
        if stack.producer is not None:
            stack.producer.erase()
    erase_dead_ops(main.module)
    start = main.first_op
    for ports, argument in zip(inputs.values(), arguments):
        for index, port in enumerate(ports):
            if port.value.is_used:
                port.value.replace_uses_with(stacks.take_out(argument, index, start))
    main.drop_inputs(*(port.index for ports in inputs.values() for port in ports))
    convention.record(main.module)  # It goes on describing the arguments before stacking.
    return bool(inputs or outputs)


def _whole_stacks(ports: Sequence[Port], stacks: Stacks) -> dict[Value, list[Port]]:
    """Return the stacks each of whose layers is one of the ports, with those ports."""
    by_value = {port.value: port for port in ports if _STACKABLE.issuperset(port.attributes)}
    found = {}
    for stack, layers in stacks.layers.items():
        members = [by_value[layer] for _, layer in sorted(layers.items()) if layer in by_value]
        # Arguments must have been put into their stack, and results taken out of theirs.
        is_own_way = ports and all(
            (layer in stacks.taken_out) != ports[0].is_input for layer in layers.values()
        )
        if is_own_way and len(members) == stack.shape[0] and len(set(map(shardings_of, members))) == 1:
            found[stack] = members
    return found


def _describe(stack: Port, layers: Sequence[Port]) -> None:
    """Give a stack's port what it keeps of the ports that it replaces."""
    first, last = layers[0], layers[-1]
    stack.attributes[STACKED_FROM] = [port.index for port in layers]
    stack.attributes[_ROLE] = first.attributes.get(_ROLE)
    if layer := first.attributes.get(_LAYER):
        stack.attributes[_LAYER] = layer.rstrip(string.digits) + "*"
    if all(port.is_donated for port in layers):
        stack.donate()
    if first.name and last.name:
        stack.name = f"{first.name} .. {last.name}"
    if sharding := stacked_sharding(sharding_of(first)):
        set_shardings(stack, [sharding], Style.SHARDY)
