"""Which values of each layer the backward pass reads, and which of them are worth saving."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._costs import Costs
from hlopass.analysis._dataflow import Dataflow, NodeId, ValueId
from hlopass.analysis._effects import Effects
from hlopass.analysis._layers import Layer
from hlopass.analysis._partial_sums import PartialSums
from hlopass.analysis._phases import Phase
from hlopass.analysis._search import reachable
from hlopass.analysis._step import Step
from hlopass.analysis._traits import Trait, ops_with
from hlopass.ir import Module, Op, Value, is_static, is_transfer

_DRAWS = ("stablehlo.rng", "stablehlo.rng_bit_generator")
_NEVER_REPEATED = ("stablehlo.optimization_barrier", *_DRAWS)
_KEEPING_DRAWS = {
    *ops_with(Trait.ELEMENTWISE | Trait.REARRANGING),
    "stablehlo.bitcast_convert",
    "stablehlo.dynamic_slice",
}


class RecomputableLayer(NamedTuple):
    """A layer that the backward pass reads. A node is an index into the entry's `Dataflow.ops`."""

    nodes: set[NodeId]
    """The nodes that may be computed again. Random draws, side effects and transfers are left out."""
    readers: list[NodeId]
    """The nodes of the backward pass that read those, in order."""
    gradient: Value | None
    """The `Value` of the gradient that reaches the layer, as in `Layer`."""


class Activations(Analysis):
    """The values of a training step's layers that are either saved or recomputed for its backward pass."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._flow, self._step = Dataflow.of(module.main), Step.of(module)
        self._masks, self._after_masks = _random_masks(self._flow)
        layers = map(self._recomputable, self._step.layers if self._step.is_training else ())
        self.layers: list[RecomputableLayer] = [layer for layer in layers if layer.readers]
        """The layers that have something to recompute."""

    def needed(self, readers: Iterable[NodeId], among: Container[NodeId]) -> set[NodeId]:
        """Return the nodes of `among` that the readers need, directly or by way of others of `among`."""

        def producers(node: NodeId) -> Iterable[NodeId]:
            return filter(among.__contains__, self._flow.predecessors[node])

        return reachable([producer for reader in readers for producer in producers(reader)], producers)

    def worth_saving(self, budget: float) -> set[NodeId]:
        """Return the nodes whose results save the most work for each byte, up to `budget` bytes on a device.

        An op is saved in all layers or in none, so that the layers stay equal and can be rolled.
        """
        saved: set[NodeId] = set()
        if budget <= 0:  # This spares the analysis of the costs.
            return saved
        for column, size in self._columns:
            if size <= budget:
                budget -= size
                saved.update(column)
        return saved

    @cached_property
    def _columns(self) -> list[tuple[list[NodeId], int]]:
        """The same costly op in all layers, with their bytes. The most work for each element comes first."""
        flow, costs, partial_sums = self._flow, Costs.of(self.module), PartialSums.of(self.module)
        columns: dict[Hashable, list[NodeId]] = {}
        for layer in self.layers:
            needed = sorted(self.needed(layer.readers, layer.nodes))
            costly = (node for node in needed if flow.names[node] in ops_with(Trait.COSTLY))
            for position, node in enumerate(costly):
                if partial_sums.values.isdisjoint(flow.ops[node].results):
                    columns.setdefault((position, *flow.ops[node].result_types), []).append(node)
        ranked = sorted(columns.values(), key=lambda column: -_flops_per_element(flow.ops[column[0]]))
        return [
            (column, sum(costs.bytes(value) for node in column for value in flow.ops[node].results))
            for column in ranked
        ]

    def _recomputable(self, layer: Layer) -> RecomputableLayer:
        flow, end, effects = self._flow, layer.output.producer, Effects.of(self.module)
        repeatable = (
            op
            for op in layer.ops
            if op != end and op.name not in _NEVER_REPEATED and op not in effects and not is_transfer(op)
        )
        numbers = (flow.number_of(value) for op in repeatable for value in op.results)
        producers = (flow.producers[number] for number in numbers if number is not None)
        nodes = {node for node in producers if node in flow.body.nodes}
        nodes = (nodes | self.needed(nodes, self._after_masks)) - self._masks
        users = {user for node in nodes for user in flow.successors(node)} - nodes
        gradients = self._step.dependents(Phase.BACKWARD)
        readers = (user for user in users if not gradients.isdisjoint(flow.results[user]))
        return RecomputableLayer(nodes, sorted(readers), layer.gradient)


def _flops_per_element(op: Op) -> float:
    elements = (math.prod(value.shape) for value in op.results if is_static(value.type))
    return Costs.flops(op) / max([1, *elements])


def _random_masks(flow: Dataflow) -> tuple[set[NodeId], set[NodeId]]:
    """Return the comparisons that make booleans of random draws, and the cheap ops that follow those.

    Such a mask is smaller to save than its draw, and than the factors that dropout makes of it.
    """
    drawn, masked, masks, later = set[ValueId](), set[ValueId](), set[NodeId](), set[NodeId]()
    if set(_DRAWS).isdisjoint(flow.names):
        return masks, later
    for node in flow.body.nodes:
        name, operands = flow.names[node], flow.operands[node]
        reads_a_draw = not drawn.isdisjoint(operands)
        if reads_a_draw and name == "stablehlo.compare":
            masks.add(node)
            masked.update(flow.results[node])
        elif name in _DRAWS or (reads_a_draw and name in _KEEPING_DRAWS):
            drawn.update(flow.results[node][-1:])
        elif (
            name in _KEEPING_DRAWS
            and not masked.isdisjoint(operands)
            and all(value in masked or flow.value_of(value).constant is not None for value in operands)
        ):
            later.add(node)
            masked.update(flow.results[node])
    return masks, later
