"""Chooses which values to save, and so not to compute again."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from hlopass.analysis import Dataflow, PartialSums, Shardings, Trait, ops_with
from hlopass.ir import Op, Value, byte_size, has_dtype
from hlopass.passes.rematerialize._recomputing import Candidate


def costliest_within(budget: int, flow: Dataflow, layers: Sequence[Candidate]) -> set[int]:
    """Return the ops to save, taking those with the most work for each byte first.

    An op is saved in all layers or in none, so that the layers stay equal and can be rolled.
    """
    if not budget:
        return set()
    shardings, partial_sums = Shardings.of(flow.function.module), PartialSums.of(flow.function.module)
    columns: dict[Hashable, list[int]] = {}
    for layer in layers:
        costly = (node for node in sorted(layer.nodes) if flow.names[node] in ops_with(Trait.COSTLY))
        for position, node in enumerate(costly):
            if partial_sums.values.isdisjoint(flow.ops[node].results):
                columns.setdefault((position, *flow.ops[node].result_types), []).append(node)

    def size(value: Value) -> int:
        sharding = shardings[value]
        return byte_size(value.type) // (math.prod(sharding.tiles) if sharding else 1)

    saved: set[int] = set()
    for column in sorted(columns.values(), key=lambda nodes: -_work_per_element(flow.ops[nodes[0]])):
        cost = sum(size(value) for node in column for value in flow.ops[node].results)
        if cost <= budget:
            budget -= cost
            saved.update(column)
    return saved


def _work_per_element(op: Op) -> int:
    """For a kernel, take its longest dimension, which for attention is the number of keys."""
    if op.name == "stablehlo.dot_general":
        return math.prod(op.operands[0].shape[dim] for dim in op.dimensions[2])
    return max((size for value in op.operands if has_dtype(value.type) for size in value.shape), default=0)
