"""Recomputes each layer of a training step in the backward pass. `docs/rematerialize.md` has a picture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hlopass.analysis import (
    Activations,
    Dataflow,
    NodeId,
    PartialSums,
    Phase,
    RecomputableLayer,
    Role,
    Step,
    Trait,
    ValueId,
    ops_with,
)
from hlopass.ir import Module, Op, Value, clone_ops, has_dtype, is_tensor
from hlopass.pipeline import Context, Pass, Scope, Size
from hlopass.rewrite import erase_if_dead


@dataclass(frozen=True)
class Rematerialize(Pass):
    """Recompute each layer of a training step in the backward pass, from the layer's input.

    A barrier keeps XLA from undoing that. Random draws and side effects are never repeated. `budget`, such as
    `2G`, is the memory on each device to spend on saving the costliest values in place of recomputing them.
    A step with fewer than `min-layers` layers stays as it is.

    Before:  %h = layer(%x);  ...  %dx = layer_gradient(%h, %dy)
    After:   %h = layer(%x);  ...  %x2, %dy2 = optimization_barrier %x, %dy
             %dx = layer_gradient(layer(%x2), %dy2)
    """

    scope = Scope.LOOP_BODY

    budget: Size | None = None
    min_layers: int = 1

    def apply(self, module: Module, context: Context) -> bool:
        if not (entry := module.entry) or not entry.has_body:
            return False
        if not all(has_dtype(port.type) for port in entry.inputs if is_tensor(port.type)):
            return False
        activations = Activations.of(module)
        if len(layers := activations.layers) < self.min_layers:
            context.remark(entry, f"recomputed nothing, because {_why_too_few(Step.of(module))}")
            return False
        saved, recomputer = activations.worth_saving(self.budget or 0), _Recomputer(activations)
        count = sum(recomputer.recompute(layer, saved) for layer in layers)
        context.remark(
            entry, f"recomputed {count} of {len(layers)} layers, and saved the results of {len(saved)} ops"
        )
        erase_if_dead(recomputer.flow.ops[node] for layer in layers for node in sorted(layer.nodes))
        return count > 0


def _why_too_few(step: Step) -> str:
    if not step.is_training:
        return "it has no backward pass"
    if any(layer.output.region.op != step.module.main for layer in step.layers):
        return "its layers are in a loop or a call"
    return "too few layers save anything"


class _Recomputer:
    """Makes the backward pass read fresh copies of a layer's values.

    It goes on using its analyses after its own edits, which leave the original ops where they are.
    """

    def __init__(self, activations: Activations) -> None:
        module, self._needed = activations.module, activations.needed
        self.flow, self._step = Dataflow.of(module.main), Step.of(module)
        self._partial_sums = PartialSums.of(module)
        self._gradients: dict[Value, Value] = {}
        """What stands for a gradient that has been through a barrier already."""

    def recompute(self, layer: RecomputableLayer, saved: set[NodeId]) -> bool:
        """Put the layer's inputs through a barrier with its gradient, and copy its ops after that.

        XLA can then neither start the copies early nor merge them with the originals.
        """
        flow, needed = self.flow, self._needed(layer.readers, layer.nodes - saved)
        if layer.gradient is None or not needed or (gradient := flow.number_of(layer.gradient)) is None:
            return False
        held = self._inputs_to_hold(layer, needed, last=flow.producers[gradient])
        if any(flow.value_of(value) in self._partial_sums for value in held):
            return False
        first = min(flow.users[gradient])
        copies = self._tie(layer.gradient, list(map(flow.value_of, held)), flow.ops[first])
        weights = (value for value in held if not self._depends_on(value, Role.DATA))
        later_users = {user for weight in weights for user in flow.users[weight] if user >= first}
        for reader in sorted({*layer.readers, *filter(self._computes_a_gradient, later_users)}):
            fresh = self._needed([reader], needed)
            needed -= fresh
            clone_ops([flow.ops[node] for node in sorted(fresh)], flow.ops[reader], copies)
            for value in flow.inputs[reader]:
                _redirect(flow.ops[reader], flow.value_of(value), copies)
        return True

    def _inputs_to_hold(
        self, layer: RecomputableLayer, needed: set[NodeId], *, last: NodeId
    ) -> list[ValueId]:
        """Return the values that go through the barrier, which comes after the node `last`.

        A weight that is only rearranged stays outside, so that XLA may gather it ahead of the barrier.
        """
        flow = self.flow
        working = {node for node in needed if not self._rearranges_a_weight(node)}
        working |= self._needed(working, needed)
        inputs = dict.fromkeys(value for node in sorted(working) for value in flow.inputs[node])
        return [
            value
            for value in inputs
            if flow.producers[value] not in needed and flow.producers[value] <= last
            if self._is_own(value, layer)
        ]

    def _tie(self, gradient: Value, held: list[Value], before: Op) -> dict[Value, Value]:
        """Insert the barrier, and return what comes out of it for each value that it holds."""
        operands = [self._gradients.get(gradient, gradient), *held]
        readers, types = operands[0].readers, [operand.type for operand in operands]
        barrier = before.insert_before("stablehlo.optimization_barrier", operands, types)
        self._gradients[gradient], *results = barrier.results
        for use in readers:
            use.set(self._gradients[gradient])
        return dict(zip(held, results))

    def _is_own(self, value: ValueId, layer: RecomputableLayer) -> bool:
        """Whether a value is an activation, or a weight that no other layer reads in the forward pass.

        A weight goes through the barrier too, or XLA would keep the copy that it gathered earlier.
        """
        if not self._depends_on(value, Role.WEIGHT):
            return False
        flow = self.flow
        others = (
            flow.ops[user] for user in flow.users[value] if user not in layer.nodes and flow.results[user]
        )
        return self._depends_on(value, Role.DATA) or Phase.FORWARD not in map(self._step.phase, others)

    def _rearranges_a_weight(self, node: NodeId) -> bool:
        is_rearranging = self.flow.names[node] in ops_with(Trait.REARRANGING)
        return is_rearranging and not self._depends_on(self.flow.results[node][0], Role.DATA)

    def _computes_a_gradient(self, node: NodeId) -> bool:
        follows_one = any(self._depends_on(value, Phase.BACKWARD) for value in self.flow.results[node])
        return follows_one and self._step.phase(self.flow.ops[node]) is Phase.BACKWARD

    def _depends_on(self, value: ValueId, source: Role | Phase) -> bool:
        return self._step.depends_on(self.flow.value_of(value), source)


def _redirect(reader: Op, value: Value, copies: Mapping[Value, Value]) -> None:
    """Have an op, and the ops in its regions, read the copy of a value, if there is one."""
    if value in copies:
        for use in value.readers:
            if use.op == reader or use.op.is_inside(reader):
                use.set(copies[value])
