"""Rewrites `x[arange(n), i]` so that its op says what it does: each row looks only at itself."""

from __future__ import annotations

import numpy as np

from hlopass.analysis import Constants
from hlopass.dialects import stablehlo
from hlopass.ir import GatherDimensions, Module, Op, ScatterDimensions

_LONGEST_COUNT = 1 << 24


def make_rows_a_batch(module: Module) -> None:
    """Turn each index that only counts rows into a batching dimension of its gather or scatter."""
    constants = Constants(module, largest=_LONGEST_COUNT)
    for op in module.main.find("stablehlo.gather", "stablehlo.scatter"):
        if len(op.results) == 1 and (found := _counting_index(op, constants)):
            _batch(op, *found)


def _counting_index(op: Op, constants: Constants) -> tuple[int, int] | None:
    """Return which of the joined indices counts, and along which dimension of the indices."""
    numbers, joined = op.dimensions, op.operands[1].produced_by("stablehlo.concatenate")
    assert isinstance(numbers, GatherDimensions | ScatterDimensions)
    _, collapsed, _, batched, indexed, vector = numbers
    if not joined or joined.attributes["dimension"] != vector or not 1 < len(joined.operands) == len(indexed):
        return None
    for position, (index, dim) in enumerate(zip(joined.operands, indexed)):
        values = constants[index] if dim in collapsed and index.shape[vector] == 1 else None
        for along, size in enumerate(index.shape) if values is not None else ():
            is_free = along not in (vector, *batched) and size == op.operands[0].shape[dim]
            if is_free and values is not None and (np.moveaxis(values, along, -1) == np.arange(size)).all():
                return position, along
    return None


def _batch(op: Op, position: int, along: int) -> None:
    numbers, joined = op.dimensions, op.operands[1].producer
    assert joined and isinstance(numbers, GatherDimensions | ScatterDimensions)
    window, collapsed, of_operand, of_indices, indexed, vector = numbers
    dim, others = indexed[position], [each for at, each in enumerate(joined.operands) if at != position]
    operand_dims, index_dims = zip(*sorted([*zip(of_operand, of_indices), (dim, along)]))
    with op.building():
        op.set_operand(1, stablehlo.concatenate(others, vector))
    name = "dimension_numbers" if op.name == "stablehlo.gather" else "scatter_dimension_numbers"
    collapsed, indexed = (tuple(each for each in dims if each != dim) for dims in (collapsed, indexed))
    op.attributes[name] = type(numbers)(window, collapsed, operand_dims, index_dims, indexed, vector)
    op.attributes.discard("indices_are_sorted")
