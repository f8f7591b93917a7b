"""The ops of a call that have not run yet. Each is matched against the tape, and gives blanks.

This is the code that a repeated call runs for each op, so it is written for speed.
"""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hlopass.analysis import Phase
from hlopass.compat import autograd, torch_tracing
from hlopass.compat.dispatch_keys import plainly
from hlopass.compat.tensors import storage_of_plain
from hlopass.torch.recorder import Precisions, check_of, way_between
from hlopass.torch.state import (
    CPU,
    PENDING,
    TURNS,
    Contents,
    Geometry,
    Layout,
    Reader,
    TensorMemory,
    memory_of,
    tensors_in,
)
from hlopass.torch.tape._ops import ArgumentKind, AtenOp, require_accepted
from hlopass.torch.tape._replay import Outcome, Replay, Source
from hlopass.torch.tape._source_locations import Places
from hlopass.torch.tape._steps import MovingView, Pool, Tape, TapeStep, no_memory
from hlopass.torch.tape._subnormals import subnormal_among

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_OPAQUE = frozenset(
    {bool, complex, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_next_sequence_number = autograd.next_sequence_number
_default_dtype = torch.get_default_dtype


class _NegativeZero(float):
    """A -0.0 that differs from 0.0, as it does in a division."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


_NEGATIVE_ZERO = _NegativeZero(-0.0)


class UnrecordableError(Exception):
    """An op cannot be part of a program. Its argument is the reason, as another exception."""


class Segment(Reader, ABC):
    """The steps that a call has taken along the tape since its last flush, with their slots and numbers."""

    varies_hyperparameters = True
    flushes_subnormals = False
    """Whether the target takes subnormal numbers for zero."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.places = tape, Places(tape.module_paths)
        self.updating: list[torch.optim.Optimizer] = []
        """The optimizers whose steps are running. One may wrap another."""
        self._start()

    def _start(self) -> None:
        self.cursor = self.tape.root
        self.steps: list[TapeStep] = []
        self.numbers: list[Any] = []
        """The values of the steps' varying numbers."""
        self.memories: list[Callable[[], TensorMemory | None]] = []
        self.layouts: list[Layout] = []
        """For each slot, what gives its memory while that is in use, and its layout."""
        self.known: dict[Source, Contents] = {}
        self.current: dict[int, Contents] = {}
        """By slot, what reads have computed and nothing has changed since."""
        self._replay: Replay | None = None

    @abstractmethod
    def admit(self, tensor: torch.Tensor, numbers: list[Any], *, is_written: bool) -> Any:
        """Give a slot to a tensor that has none. Return its entry in a key, and add its number."""

    @abstractmethod
    def precisions(self) -> Precisions:
        """Return PyTorch's present settings for float32 products."""

    @abstractmethod
    def draw_seed(self, generator: Any) -> Any:
        """Return the seed for a draw, as a number or as a value of the graph."""

    @abstractmethod
    def check(self, step: TapeStep) -> None:
        """Raise, now or later, if the values of the last step's operands are not as it demands."""

    def is_in_update(self) -> bool:
        """Whether an optimizer itself is running, and not its closure."""
        return bool(self.updating) and not torch.is_grad_enabled() and autograd.current_node() is None

    def device_of_results(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
        devices = (tensor.device for tensor in tensors_in(args) if tensor.device != CPU)
        device = kwargs.get("device") or next(devices, CPU)
        if device.type not in ("cpu", "cuda") or kwargs.get("layout") not in (None, torch.strided):
            raise NotImplementedError("a result that is not dense, or not on a CPU or a GPU")
        return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device

    def record(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any], generator: Any = None) -> Any:
        """Defer an op, and return what it would return."""
        numbers: list[Any] = []
        entries = self._entries(args, op.kinds, numbers)
        named = kwargs and dict(
            zip(kwargs, self._entries(kwargs.values(), map(op.named_kinds.get, kwargs), numbers))
        )
        key = (op, entries, named, _default_dtype(), op.may_multiply and self.precisions())
        children, count = self.cursor.children, len(self.numbers)
        if children and (step := children[0]).key == key and not (step.refusal or step.seeds):
            if step.varying or numbers != step.numbers:
                if (values := step.inputs_among(numbers)) is None:
                    step = self._find(key, numbers, args, kwargs, generator)
                else:
                    self.numbers += values
        else:
            step = self._find(key, numbers, args, kwargs, generator)
        self.cursor = step
        self.steps.append(step)
        self.places.origins.setdefault(_next_sequence_number(), step)
        TURNS.progress += 1
        if step.check:
            self._check_or_retreat(step, count)
        for slot in step.written:
            if memory := self.memories[slot]():
                memory.contents = PENDING
            self.current.pop(slot, None)
        if step.assemble is None:
            return self._new_tensor(step.results[0])
        return step.assemble(list(map(self._new_tensor, step.results)), args)

    def _entries(self, values: Iterable[Any], kinds: Iterable[Any], numbers: list[Any]) -> list[Any]:
        """Return the entries of some arguments in a key, and add their numbers."""
        entries = []
        for value, kind in zip(values, kinds):
            of = type(value)
            if of in _PLAIN:
                try:
                    memory = storage_of_plain(value).memory
                    is_known = memory.segment is self
                except (AttributeError, RuntimeError):
                    is_known = False
                if is_known:
                    numbers.append(value.storage_offset())
                    value = (
                        memory.slot,
                        value.shape,
                        value.stride(),
                        value.dtype,
                        value.is_conj(),
                        value.is_neg(),
                    )
                else:
                    value = self.admit(value, numbers, is_written=kind is ArgumentKind.WRITTEN)
            elif of is float or (of is int and kind is not ArgumentKind.SETTING):
                numbers.append(value if value or math.copysign(1, value) > 0 else _NEGATIVE_ZERO)
                value = of
            elif of is list or of is tuple:
                value = self._entries(value, itertools.repeat(kind), numbers)
            elif of not in _OPAQUE:
                if not isinstance(value, torch.Tensor):
                    raise UnrecordableError(NotImplementedError(f"an argument of the class {of.__name__}"))
                value = self.admit(value, numbers, is_written=kind is ArgumentKind.WRITTEN)
            entries.append(value)
        return entries

    def _check_or_retreat(self, step: TapeStep, count_of_numbers: int) -> None:
        """Check a step, and take it back if that raises, since the function may catch it and go on."""
        try:
            self.check(step)
        except Exception:
            self.steps.pop()
            del self.numbers[count_of_numbers:]
            self.cursor, self._replay = step.parent or self.tape.root, None
            raise

    def _new_tensor(self, pool: Pool) -> torch.Tensor:
        spare, memories = pool.take(), self.memories
        spare.memory.segment, spare.memory.slot = self, len(memories)
        memories.append(spare)
        self.layouts.append(pool.layout)
        return spare.template.data

    def add_input(self, layout: Layout, contents: Contents, constant: Any = None) -> int:
        """Return a new slot for a value from outside. It has no memory until `attach` gives it one."""
        children = self.cursor.children
        if not (children and (step := children[0]).key == layout):
            alike = (child for child in children if child.key == layout)
            step = next(alike, TapeStep(layout, [], self.cursor, None))
            step.constant = constant
            self._put_first(step)
        self.cursor = step
        self.steps.append(step)
        self.known[slot := len(self.memories)] = contents
        self.memories.append(no_memory)
        self.layouts.append(layout)
        return slot

    def attach(self, memory: TensorMemory, slot: int) -> None:
        memory.segment, memory.slot = self, slot
        self.memories[slot] = weakref.ref(memory)

    def _put_first(self, step: TapeStep) -> None:
        children = self.cursor.children
        children[:] = [step, *(child for child in children if child is not step)]

    def _find(self, key: Any, numbers: list[Any], args: Any, kwargs: Any, generator: Any) -> TapeStep:
        """Return the step for an op that is not the likeliest one, and add its numbers."""
        if self.flushes_subnormals and (error := subnormal_among(numbers, args)):
            raise UnrecordableError(error)
        alike = [child for child in self.cursor.children if child.key == key]
        step: TapeStep | None
        for step in alike:
            if step.refusal:
                raise UnrecordableError(step.refusal)
            if (values := step.inputs_among(numbers)) is not None:
                self.numbers += [*values, *(self.draw_seed(generator) for _ in range(step.seeds))]
                self._put_first(step)
                return step
        place = self.places.here(is_updating=bool(self.updating))
        with plainly():
            if place.phase is Phase.FORWARD and self.places.has_run_backward and self._continues_update(args):
                place = place._replace(phase=Phase.UPDATE)
            varied = (known for known in alike if self._tries_varying(known, numbers, generator))
            if not (step := next(varied, None)):
                step = TapeStep(key, numbers, self.cursor, place)
                step.is_rigid = bool(alike)
                self._plan(step, args, kwargs, generator)
        self._put_first(step)
        if step.refusal:
            raise UnrecordableError(step.refusal)
        return step

    def _continues_update(self, args: Any) -> bool:
        """Whether an op reads only what the update made. Clipping may add up its norms outside `no_grad`."""
        for operand in (operands := tensors_in(args)):
            if operand.requires_grad or not ((memory := memory_of(operand)) and memory.segment is self):
                return False
            place = self.replay().value_of(memory.slot).node.place
            if not (place and place.phase is Phase.UPDATE):
                return False
        return bool(operands)

    def _plan(self, step: TapeStep, args: Any, kwargs: Any, generator: Any) -> None:
        """Fill in a new step, by adding it to the graph."""
        op = step.key[0]
        try:
            device = self.device_of_results(op, args, kwargs)
            require_accepted(op, args)
            outcome = self._tries_hyperparameters(step, generator) or self._add(step, step.numbers, generator)
        except Exception as error:
            step.refusal = error.with_traceback(None)
            return
        step.results = [self.tape.pool_of(Layout.of(geometry, device)) for geometry in outcome.geometries]
        step.written, step.assemble = outcome.written, outcome.assemble
        step.check = check_of(op.overload) if outcome.has_check else None

    def _tries_hyperparameters(self, step: TapeStep, generator: Any) -> Outcome | None:
        """Make inputs of an optimizer's floats from the start, since its second step would change them."""
        if not self.is_in_update() or step.key[0].name == "pow" or not self.varies_hyperparameters:
            return None
        entries = enumerate(step.numbered_entries())
        indices = [
            at for at, entry in entries if entry is float or (type(entry) is tuple and entry[0] is None)
        ]
        return self._add_varying(step, indices, step.numbers, generator) if indices else None

    def _tries_varying(self, step: TapeStep, numbers: list[Any], generator: Any) -> bool:
        """Make inputs of the numbers that have changed, and return whether the op's lowering allows that."""
        pairs = enumerate(zip(numbers, step.numbers))
        changed = [index for index, (new, old) in pairs if new != old and index not in step.varying]
        if step.is_rigid or not changed:
            return False
        step.is_rigid = not self._add_varying(step, sorted([*step.varying, *changed]), numbers, generator)
        return not step.is_rigid

    def _add_varying(
        self, step: TapeStep, indices: list[int], numbers: list[Any], generator: Any
    ) -> Outcome | None:
        before, windows, entries = (step.varying, step.windows), {}, list(step.numbered_entries())
        for index in indices:
            if type(entry := entries[index]) is tuple and entry[0] is not None:
                base = self.layouts[entry[0]][0]
                view = Geometry(tuple(entry[1]), entry[3], entry[2], step.numbers[index])
                if view.dtype != base.dtype or not way_between(base, view):
                    return None
                windows[index] = MovingView(base, view)
        step.vary(indices, windows)
        try:
            if not step.key[0].has_rigid_numbers:
                return self._add(step, numbers, generator)
        except Exception:
            pass
        step.vary(*before)
        return None

    def _add(self, step: TapeStep, numbers: list[Any], generator: Any) -> Outcome:
        """Add a step to the graph, and its varying numbers and seeds to the segment."""
        seeds: list[Any] = []

        def take_seed() -> Any:
            seeds.append(self.draw_seed(generator))
            return seeds[-1]

        if (values := step.inputs_among(numbers)) is None:
            raise ValueError("an operand needs other slices at this offset")
        outcome = self.replay().add(step, iter(values), take_seed)
        assert outcome
        step.seeds = len(seeds)
        self.numbers += [*values, *(seed for seed in seeds if type(seed) is int)]
        return outcome

    def replay(self) -> Replay:
        """Return the graph of all the steps so far. It must be called `plainly`."""
        replay = self._replay = self._replay or Replay(self.tape.dispatch)
        if replay.position < len(self.steps):
            values = itertools.islice(self.numbers, len(replay.leaders), None)
            for step in self.steps[replay.position :]:
                dtype = torch.get_default_dtype() if type(step.key) is Layout else step.key[3]
                with torch_tracing.default_dtype(dtype):
                    replay.add(step, values, values.__next__)
        return replay
