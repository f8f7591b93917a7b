"""The modelled memory and time of a step under any schedule."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import cached_property

from hlopass.analysis import Activations, Costs, Dataflow, NodeId, Stages, Trait, ops_with
from hlopass.ir import Value
from hlopass.pipeline import Context
from hlopass.rewrite import LoopBody
from hlopass.scheduling._footprint import Footprint, buffer_of
from hlopass.scheduling._schedule import Schedule
from hlopass.scheduling._shares import Shares
from hlopass.targets import CHIPS, Rates

# A loop copies each layer's weights and activations in and out of their stacks.
_SLOWDOWN_OF_A_LOOP = 1.1
# Barriers keep XLA from fusing and overlapping across layers.
_SLOWDOWN_OF_STAGES = 1.02
# A weight is fetched for both passes and for its update, and then sent back. The others go and come once.
_CROSSINGS = Shares(state=2, gradients=2, activations=2, weights=4)


class Forecast:
    """Knows the modelled memory and time of each schedule. It reads the module, and does not edit it."""

    def __init__(self, settings: Context) -> None:
        self._rates = Rates(settings.chip or CHIPS["v5e"])
        self.device_count = settings.mesh.size if settings.mesh else 1
        body = LoopBody.open(settings.module.copy()) if LoopBody.exists_in(settings.module) else None
        self.module = body.module if body else settings.module
        """The step, or the body of its loop over micro-batches."""
        self.has_micro_batches = body is not None
        self._bytes_outside = body.bytes_outside if body else 0
        self._costs, self._activations = Costs.of(self.module), Activations.of(self.module)
        self._flow = Dataflow.of(self.module.main)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.module, self.device_count)

    def peak(self, schedule: Schedule) -> int:
        """Return the modelled bytes that a schedule needs on each device."""
        saved, chunks = self._saved_by(schedule), schedule.loss_chunks
        if schedule.is_staged and not self.has_micro_batches:
            updates_early = Stages.of(self.module).has_early_updates
            return self.footprint.staged_peak(schedule, saved=saved, updates_early=updates_early)
        outside = int((1 - schedule.on_host.state) * self._bytes_outside)
        return outside + self.footprint.peak(
            saved=saved, loss_chunks=chunks, rolls=schedule.rolls, splits=schedule.splits_saved
        )

    def host_bytes(self, schedule: Schedule) -> Shares:
        """Return a device's bytes of each kind on the host. Around micro-batches, only the state can go."""
        if self.has_micro_batches:
            return Shares(state=schedule.on_host.state * self._bytes_outside)
        footprint = self.footprint
        activations = self._saved_by(schedule) + footprint.boundaries if footprint.gradients else 0
        sizes = Shares(footprint.optimizer, footprint.gradients, activations, footprint.weights)
        return Shares(*map(operator.mul, schedule.on_host, sizes))

    def seconds(self, schedule: Schedule) -> float:
        """Return the modelled time of a step, which only has to put schedules in order."""
        rates, footprint, seconds = self._rates, self.footprint, sum(self._seconds_by_node.values())
        if schedule.saved_bytes is not None:
            saved = self._activations.worth_saving(schedule.saved_bytes)
            seconds += sum(self._seconds_by_node.get(node, 0.0) for node in self._recomputable - saved)
            seconds += rates.memory_seconds(2 * (self._all_activations - schedule.saved_bytes))
        if schedule.splits_saved:
            seconds += rates.gather_seconds(footprint.boundaries, footprint.replicas)
        if schedule.loss_chunks > 1:
            seconds += rates.memory_seconds(2 * schedule.loss_chunks * footprint.chunked_gradients)
        if schedule.layer_chunks > 1:  # Each chunk reads the weights, and adds to their gradients in float32.
            per_chunk = footprint.weights + 4 * footprint.gradients
            seconds += rates.memory_seconds(schedule.layer_chunks * per_chunk)
        if schedule.rolls:
            seconds *= _SLOWDOWN_OF_A_LOOP
        if schedule.is_staged:
            seconds *= _SLOWDOWN_OF_STAGES
        return seconds + rates.transfer_seconds(sum(map(operator.mul, _CROSSINGS, self.host_bytes(schedule))))

    def saving(self, schedule: Schedule, budget: int) -> Schedule:
        """Return the schedule with the results saved that are most worth it, up to a budget of bytes."""
        saved = self._activations.worth_saving(budget)
        values = (value for node in saved for value in self._flow.ops[node].results)
        return replace(schedule, saved_bytes=sum(map(self._costs.bytes, values)))

    def _saved_by(self, schedule: Schedule) -> int:
        return self._all_activations if schedule.saved_bytes is None else schedule.saved_bytes

    @cached_property
    def _all_activations(self) -> int:
        """The bytes to save if nothing were recomputed, and XLA fused none of it."""
        flow, values = self._flow, set[Value]()
        for layer in self._activations.layers:
            read = {value for reader in layer.readers for value in flow.inputs[reader]}
            own = {flow.ops[node] for node in layer.nodes}
            values |= {value for value in map(buffer_of, map(flow.value_of, read)) if value.producer in own}
        return sum(map(self._costs.bytes, values))

    @cached_property
    def _recomputable(self) -> set[NodeId]:
        needed = (self._activations.needed(layer.readers, layer.nodes) for layer in self._activations.layers)
        return set[NodeId]().union(*needed)

    @cached_property
    def _seconds_by_node(self) -> dict[NodeId, float]:
        """The time of each costly op, whose work all devices share."""
        flow = self._flow
        costly = (node for node in flow.body.nodes if flow.names[node] in ops_with(Trait.COSTLY))
        return {
            node: self._rates.compute_seconds(flops / self.device_count, op.operands[0].dtype.name)
            for node in costly
            if (flops := Costs.flops(op := flow.ops[node]))
        }
