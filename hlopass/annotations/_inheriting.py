"""Keeps an op's sharding when the op is replaced."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from hlopass.dialects import sdy
from hlopass.ir import Op
from hlopass.ir._editing import pack, unpack
from hlopass.ir._effects import is_constraint
from hlopass.ir._types import types_of
from hlopass.sharding._attributes import CONSTRAINT_TARGET, GSPMD, SHARDY, ShardingReader
from hlopass.sharding._gspmd import to_gspmd


def with_sharding_of(op: Op, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """The replacements for the results of `op`, each under a constraint to the sharding that `op` gave it."""
    attributes = op.attributes
    is_sharded = (GSPMD in attributes or SHARDY in attributes) and not is_constraint(op.raw)
    if not is_sharded or types_of(values) != op.raw.results.types:
        return values
    if SHARDY in attributes:
        shardings = sdy.TensorShardingPerValueAttr(attributes.raw(SHARDY)).shardings
        constraints = [("sdy.sharding_constraint", {"sharding": each}) for each in shardings]
    else:
        texts = map(to_gspmd, ShardingReader(op.module).of_results(op))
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
