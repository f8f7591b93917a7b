"""Chooses which values to save, and so not to compute again."""

from __future__ import annotations

import math
from collections.abc import Hashable

from hlopass.analysis import PartialSums, Trait, ops_with
from hlopass.ir import Op, has_dtype
from hlopass.passes.rematerialize._fitting import Sizes
from hlopass.passes.rematerialize._recomputing import Recomputer


def costliest_within(budget: int, recomputer: Recomputer, sizes: Sizes) -> tuple[set[int], int]:
    """Return the ops to save, those with the most work for each byte first, and the bytes that are left.

    An op is saved in all layers or in none, so that the layers stay equal and can be rolled.
    """
    flow = recomputer.flow
    partial_sums, columns = PartialSums.of(flow.function.module), dict[Hashable, list[int]]()
    for layer in recomputer.candidates:
        needed = sorted(recomputer.needed(layer.readers, layer.nodes))
        for position, node in enumerate(
            each for each in needed if flow.names[each] in ops_with(Trait.COSTLY)
        ):
            if partial_sums.values.isdisjoint(flow.ops[node].results):
                columns.setdefault((position, *flow.ops[node].result_types), []).append(node)
    saved: set[int] = set()
    for column in sorted(columns.values(), key=lambda nodes: -_work_per_element(flow.ops[nodes[0]])):
        cost = sum(sizes[value] for node in column for value in flow.ops[node].results)
        if cost <= budget:
            budget -= cost
            saved.update(column)
    return saved, budget


def _work_per_element(op: Op) -> int:
    """For a kernel, take its longest dimension, which for attention is the number of keys."""
    if op.name == "stablehlo.dot_general":
        return math.prod(op.operands[0].shape[dim] for dim in op.dimensions[2])
    return max((size for value in op.operands if has_dtype(value.type) for size in value.shape), default=0)
