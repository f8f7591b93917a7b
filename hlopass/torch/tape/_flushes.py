"""Runs a segment's ops: all of them in a *flush*, or those that one value needs in a *read*.

| A read | Runs |
|---|---|
| Of something cheap, such as whether a mask is all ones | In PyTorch, with no program |
| Before a backward pass | A program for that value alone. The ops stay pending, so the step stays whole |
| Any other | A flush |
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hlopass.compat import autograd, pytorch
from hlopass.compat.dispatch_keys import plainly
from hlopass.support import return_freed_memory
from hlopass.torch.recorder import evaluated
from hlopass.torch.state import (
    CPU,
    LOST,
    PENDING,
    TURNS,
    Contents,
    TensorMemory,
    postponing_signals,
    require_verdicts,
)
from hlopass.torch.tape._counts import COUNTER
from hlopass.torch.tape._plans import LARGEST_ON_HOST, OnTheHost, SegmentWithPlans, SlotPlan
from hlopass.torch.tape._replay import Kept, Number, Source
from hlopass.torch.tape._steps import TapeStep, living, no_memory
from hlopass.torch.tracing import numpy_dtype

# Each read before a backward pass is a program of its own, so a long chain of them is cut.
_MOST_PARTIAL_READS = 8


class RunnableSegment(SegmentWithPlans):
    """A segment that can run its plans, or take its ops back."""

    has_used_python = False
    """Whether PyTorch has read, drawn or computed a value, so that the ops are not all of the call."""
    is_rehearsal = False
    """Whether the ops will be taken back, so that no read may flush them."""
    is_complete = False
    """Whether no more ops will join these, so that any read may as well flush them."""

    def _start(self) -> None:
        super()._start()
        self.scalars_before: list[tuple[Any, Any]] = []
        """The numbers on the host that PyTorch has changed at once, with their old values."""
        self.settled_at = autograd.next_sequence_number()
        """Autograd has made no node since this one that still awaits its backward pass."""

    @abstractmethod
    def forget_lost_tensors(self) -> None:
        """Take the gradients and the optimizers' state that have no value out of their owners."""

    def read(self, memory: TensorMemory) -> Contents:
        slot, self.has_used_python = memory.slot, True
        if self.is_complete:
            self.flush()
            return memory.contents
        if slot not in self.current:
            may_wait = self.is_rehearsal or self._awaits_backward()
            wanted = ("read", slot, may_wait, self.cursor.keeps, *self._kept)
            plan = self._plan_for(wanted, lambda: self._plan_read(slot, may_wait=may_wait))
            if plan.run is None:
                self.flush()
                return memory.contents
            self._run_read(plan)
        return self.current[slot]

    @property
    def has_open_graph(self) -> bool:
        """Whether autograd has made a node that still awaits its backward pass."""
        return bool(autograd.next_sequence_number() != self.settled_at)

    @property
    def count_of_reads(self) -> int:
        """How many programs have computed a part of the segment."""
        return len(self._reads)

    def _awaits_backward(self) -> bool:
        is_before_backward = self.has_open_graph and autograd.current_node() is None
        return is_before_backward and self.count_of_reads < _MOST_PARTIAL_READS

    def read_all(self, slots: Sequence[int]) -> None:
        """Compute these slots with one program that is not kept, and leave the ops pending."""
        replay = self.replay()
        cone = replay.cone(list(map(replay.value_of, slots)))
        kept = [Kept(len(self.steps), slot) for slot in slots]
        self._run_read(self._new_plan(self._compiled(cone, {}, []), cone, kept))

    def _run_read(self, plan: SlotPlan) -> None:
        now = len(self.steps)
        outputs = plan.start(self._inputs_of(plan))
        if not isinstance(plan.run, OnTheHost):
            self._reads.append(now)
        for kept, contents in zip(plan.slots, outputs):
            self._kept.append(kept)
            self.known[kept] = contents
            if kept.position == now:
                self.current[kept.slot] = contents
        try:
            require_verdicts()
        except Exception:
            self.discard()
            raise

    def release(self, memory: TensorMemory) -> None:
        sources: list[Source] = [memory.slot, *(kept for kept in self._kept if kept.slot == memory.slot)]
        for contents in filter(None, map(self.known.get, sources)):
            contents.free_host()
            contents.host = None if contents.host is None else contents.host.clone()
        self.memories[memory.slot], memory.segment = no_memory, None

    def check(self, step: TapeStep) -> None:
        position = len(self.steps) - 1
        with plainly():
            plan = self._plan_for("check", lambda: self._plan_check(position))
            if plan.run is None:
                self._device_checks.append(position)
            elif not plan.run(self._inputs_of(plan))[0].fetch(CPU):
                raise step.failure()

    def flush(self) -> None:
        programs = COUNTER.programs
        with TURNS.lock, postponing_signals(), plainly():
            memories = living(self.memories)
            pending = [memory for memory in memories if memory.contents is PENDING]
            try:
                require_verdicts()
                outputs = self._compute([memory.slot for memory in pending])
            except BaseException:
                del memories, pending
                self.discard()
                raise
            for memory, contents in zip(pending, outputs):
                memory.contents = contents
            self._finish(memories)
        if COUNTER.programs > programs:  # PyTorch's copies of the weights have just been freed.
            return_freed_memory()

    def _compute(self, slots: list[int]) -> list[Contents]:
        if all(slot in self.current for slot in slots) and not self._device_checks:
            return [self.current[slot] for slot in slots]
        plan = self.plan_flush(slots)
        fresh: list[Contents] = []
        scalars = self.scalars_before

        def undo() -> None:
            for contents in fresh:
                contents.lose()
            _restore(scalars)
            self.forget_lost_tensors()

        inputs = self._inputs_of(plan)
        by_slot = dict(zip(plan.slots, plan.start(inputs, undo)))
        if plan.errors:
            fresh += [by_slot[slot] for slot in slots if slot not in self.known]
        self.note_flush(plan, inputs)
        return [by_slot[slot] for slot in slots]

    def note_flush(self, plan: SlotPlan, inputs: Sequence[Contents]) -> None:
        """Hear of a flush that has started, while the segment is still as it was."""

    def _inputs_of(self, plan: SlotPlan) -> list[Contents]:
        known, numbers = self.known, self.numbers
        return [
            _contents_of(repr(numbers[source.position]), numbers[source.position], source.dtype)
            if type(source) is Number
            else known[source]
            for source in plan.sources
        ]

    def discard(self) -> None:
        """Take back the pending ops. What they changed is as it was, and what they made has no value."""
        with TURNS.lock, postponing_signals(), plainly():
            memories = living(self.memories)
            for memory in memories:
                if memory.contents is PENDING:
                    memory.contents = self.known.get(memory.slot) or self._constant_in(memory) or LOST
            _restore(self.scalars_before)
            self._finish(memories)
            self.forget_lost_tensors()

    def _constant_in(self, memory: TensorMemory) -> Contents | None:
        """Compute a memory that depends on no input, so that a table which the function cached lives on."""
        value = self.replay().value_of(memory.slot)
        if not value.node.is_constant or memory.geometry.count > LARGEST_ON_HOST:
            return None
        return Contents(host=evaluated([value])[0].clone())

    def _finish(self, memories: list[TensorMemory]) -> None:
        for memory in memories:
            memory.segment = None
        try:
            self.settle_exposed(self.known)
        finally:
            self._start()


@functools.lru_cache(maxsize=1024)
def _contents_of(_spelling: str, number: Any, dtype: torch.dtype) -> Contents:
    """Return a number as an input, which is sent only once. Its spelling tells -0.0 from 0.0."""
    with np.errstate(over="ignore"):
        return Contents(array=np.asarray(number).astype(numpy_dtype(dtype)))


def _restore(scalars: list[tuple[Any, Any]]) -> None:
    with plainly():
        for tensor, number in reversed(scalars):
            if pytorch.is_at_home(tensor):
                tensor.fill_(number)
