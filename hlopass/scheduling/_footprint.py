"""The model of a step's memory, which asks no compiler. Schedules and strategies are both judged by it.

It errs on the high side, since a program that does not fit is worse than one that is a little slow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from hlopass.analysis import Costs, Logits, Phase, Role, Step, Trait, ops_with
from hlopass.ir import Module, Op, Value
from hlopass.scheduling._schedule import Schedule
from hlopass.scheduling._shares import Shares

# The rest is for the gaps between buffers, for the collectives, and for the code.
_USABLE_SHARE = 0.9
# While a layer's gradient is taken, its values are in memory, and about as many gradients of them.
_WITH_GRADIENTS = 2
# A layer's weights are gathered while those of the next are fetched, and its gradients are not yet scattered.
_GATHERED_LAYERS = 3
# An embedding's gradient is added up in float32, and then rounded.
_COPIES_OF_A_TABLE = 3
# Adam has two moments. XLA does not update a fetched value in place, so each is there twice.
_MOMENTS, _OLD_AND_NEW = 2, 2


class WorkingSet(NamedTuple):
    """What the costly ops of one layer take and give. XLA fuses the cheap ones, so those take no memory."""

    activations: int = 0
    weights: int = 0
    gathered_weights: int = 0
    wide: int = 0
    """The part of the activations that chunks of tokens divide."""

    @classmethod
    def of(cls, ops: Iterable[Op], step: Step, costs: Costs, widest_kept: float = math.inf) -> WorkingSet:
        """Return that of some ops. An activation of more than `widest_kept` bytes is wide."""
        costly = (op for op in ops if op.name in ops_with(Trait.COSTLY) and step.phase(op) is Phase.FORWARD)
        values = {buffer_of(value) for op in costly for value in (*op.reads, *op.results)}
        activations = {value for value in values if step.depends_on(value, Role.DATA)}
        weights = values - activations
        return cls(
            sum(map(costs.bytes, activations)),
            sum(map(costs.bytes, weights)),
            sum(map(costs.gathered_bytes, weights)),
            sum(size for size in map(costs.bytes, activations) if size > widest_kept),
        )

    @property
    def bytes(self) -> int:
        return _WITH_GRADIENTS * self.activations + self.weights + _GATHERED_LAYERS * self.gathered_weights

    def bytes_in_chunks(self, count: int) -> int:
        """Return the bytes with the wide part in chunks, whose loop adds up gradients in float32."""
        if count == 1:
            return self.bytes
        return self.bytes - _WITH_GRADIENTS * (self.wide - self.wide // count) + 2 * self.weights


class Footprint(NamedTuple):
    """The parts of a step's memory, in bytes on one device."""

    state: int
    """The arguments, and the results that overwrite none."""
    gradients: int
    boundaries: int
    """The inputs of all layers, which are kept however much is recomputed."""
    layer: WorkingSet
    """That of the largest layer."""
    head: WorkingSet = WorkingSet()
    """That of all ops outside the layers. Its wide part is the logits, and any copy of them in float32."""
    chunked_gradients: int = 0
    """What a loop over chunks of the logits adds up."""
    gathered_weights: int = 0
    """All weights after FSDP's all-gathers."""
    replicas: int = 1
    """The number of devices that hold the same part of a layer's input."""
    weights: int = 0
    optimizer: int = 0
    """The part of the state that is the optimizer's, with any results that overwrite no argument."""
    largest_update: int = 0
    """The largest weight that is trained."""

    @classmethod
    def of(cls, module: Module, device_count: int) -> Footprint:
        """Return the footprint of a module's entry, with the shardings that it has."""
        step, costs, main = Step.of(module), Costs.of(module), module.main
        weights = [port.value for port in step.inputs(Role.WEIGHT)]
        moments = [port.value for port in step.inputs(Role.OPTIMIZER_STATE)]
        with main.batch():
            overwritten = {port.value for port in main.inputs if port.is_donated}
        trained = overwritten.intersection(weights) or (weights if step.is_training else [])
        donated = sum(map(costs.bytes, overwritten))
        new_results = max(0, sum(map(costs.bytes, main.body.returned)) - donated)
        ends = [layer.output for layer in step.layers]
        inside = {op for layer in step.layers for op in layer.ops}
        layers = (
            WorkingSet.of(layer.ops, step, costs, 2 * costs.bytes(layer.output)) for layer in step.layers
        )
        all_logits = Logits.largest(module)
        narrowest = min((costs.bytes(logits.product.result) for logits in all_logits), default=math.inf)
        head = WorkingSet.of((op for op in main.ops if op not in inside), step, costs, narrowest - 1)
        return cls(
            state=sum(map(costs.bytes, main.body.arguments)) + new_results,
            gradients=sum(map(costs.bytes, trained)) if step.is_training else 0,
            boundaries=sum(map(costs.bytes, ends)) if step.is_training else 0,
            layer=max(layers, key=lambda working_set: working_set.bytes, default=WorkingSet()),
            head=head,
            chunked_gradients=sum(2 * costs.bytes(logits.weight) for logits in all_logits),
            gathered_weights=sum(map(costs.gathered_bytes, weights)),
            replicas=device_count // max(map(costs.tiles, ends), default=device_count),
            weights=sum(map(costs.bytes, weights)),
            optimizer=sum(map(costs.bytes, moments)) + (new_results if trained else 0),
            largest_update=max(map(costs.bytes, trained), default=0),
        )

    def peak(self, *, saved: int = 0, loss_chunks: int = 1, rolls: bool = True, splits: bool = False) -> int:
        """Return the limit that the step keeps, with `saved` bytes of activations beside the boundaries.

        The fullest moment is at the loss, or late in the backward pass when most gradients exist. Without a
        loop, XLA's scheduler may hold all gathered weights and their whole gradients at once.
        """
        head = self._head(loss_chunks)
        kept = self.state + saved + self.boundaries // (self.replicas if splits else 1)
        prefetched = 0 if rolls else 2 * self.gathered_weights
        return int((kept + prefetched + max(head, self.gradients + self.layer.bytes)) / _USABLE_SHARE)

    def staged_peak(self, schedule: Schedule, *, saved: int, updates_early: bool) -> int:
        """Return the limit that the step keeps if barriers make it run one stage at a time.

        The activations then go as the gradients come. So the fullest stage is the head, the first or the last
        layer of the backward pass, the embedding's gradient, or the update of the largest weight.
        """
        on_host = schedule.on_host
        resident = self.state - on_host.state * self.optimizer - on_host.weights * self.weights
        activations = (1 - on_host.activations) * (saved + self.boundaries)
        gradients = 0 if updates_early else (1 - on_host.gradients) * self.gradients
        fetches = Shares(*map(bool, on_host))
        head = self._head(schedule.loss_chunks) + fetches.weights * self.head.weights
        layer = self.layer.bytes_in_chunks(schedule.layer_chunks) + fetches.weights * self.layer.weights
        copies = _OLD_AND_NEW * (_MOMENTS * fetches.state + fetches.weights) + fetches.gradients
        fullest = max(
            activations + head,
            max(activations + (1 - on_host.gradients) * self.largest_update, gradients) + layer,
            gradients + max(_COPIES_OF_A_TABLE, copies) * self.largest_update,
        )
        return int((resident + fullest) / _USABLE_SHARE)

    def _head(self, chunks: int) -> int:
        if chunks == 1:
            return self.head.bytes
        divided = _WITH_GRADIENTS * (self.head.wide - self.head.wide // chunks)
        return self.head.bytes + self.chunked_gradients - divided

    @staticmethod
    def room(limit: int, peak: int) -> int:
        """Return how many more bytes may be saved, where that is `peak` so far."""
        return int(_USABLE_SHARE * (limit - peak))


def buffer_of(value: Value) -> Value:
    """Return the value whose buffer this one shares. A reshape, a transpose or a broadcast needs none."""
    while (op := value.producer) and op.name in ops_with(Trait.REARRANGING):
        value = op.operands[0]
    return value
