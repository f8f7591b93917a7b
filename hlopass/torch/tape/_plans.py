"""Plans how to compute some slots of a segment: by a program, by PyTorch, or not before the next flush.

A plan stays on the tape at the step where it was made, so a repeated call only looks it up.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hlopass.analysis import Phase
from hlopass.support import pausing_the_collector, replacing_value
from hlopass.torch.recorder import PLACE, GraphValue, evaluated, owning
from hlopass.torch.state import CPU, PENDING, Contents, Verdict, interruptible
from hlopass.torch.tape._counts import COUNTER
from hlopass.torch.tape._inputs import SegmentWithInputs
from hlopass.torch.tape._replay import Cone, Kept, Number, Source

# A value is computed by PyTorch only if that takes no matmul, and no more ops or larger tensors than these.
_MOST_HOST_OPS, LARGEST_ON_HOST = 200, 1 << 22


class Request(NamedTuple):
    """A program to compile."""

    inputs: dict[GraphValue, Source]
    outputs: list[GraphValue]
    updates: dict[int, int]
    """For each input that is changed in place, the number of the output that is its new value."""
    losses: list[int]
    """The outputs that a backward pass started from."""
    is_training: bool
    """Whether it holds a backward pass."""
    finds_nans: bool


Compiled = Callable[[Sequence[Contents]], list[Contents]]
"""It starts a program on its inputs, and returns the outputs without waiting for them."""


class SlotPlan(NamedTuple):
    """A way to compute some slots, for as long as the same numbers vary and the same ones are equal."""

    run: Compiled | None
    """It is None where the work is left to a flush."""
    sources: list[Source]
    slots: list[Any]
    """Those of a read are `Kept`."""
    errors: Sequence[Callable[[], Exception]]
    """What each check raises if it fails. Whether they held are the outputs after those of the slots."""
    flops: int
    count_of_numbers: int
    leaders: list[int]
    followers: list[int]
    """The positions of the numbers that share the input of their leaders."""

    def suits(self, numbers: list[Any]) -> bool:
        if len(numbers) != self.count_of_numbers:
            return False
        return list(map(numbers.__getitem__, self.leaders)) == list(map(numbers.__getitem__, self.followers))

    def start(self, inputs: Sequence[Contents], undo: Callable[[], None] = lambda: None) -> list[Contents]:
        """Return the new contents of the slots. A check that fails calls `undo`, and raises later."""
        assert self.run
        outputs = self.run(inputs)
        COUNTER.compiled_flops += self.flops
        if self.errors:
            verdicts = [contents.unstacked() for contents in outputs[len(self.slots) :]]
            Verdict(verdicts, self.errors, undo).await_later()
        return outputs[: len(self.slots)]


@dataclass
class OnTheHost:
    """Computes a cone with PyTorch."""

    cone: Cone

    def __call__(self, inputs: Sequence[Contents]) -> list[Contents]:
        given = {value: contents.fetch(CPU).cpu() for value, contents in zip(self.cone.inputs, inputs)}
        return [Contents(host=value.clone()) for value in evaluated(self.cone.outputs, given)]


class SegmentWithPlans(SegmentWithInputs):
    """A segment that can say how to compute its slots."""

    is_exporting = False
    checks_on_the_host = True

    def _start(self) -> None:
        super()._start()
        self.losses: list[int] = []
        self._device_checks: list[int] = []
        self._kept: list[Kept] = []
        self._reads: list[int] = []
        """The positions at which a program has computed a part of the segment."""

    @abstractmethod
    def compile(self, request: Request) -> Compiled: ...

    @property
    def finds_nans(self) -> bool:
        return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled() and not self.is_exporting

    def _plan_read(self, slot: int, *, may_wait: bool) -> SlotPlan:
        replay = self.replay()
        cone = replay.cone([replay.value_of(slot)], self._kept)
        if self._is_cheap(cone):
            return self._new_plan(OnTheHost(cone), cone, [Kept(len(self.steps), slot)])
        if not may_wait:
            return self._new_plan(None, cone, [slot])
        # Scalars are likely to be read next, and cost no memory. Nor is anything computed a third time.
        now = len(self.steps)
        beside = {other for other in self.pending_slots() if self.layouts[other][0].count == 1}
        wanted = {slot, *beside, *self.cursor.keeps} - self.current.keys()
        kept = [Kept(now, other) for other in sorted(wanted)]
        if cone.flops and self._reads:
            crossing = replay.crossing(earlier := self._reads[-1], cone, slot)
            self.steps[earlier - 1].keeps |= crossing
            kept += [Kept(earlier, other) for other in sorted(crossing) if Kept(earlier, other) not in kept]
        values = [replay.value_of(entry.slot, entry.position) for entry in kept]
        cone = replay.cone([*values, *map(replay.checks.__getitem__, self._device_checks)], self._kept)
        return self._new_plan(self._compiled(cone, {}, []), cone, kept, self._device_checks)

    def _plan_check(self, position: int) -> SlotPlan:
        """Plan a step's check: at once for data, as in eager PyTorch, and on the devices for the rest."""
        replay = self.replay()
        cone = replay.cone([replay.checks[position]])
        slots = [source for source in cone.inputs.values() if isinstance(source, int)]
        memories = filter(None, (self.memories[slot]() for slot in slots))
        is_at_hand = all(self.known[slot].host is not None for slot in slots) and not any(
            memory.contents is PENDING for memory in memories
        )
        is_now = self._is_cheap(cone) and (not cone.inputs or (is_at_hand and self.checks_on_the_host))
        return self._new_plan(OnTheHost(cone) if is_now else None, cone, [])

    def _is_cheap(self, cone: Cone) -> bool:
        if all(node.is_constant for node in cone.nodes) and not cone.inputs:
            return True
        types = [value.type for value in cone.inputs] + [type for node in cone.nodes for type in node.types]
        known = [self.known[source] for source in cone.inputs.values() if source in self.known]
        return (
            not cone.flops
            and len(cone.nodes) <= _MOST_HOST_OPS
            and all(node.can_be_evaluated for node in cone.nodes)
            and all(np.prod(type.shape) <= LARGEST_ON_HOST for type in types)
            and all(contents.is_readable_here for contents in known)
        )

    def pending_slots(self) -> list[int]:
        pairs = enumerate(self.memories)
        return [slot for slot, reference in pairs if (memory := reference()) and memory.contents is PENDING]

    def plan_flush(self, slots: list[int]) -> SlotPlan:
        """Return a program for these slots. One that computes a few more will do."""
        changed = frozenset(slot for slot in slots if slot in self.known)
        made = frozenset(slots) - changed
        return self._plan_for(
            ("flush", changed), lambda: self._plan_flush(slots), lambda plan: made.issubset(plan.slots)
        )

    def _plan_flush(self, slots: list[int]) -> SlotPlan:
        replay = self.replay()
        checks = list(map(replay.checks.__getitem__, self._device_checks))
        values = self._guarded(slots, checks) if checks else list(map(replay.value_of, slots))
        cone = replay.cone([*values, *checks])
        positions = {source: position for position, source in enumerate(cone.inputs.values())}
        updates = {positions[slot]: output for output, slot in enumerate(slots) if slot in positions}
        losses = [output for output, slot in enumerate(slots) if slot in self.losses]
        return self._new_plan(self._compiled(cone, updates, losses), cone, slots, self._device_checks)

    def _guarded(self, slots: list[int], checks: list[GraphValue]) -> list[GraphValue]:
        """Return the slots' values, where all that is trained stays as it was unless the checks hold."""
        replay = self.replay()
        later = (step for step in self.steps if step.place and step.place.phase is not Phase.FORWARD)
        trained = {slot: step.place for step in later for slot in step.written}
        values = {slot: replay.value_of(slot) for slot in slots}
        guarded = [slot for slot in slots if slot in trained and slot in self.known]
        with replacing_value(PLACE, trained[guarded[-1]] if guarded else None), self.tape.dispatch:
            holds = torch.stack(list(map(owning, checks))).all()
            for slot in guarded:
                chosen = torch.where(holds, owning(values[slot]), owning(replay.first_value_of(slot)))
                values[slot] = chosen.alias.read()
        return list(values.values())

    def _compiled(self, cone: Cone, updates: dict[int, int], losses: list[int]) -> Compiled:
        """Compile a cone. One that looks for NaNs changes nothing in place, so the weights outlive one."""
        updates, is_training = {} if self.finds_nans else updates, bool(self.losses)
        request = Request(cone.inputs, cone.outputs, updates, losses, is_training, self.finds_nans)
        with interruptible(), pausing_the_collector():
            return self.compile(request)

    def _plan_for(
        self,
        wanted: Hashable,
        make: Callable[[], SlotPlan],
        will_do: Callable[[SlotPlan], bool] = lambda _: True,
    ) -> SlotPlan:
        plans: list[SlotPlan] = self.cursor.plans.setdefault((wanted, self.finds_nans), [])
        plan = next((known for known in plans if known.suits(self.numbers) and will_do(known)), None)
        if plan is None:
            plan = make()
            plans[:] = [plan, *(known for known in plans if known.count_of_numbers == len(self.numbers))]
        if not (plan.run is None or isinstance(plan.run, OnTheHost)):
            self.tape.note_use(self.cursor)
        return plan

    def _new_plan(
        self, run: Compiled | None, cone: Cone, slots: list[Any], checks: Sequence[int] = ()
    ) -> SlotPlan:
        sources = list(cone.inputs.values())
        used = {source.position for source in sources if isinstance(source, Number)}
        pairs = enumerate(self.replay().leaders)
        equal = {position: leader for position, leader in pairs if leader != position and leader in used}
        errors = [self.steps[position].failure for position in checks]
        return SlotPlan(
            run, sources, slots, errors, cone.flops, len(self.numbers), [*equal.values()], [*equal]
        )
