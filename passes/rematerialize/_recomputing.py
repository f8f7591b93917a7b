"""Makes the backward pass read fresh copies of a layer's values."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from hlopass.analysis import Effects
from hlopass.ir import Op, Value, clone_ops, is_transfer
from hlopass.passes.rematerialize._layers import Step

_RANDOM = ("stablehlo.rng", "stablehlo.rng_bit_generator")


@dataclass
class Layer:
    nodes: set[int] = field(default_factory=set)
    """The forward ops that may be computed again."""
    readers: list[int] = field(default_factory=list)
    """The backward ops that read those, in order."""


def layers_of(step: Step) -> list[Layer]:
    """An op belongs to a layer if only that layer needs it. What several share, such as a mask, is kept."""
    flow, ends = step.flow, step.layer_ends()
    # For each activation, this is how many layers have ended before it.
    depths: dict[int, int] = {}
    for node in step.nodes:
        if node not in step.backward and any(map(step.is_activation, flow.results[node])):
            reached = (
                ends.index(each) + 1 if each in ends else depths.get(flow.producers[each], 0)
                for each in flow.inputs[node]
            )
            depths[node] = max(reached, default=0)
    owners = dict(depths)
    # A weight's casts, and a constant's broadcasts, go with the layer that reads them.
    for node in reversed(step.nodes):
        results = flow.results[node]
        is_derived = step.after_arguments.isdisjoint(results) or not step.after_weights.isdisjoint(results)
        if is_derived and flow.inputs[node] and node not in depths and node not in step.backward:
            found = {
                owners[user] for value in flow.results[node] for user in flow.users[value] if user in owners
            }
            owners.update({node: found.pop()} if len(found) == 1 else {})
    layers, effects = [Layer() for _ in ends], Effects.of(flow.function.module)
    has_embeddings = bool(ends) and not any(
        step.is_costly(node) for node, depth in depths.items() if depth == 0
    )
    for node, depth in owners.items():
        op, is_end = flow.ops[node], any(value in ends for value in flow.results[node])
        is_repeatable = (
            op not in effects
            and not is_transfer(op)
            and op.name not in (*_RANDOM, "stablehlo.optimization_barrier")
        )
        if has_embeddings <= depth < len(ends) and is_repeatable and not is_end:
            layers[depth].nodes.add(node)
    for layer in layers:
        read = {user for node in layer.nodes for value in flow.results[node] for user in flow.users[value]}
        layer.readers = sorted(read & step.backward)
    return [layer for layer in layers if layer.readers]


class Recomputer:
    def __init__(self, step: Step, saved: Container[int]) -> None:
        self._step, self._flow, self._saved = step, step.flow, saved
        self._waists = list(step.waists(sorted(step.backward_core)))
        places = {value: index for index, value in enumerate(self._waists)}
        self._gradients: dict[int, Value] = {}
        """What stands for a waist that has been through a barrier already."""
        self._stages: dict[int, int] = {}
        """For each backward op, the last waist of the backward pass that it depends on."""
        for node in sorted(step.backward):
            reached = (
                places.get(each, self._stages.get(self._flow.producers[each], -1))
                for each in self._flow.inputs[node]
            )
            self._stages[node] = max(reached, default=-1)

    def recompute(self, layer: Layer) -> bool:
        """Tie the layer's inputs to its gradient, so that XLA can neither hoist nor merge the copy."""
        flow, stage = self._flow, min(self._stages[node] for node in layer.readers)
        redone = {node for node in layer.nodes if node not in self._saved}
        needed = self._needed(layer.readers, redone)
        if stage < 0 or not needed:
            return False
        inputs = (
            value
            for node in sorted(needed)
            for value in flow.inputs[node]
            if flow.producers[value] not in needed
        )
        held = [value for value in dict.fromkeys(inputs) if self._is_own(value, layer)]
        waist = self._waists[stage]
        is_late = any(flow.producers[value] > flow.producers[waist] for value in held)
        if is_late or not self._step.partial_sums.isdisjoint(held):
            return False
        gradient = self._gradients.get(waist, flow.values[waist])
        operands, readers = [gradient, *(flow.values[value] for value in held)], gradient.readers
        barrier = flow.ops[min(flow.users[waist])].insert_before(
            "stablehlo.optimization_barrier", operands, [each.type for each in operands]
        )
        for use in readers:
            use.set(barrier.results[0])
        self._gradients[waist] = barrier.results[0]
        copies = dict(zip(operands[1:], barrier.results[1:]))
        weights = [value for value in held if not self._step.is_activation(value)]
        dots = (
            user
            for value in weights
            for user in flow.users[value]
            if user in self._step.backward_core and self._stages[user] >= stage
        )
        done: set[int] = set()
        for reader in sorted({*layer.readers, *dots}):
            fresh = sorted(self._needed([reader], needed - done))
            done.update(fresh)
            clone_ops([flow.ops[node] for node in fresh], flow.ops[reader], copies)
            for value in flow.inputs[reader]:
                self._redirect(flow.ops[reader], flow.values[value], copies)
        return True

    def _needed(self, readers: Iterable[int], among: Container[int]) -> set[int]:
        found, pending = set(), list(readers)
        while pending:
            for node in map(self._flow.producers.__getitem__, self._flow.inputs[pending.pop()]):
                if node in among and node not in found:
                    found.add(node)
                    pending.append(node)
        return found

    def _is_own(self, value: int, layer: Layer) -> bool:
        """Weights go through the barrier too, or XLA would keep the copies that it gathered earlier."""
        step = self._step
        if value in step.after_data:
            return step.is_activation(value)
        return value in step.after_weights and self._is_read_only_by(value, layer)

    def _is_read_only_by(self, value: int, layer: Layer) -> bool:
        return layer.nodes.issuperset(self._step.forward.intersection(self._flow.users[value]))

    @staticmethod
    def _redirect(reader: Op, value: Value, copies: Mapping[Value, Value]) -> None:
        for use in value.readers if value in copies else ():
            if use.op == reader or use.op.is_inside(reader):
                use.set(copies[value])
