"""Keeps an op's sharding when the op is replaced."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from hlopass.ir import Op
from hlopass.ir._editing import pack, unpack
from hlopass.ir._effects import is_constraint
from hlopass.ir._types import types_of
from hlopass.sharding._attributes import CONSTRAINT_TARGET, GSPMD, SHARDY, ShardingReader
from hlopass.sharding._gspmd import to_gspmd
from hlopass.sharding._shardy import split_per_value


def with_sharding_of(op: Op, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """The replacements for the results of `op`, each under a constraint to the sharding that `op` gave it."""
    attributes = op.attributes
    is_sharded = (GSPMD in attributes or SHARDY in attributes) and not is_constraint(op.raw)
    if not is_sharded or types_of(values) != op.raw.results.types:
        return values
    if SHARDY in attributes:
        texts = split_per_value(str(attributes.raw(SHARDY)))
        shardings = [ir.Attribute.parse(text, op.module.context) for text in texts]
        constraints = [("sdy.sharding_constraint", {"sharding": each}) for each in shardings]
    else:
        texts = [to_gspmd(each) for each in ShardingReader(op.module).of_results(op)]
        constraints = [
            ("stablehlo.custom_call", {"call_target_name": CONSTRAINT_TARGET, GSPMD: each}) for each in texts
        ]
    leaves = iter(
        [
            op.insert_before(name, [leaf], [leaf.type], settings).result
            for leaf, (name, settings) in zip(unpack(values, op), constraints)
        ]
    )
    return [pack(leaves, value.type, op) for value in values]
