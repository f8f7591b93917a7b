"""Reckons how much memory a step has left for saved activations, without asking the compiler.

The figures err on the high side, since a program that does not fit is worse than one that is a little slow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from hlopass.analysis import (
    Analysis,
    Dataflow,
    Phase,
    Role,
    Shardings,
    Step,
    Trait,
    batch_shardings,
    ops_with,
)
from hlopass.ir import Module, Value, byte_size, is_static
from hlopass.passes.rematerialize._recomputing import Recomputer
from hlopass.pipeline import Context

# The rest is for the gaps between buffers, for the collectives, and for the code.
_USABLE_SHARE = 0.9
# While a layer's gradient is taken, its values are in memory, and about as many gradients of them.
_WITH_GRADIENTS = 2
# A layer's weights are gathered while those of the next are fetched, and its gradients are not yet scattered.
_GATHERED_LAYERS = 3
_MOST_UNROLLED_LAYERS = 64


def loops_pay(context: Context) -> bool:
    """Whether the layers should become a loop, which compiles faster and bounds what the scheduler holds.

    On a GPU, a loop copies each layer's weights and activations in and out of their stacks, so it is slower.
    """
    if not context.memory or context.platform != "cuda":
        return True
    return len(Step.of(context.module).layers) > _MOST_UNROLLED_LAYERS


class Sizes(Analysis):
    """The bytes of each value on one device."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._shardings = Shardings.of(module)
        batches = batch_shardings(module).values()
        self.batch_parts = max((math.prod(each.tiles) for each in batches), default=1)

    def __getitem__(self, value: Value) -> int:
        sharding = self._shardings[value]
        return (
            byte_size(value.type) // (math.prod(sharding.tiles) if sharding else 1)
            if is_static(value.type)
            else 0
        )


class Room:
    def __init__(self, step: Step, recomputer: Recomputer, memory: int) -> None:
        self._step, self._flow, self._sizes = step, recomputer.flow, Sizes.of(step.module)
        self._layers = recomputer.candidates
        self.spare = int(_USABLE_SHARE * memory) - self._least()
        """The bytes that are left if every layer is recomputed. It may be negative."""

    @property
    def holds_everything(self) -> bool:
        """Whether all that the backward pass reads could be saved, even if XLA fused none of it."""
        flow = self._flow
        read = (
            value
            for layer in self._layers
            for reader in layer.readers
            for value in map(self._unarranged, flow.inputs[reader])
            if flow.producers[value] in layer.nodes
        )
        return self._total(read) <= self.spare

    def _least(self) -> int:
        flow, step, main = self._flow, self._step, self._flow.function
        state = self._total(flow.body.arguments)
        donated = sum(self._sizes[port.value] for port in main.inputs if port.is_donated)
        results = max(0, sum(self._sizes[port.value] for port in main.outputs) - donated)
        gradients = sum(
            self._sizes[port.value] for port in main.inputs if step.role(port).value is Role.WEIGHT
        )
        between = sum(self._sizes[layer.output] for layer in step.layers)
        inside = {node for layer in self._layers for node in layer.nodes}
        head = [node for node in flow.body.nodes if node not in inside and self._is_forward_and_costly(node)]
        parts = (head, *(list(filter(self._is_forward_and_costly, each.nodes)) for each in self._layers))
        return state + results + gradients + between + max(map(self._working_set, parts))

    def _working_set(self, costly: list[int]) -> int:
        """XLA fuses the cheap ops, so only what the costly ones take and give is ever in memory."""
        flow = self._flow
        values = {
            self._unarranged(each) for node in costly for each in (*flow.inputs[node], *flow.results[node])
        }
        activations = {each for each in values if self._step.depends_on(flow.values[each], Role.DATA)}
        weights = self._total(values - activations) * self._sizes.batch_parts * (self._sizes.batch_parts > 1)
        return _WITH_GRADIENTS * self._total(activations) + _GATHERED_LAYERS * weights

    def _is_forward_and_costly(self, node: int) -> bool:
        is_costly = self._flow.names[node] in ops_with(Trait.COSTLY)
        return is_costly and self._step.phase(self._flow.ops[node]).value is Phase.FORWARD

    def _unarranged(self, value: int) -> int:
        """A reshape, a transpose or a broadcast needs no buffer beside its operand's."""
        flow = self._flow
        while (node := flow.producers[value]) != Dataflow.ARGUMENT and flow.names[node] in ops_with(
            Trait.REARRANGING
        ):
            value = flow.operands[node][0]
        return value

    def _total(self, values: Iterable[int]) -> int:
        return sum(self._sizes[self._flow.values[each]] for each in set(values))
