"""Moves the stacking of arguments and results out of the program, to its caller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from hlopass.ir import Function, Port
from hlopass.ir._editing import erase_dead_ops
from hlopass.ir._port import ALIASED_OUTPUT, DONOR, NAME, NAME_ATTRIBUTES, STACKED_FROM
from hlopass.rolling._stacks import Stacks, stacked_sharding
from hlopass.sharding._attributes import GSPMD, SHARDY

# A port with any other attribute, such as a layout, stays as it is.
_STACKABLE = frozenset({*NAME_ATTRIBUTES, ALIASED_OUTPUT, DONOR, GSPMD, SHARDY})


def stack_signature(main: Function, stacks: Stacks) -> None:
    """Stacks come last. Each records in `hlopass.stacked_from` which ports it stands for."""
    main._require_uncalled("stack the arguments of")
    if any(STACKED_FROM in port.attributes for port in main.ports):
        return
    inputs, outputs = _whole_stacks(main.inputs, stacks), _whole_stacks(main.outputs, stacks)
    input_rows, output_rows = (
        [_attributes(ports, stacks) for ports in each.values()] for each in (inputs, outputs)
    )
    for stack, row in zip(outputs, output_rows):
        main.add_output(stack, row)
    main.drop_outputs(*(port.index for ports in outputs.values() for port in ports))
    for (stack, ports), row in zip(inputs.items(), input_rows):
        argument = main.add_input(stack.type, row)
        stack.replace_all_uses_with(argument)
        with main.first_op.building():
            for index, port in enumerate(ports):
                port.value.replace_all_uses_with(stacks.take_out(argument, index))
        if (concatenation := main.module.value(stack).producer) is not None:
            concatenation.erase()
    erase_dead_ops(main.module)
    dropped = {port.index for ports in inputs.values() for port in ports}
    main._keep_inputs([index for index in range(len(main.type.inputs)) if index not in dropped])


def _whole_stacks(ports: Sequence[Port], stacks: Stacks) -> dict[ir.Value, list[Port]]:
    """The stacks each of whose layers is one of the ports, and those ports."""
    by_value = {port.value: port for port in ports if _STACKABLE.issuperset(port.attributes)}
    found = {}
    for stack, layers in stacks.layers.items():
        members = [by_value[layer] for _, layer in sorted(layers.items()) if layer in by_value]
        is_own_way = ports and all(
            (layer in stacks.taken_out) != ports[0].is_input for layer in layers.values()
        )
        if (
            is_own_way
            and len(members) == stack.type.shape[0]
            and len(set(map(stacks.reader.of_port, members))) == 1
        ):
            found[stack] = members
    return found


def _attributes(ports: Sequence[Port], stacks: Stacks) -> dict[str, Any]:
    row: dict[str, Any] = {STACKED_FROM: [port.index for port in ports]}
    if all(port.is_donated for port in ports):
        row[DONOR] = True
    if ports[0].name and ports[-1].name:
        row[NAME] = f"{ports[0].name} .. {ports[-1].name}"
    if sharding := stacked_sharding(next(iter(stacks.reader.of_port(ports[0])), None)):
        row.update([stacks.reader.spelled(sharding, ports[0].function.module.context)])
    return row
