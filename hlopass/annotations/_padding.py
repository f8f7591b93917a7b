"""Rounds unevenly sharded tensors up to whole tiles, where something cannot take them as they are."""

from __future__ import annotations

import numpy as np
from jaxlib.mlir import ir

from hlopass.dialects import stablehlo
from hlopass.ir import Module, Op, Port
from hlopass.ir._port import ALIASED_OUTPUT, DONOR
from hlopass.ir._types import dtype_of, is_static, shape_of, with_shape
from hlopass.sharding._attributes import GSPMD, ShardingReader


def padded(value: ir.Value, type: ir.Type, before: Op) -> ir.Value:
    if value.type == type:
        return value
    zero = before.insert_constant(np.zeros((), dtype_of(type)))
    extra = [after - size for size, after in zip(value.type.shape, type.shape)]
    with before.building():
        return stablehlo.pad(value, zero, [0] * len(extra), extra, [0] * len(extra))


def unpadded(value: ir.Value, type: ir.Type, before: Op) -> ir.Value:
    if value.type == type:
        return value
    with before.building():
        return stablehlo.slice(value, [0] * type.rank, type.shape, [1] * type.rank)


def pad_signature(module: Module) -> None:
    """GSPMD pads each device's buffer anyway, but jaxlib aborts when it serializes such an executable."""
    reader, main = ShardingReader(module), module.main

    def whole_tiles(port: Port) -> ir.Type:
        if GSPMD not in port.attributes or not is_static(port.type):
            return port.type
        [sharding] = reader.of_port(port)
        parts = sharding.shard_shape(shape_of(port.type))
        return with_shape(port.type, [size * tiles for size, tiles in zip(parts, sharding.tiles)] or parts)

    inputs, outputs = ([(port, whole_tiles(port)) for port in ports] for ports in (main.inputs, main.outputs))
    if all(port.type == type for port, type in inputs + outputs):
        return
    with main.batch():
        for port, type in inputs:
            if port.type != type:
                argument = port.value
                uses = [(use.owner.operation, use.operand_number) for use in argument.uses]
                argument.set_type(type)
                cut = unpadded(argument, port.type, main.first_op)
                for user, index in uses:
                    user.operands[index] = cut
            if (aliased := port.attributes.get(ALIASED_OUTPUT)) is not None and outputs[aliased][1] != type:
                del port.attributes[ALIASED_OUTPUT]
                port.attributes[DONOR] = True
    end = main.terminator
    main._return([padded(port.value, type, end) for port, type in outputs], main._rows("res_attrs"))
