"""Chooses a schedule for a step, from the forecast of its memory and time."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from hlopass.analysis import Activations, Logits, OpIndex, Role, Step
from hlopass.compat.ynnpack import HAS_FAULTY_REDUCTIONS
from hlopass.ir import ROLE, has_dtype
from hlopass.pipeline import Context
from hlopass.scheduling._footprint import Footprint
from hlopass.scheduling._forecast import Forecast
from hlopass.scheduling._schedule import Schedule
from hlopass.scheduling._shares import Shares
from hlopass.targets import host_memory_of

# With more layers than this, compiling them all takes too long.
_MOST_UNROLLED_LAYERS = 64
# Where memory is short, the loss may get so many times its usual number of chunks.
_MORE_CHUNKS = 4
_LAYER_CHUNKS = (4, 16, 64)
# The wide values of one chunk of a layer must be so large together, or the matrix unit would idle.
_SMALLEST_LAYER_CHUNK = 128 << 20
# A schedule that is slower must need less than this share of the memory of another, to count as thriftier.
_WORTH_THE_TIME = 0.99
# The forecast may be so many times the compiler's figure. Within that, offloading may not be needed.
_MOST_OVERSTATED = 1.25
# A schedule that is modelled to need so many times the memory of another surely needs more.
_CLEAR_GAIN = 2


class Planner:
    """Lists the schedules that suit a step and a target, and chooses among them."""

    def __init__(self, settings: Context, *, keep_signature: bool = False) -> None:
        self._settings, self._keep_signature = settings, keep_signature
        self.forecast = Forecast(settings)
        self._module = self.forecast.module

    def least(self) -> Schedule:
        """Return the schedule that needs the least memory with everything on the device."""
        return self._smallest(self._staged() or self._thrifty())

    def rivals_for_least(self) -> list[Schedule]:
        """Return the schedules of which only the compiler can say which needs the least, the fastest first.

        In a small step, recomputing may cost more than it saves. A CPU's fast forms copy some values and
        spare the copies of others, and a step that recomputes nothing gets a thriftier order of its ops
        there. Simulated devices have no rival, since they are to get the program of a pod.
        """
        least = self.least()
        if self._is_one_cpu:
            return list(dict.fromkeys([self._roomiest, least, replace(least, is_tuned=False)]))
        if self._has_a_host and self.forecast.peak(self._roomiest) < _CLEAR_GAIN * self.forecast.peak(least):
            return list(dict.fromkeys([self._roomiest, least]))
        return [least]

    def last_resorts(self) -> list[Schedule]:
        """Return what to try, in order, before it is said that the step does not fit."""
        resorts, on_host = self.rivals_for_least(), self._all_on_host()
        # A CPU's scheduler may leave a layer's gradients for later, unless a loop forbids it.
        if self._is_one_cpu:
            resorts.append(replace(resorts[-1], rolls=True))
        elif self._settings.platform == "cpu":
            resorts.append(self._roomiest)
        return [*resorts, self._smallest(on_host)] if on_host else resorts

    def first_try(self, limit: int) -> Schedule:
        """Return the schedule to ask the compiler about first. It offloads only if it clearly has to."""
        fastest = self.fastest_within(limit)
        is_doubtful = fastest.on_host and self.forecast.peak(self.least()) <= _MOST_OVERSTATED * limit
        return self.least() if is_doubtful else fastest

    def fastest_within(self, limit: int) -> Schedule:
        """Return the fastest schedule whose modelled peak is within the limit, or else the smallest.

        Barriers and transfers are weighed only if recomputing alone does not do.
        """

        def fastest(schedules: Iterable[Schedule]) -> Schedule | None:
            fitting = (schedule for schedule in schedules if self.forecast.peak(schedule) <= limit)
            return min(fitting, key=self.forecast.seconds, default=None)

        return (
            fastest(schedule for thrifty in self._thrifty() for schedule in self._spending(thrifty, limit))
            or fastest([*self._staged(), *self._offloading(limit)])
            or self._smallest(self._all_on_host() or [self.least()])
        )

    def _smallest(self, schedules: list[Schedule]) -> Schedule:
        if len(schedules) == 1:  # This spares the analysis of the costs.
            return schedules[0]
        least, *slower = sorted(schedules, key=self.forecast.seconds)
        for schedule in slower:
            if self.forecast.peak(schedule) < _WORTH_THE_TIME * self.forecast.peak(least):
                least = schedule
        return least

    def _thrifty(self) -> list[Schedule]:
        """Return a schedule that recomputes all that it can, for each way to roll, chunk and split."""
        recomputes = bool(Activations.of(self._module).layers)
        return [
            Schedule(
                self._settings.platform,
                saved_bytes=0 if recomputes else None,
                splits_saved=splits,
                rolls=rolls,
                keeps_signature=self._keep_signature,
                loss_chunks=chunks,
                is_tuned=self._settings.platform != "cpu" or HAS_FAULTY_REDUCTIONS or self._is_a_model,
            )
            for rolls, chunks in itertools.product(self._ways_to_roll, self._ways_to_chunk)
            for splits in (False, True)
            if splits == rolls or (splits and self._footprint.replicas > 1)
        ]

    def _spending(self, thrifty: Schedule, limit: int) -> Iterator[Schedule]:
        """Yield the schedules like `thrifty` that spend what is left of the limit on recomputing less."""
        if not self._must_roll:  # A loop would have to stack each value that the backward pass reads.
            yield replace(thrifty, saved_bytes=None, rolls=False, splits_saved=False)
        if thrifty.saved_bytes is None:
            yield thrifty
            return
        yield self.forecast.saving(thrifty, Footprint.room(limit, self.forecast.peak(thrifty)))

    def _staged(self) -> list[Schedule]:
        """Return the staged schedules that offload nothing. A loop keeps its layers in order by itself."""
        if not self._has_a_host or self.forecast.has_micro_batches or self._ways_to_roll != (False,):
            return []
        return [] if self._has_stacked_weights else self._unrolled_in_stages()

    @cached_property
    def _has_stacked_weights(self) -> bool:
        """Whether the layers slice their weights from stacks, as those of an unrolled `scan` do.

        Barriers would make each layer's gradient exist by itself, and then again in its stack.
        """
        step = Step.of(self._module)
        weights = (port.value for port in self._module.main.inputs if step.role(port) is Role.WEIGHT)
        slices = (sum(user.name == "stablehlo.slice" for user in weight.users) for weight in weights)
        return max(slices, default=0) > 1

    def _unrolled_in_stages(self) -> list[Schedule]:
        """Return a staged schedule that recomputes all that it can, for each way to chunk."""
        plain = replace(self._thrifty()[0], rolls=False, splits_saved=False, is_staged=True)
        is_saved_whole = plain.saved_bytes is None and self._footprint.gradients
        wide = 0 if is_saved_whole else self._footprint.layer.wide
        counts = [count for count in _LAYER_CHUNKS if wide // count >= _SMALLEST_LAYER_CHUNK]
        return [
            replace(plain, loss_chunks=loss_chunks, layer_chunks=layer_chunks)
            for loss_chunks, layer_chunks in itertools.product(self._ways_to_chunk, [1, *counts])
        ]

    def _all_on_host(self) -> list[Schedule]:
        """Return the schedules that offload all that they can."""
        if not self._has_a_host:
            return []
        schedules = self._thrifty() if self.forecast.has_micro_batches else self._unrolled_in_stages()
        of_ports = 0 if self._keep_signature else 1
        allowed = Shares(state=of_ports, gradients=1, activations=1, weights=of_ports)
        sizes = self.forecast.host_bytes(replace(schedules[0], on_host=allowed))
        shares = Shares(*(1 if size else 0 for size in sizes))
        return [replace(schedule, is_staged=True, on_host=shares) for schedule in schedules if shares]

    def _offloading(self, limit: int) -> Iterator[Schedule]:
        """Yield the schedules that offload just enough for the limit, and that the host can hold.

        Over very many tokens, attention's result is fetched sooner than it is recomputed. It is a little
        larger than a layer's input, so each schedule has a variant that may save so much more.
        """
        forecast, target = self.forecast, self._settings.target
        for thrifty in self._all_on_host():
            budget = self._footprint.boundaries * 5 // 4
            for most in (
                [thrifty] if thrifty.saved_bytes is None else [thrifty, forecast.saving(thrifty, budget)]
            ):
                schedule = self._offloading_less(most, limit)
                if (
                    schedule.on_host
                    and target
                    and sum(forecast.host_bytes(schedule)) <= host_memory_of(target)
                ):
                    yield schedule

    def _offloading_less(self, schedule: Schedule, limit: int) -> Schedule:
        def fits(shares: Shares) -> bool:
            return self.forecast.peak(replace(schedule, on_host=shares)) <= limit

        return replace(schedule, on_host=schedule.on_host.lowered(fits))

    @cached_property
    def _roomiest(self) -> Schedule:
        """The schedule for a device that has no limit."""
        return self.fastest_within(sys.maxsize)

    @property
    def _footprint(self) -> Footprint:
        return self.forecast.footprint

    @property
    def _is_one_cpu(self) -> bool:
        return self._settings.platform == "cpu" and self.forecast.device_count == 1

    @property
    def _has_a_host(self) -> bool:
        """Whether the target is a known accelerator. A CPU's memory is the host's already."""
        return bool(self._settings.chip and self._settings.chip.host)

    @cached_property
    def _is_a_model(self) -> bool:
        """Whether the module has the work that a CPU's fast forms are for. Others may lose by them."""
        step, index = Step.of(self._module), OpIndex.of(self._module)
        operands = (op.operands[0] for op in index.find("stablehlo.dot_general"))
        return (
            step.is_training
            or len(step.layers) > 2
            or any(ROLE in port.attributes for port in self._module.main.inputs)
            or bool(index.find("stablehlo.convolution"))
            or any(has_dtype(operand.type) and operand.dtype.itemsize == 2 for operand in operands)
        )

    @cached_property
    def _must_roll(self) -> bool:
        """Whether unrolled layers would take too long to compile, as they always do for a TPU."""
        return self._settings.platform == "tpu" or len(Step.of(self._module).layers) > _MOST_UNROLLED_LAYERS

    @cached_property
    def _ways_to_roll(self) -> tuple[bool, ...]:
        """A loop saves memory only where it keeps the weights from all being gathered at once.

        Simulated devices that are short of memory get a loop too, as the pod that they stand for would.
        """
        if self._must_roll or (self._settings.platform == "cpu" and self.forecast.device_count > 1):
            return (True,)
        return (False, True) if self._footprint.gathered_weights else (False,)

    @cached_property
    def _ways_to_chunk(self) -> tuple[int, ...]:
        all_logits = Logits.largest(self._module)
        if not (all_logits and all_logits[0].outweigh_a_loop):
            return (1,)
        usual = all_logits[0].usual_chunks
        ways = (usual, _MORE_CHUNKS * usual) if self._settings.chip else (usual,)
        return (1, *ways) if self._settings.platform == "cpu" else ways
