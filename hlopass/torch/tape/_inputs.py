"""Makes inputs of the tensors that a segment reads or writes, and that it did not make.

| Tensor | Becomes |
|---|---|
| One whose value hlopass has | That value, wherever it is |
| A weight, one that is written, or one that an earlier call read too | A `TensorMemory`, on the devices |
| A 0-d tensor on the host | A number |
| Any other, such as an argument | A copy of the part of its storage that is read, which is a *region* |
"""

from __future__ import annotations

import gc
import logging
import weakref
from abc import abstractmethod
from typing import Any, NamedTuple

import torch

from hlopass.compat import pytorch, tensors
from hlopass.compat.dispatch_keys import plainly
from hlopass.compat.tensors import storage_of
from hlopass.runtime import from_torch
from hlopass.runtime.devices import is_on_a_card
from hlopass.torch.recorder import way_between
from hlopass.torch.state import (
    CPU,
    LOST,
    Contents,
    Geometry,
    Layout,
    TensorMemory,
    bring_home,
    live_tensors,
    memory_of,
)
from hlopass.torch.tape._segment import Segment, UnrecordableError
from hlopass.torch.tape._steps import Tape

LOG = logging.getLogger("hlopass.torch")
# A view of a tensor of up to so many elements is read through that whole tensor.
_LARGEST_SENT_WHOLE = 1 << 12


class _Region(NamedTuple):
    geometry: Geometry
    slot: int


class _Exposed(NamedTuple):
    """A memory whose tensors are not blanks, with those of them that are known."""

    memory: TensorMemory
    aliases: list[weakref.ref[Any]]
    may_hide: bool


class SegmentWithInputs(Segment):
    """A segment that admits the tensors from outside."""

    defers_scalars = False
    """Whether a 0-d tensor on the host is a tensor like any other."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.arguments: list[torch.Tensor] = []
        """The tensors that the function was passed."""

    def _start(self) -> None:
        super()._start()
        self._stamp = object()
        """A storage's regions belong to the segment only while they carry this."""
        self._exposed: list[_Exposed] = []
        self._has_collected = False
        self.literals: set[int] = set()
        """The slots of the tensors that the function made from Python's values."""

    @abstractmethod
    def is_state(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor's storage is that of a known module or optimizer."""

    @property
    def has_exposed_memories(self) -> bool:
        return bool(self._exposed)

    def is_scalar(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is an ordinary number on the host, with which PyTorch computes at once."""
        is_plain = type(tensor) is torch.Tensor and not tensor.ndim and not self.defers_scalars
        return is_plain and tensor.is_cpu and not tensor.requires_grad and pytorch.is_at_home(tensor)

    def admit(self, tensor: torch.Tensor, numbers: list[Any], *, is_written: bool) -> Any:
        memory = memory_of(tensor)
        if memory and memory.segment and memory.segment is not self:
            memory.segment.flush()
            memory = memory_of(tensor)
        if not memory:
            is_number = not is_written and self.is_scalar(tensor) and not tensor.is_complex()
            if is_number and not any(tensor is argument for argument in self.arguments):
                numbers.append(pytorch.number_in(tensor))
                return None, tensor.dtype
            with plainly():
                if not tensors.is_ordinary(tensor):
                    raise UnrecordableError(NotImplementedError(f"a {_kind_of(tensor)} tensor"))
                bring_home(tensor)
                if not (memory := self._adopted(tensor, is_written=is_written)):
                    return self._region_entry(tensor, numbers)
        if memory.segment is not self:
            if memory.contents is LOST:
                LOST.fetch(CPU)
            self.attach(memory, self.add_input(memory.layout, memory.contents))
        numbers.append(tensor.storage_offset())
        return _entry(memory.slot, tensor)

    def _adopted(self, tensor: torch.Tensor, *, is_written: bool) -> TensorMemory | None:
        """Take charge of a tensor's storage, unless a copy of the tensor will do."""
        base = pytorch.root_of(tensor)
        is_weight = isinstance(base, torch.nn.Parameter)
        is_wanted = is_weight or is_written
        if is_wanted and _is_held(tensor) and not hasattr(storage_of(tensor), "times_exposed"):
            self._collect_garbage()
        is_private = _is_private(tensor)
        if not (is_wanted or (is_private and self._is_read_again(tensor))):
            return None
        # Memory that PyTorch did not allocate may be a NumPy array's, or that of a file which was loaded.
        is_own = storage_of(tensor).resizable() or is_on_a_card(tensor)
        is_state = is_weight or bool(self.updating) or (not (is_own and is_private) and self.is_state(tensor))
        if not (is_state or (is_own and is_private)):
            if is_written:
                raise UnrecordableError(NotImplementedError("a write to memory that PyTorch shares"))
            return None
        regions, may_hide = self._regions_of(tensor), is_private and (is_own or is_state)
        aliases = [tensor, base, *self.arguments]
        memory = TensorMemory.adopt(tensor, is_copied=not may_hide)
        if not (may_hide and memory.hide(aliases, memory.contents)):
            self._exposed.append(_Exposed(memory, list(map(weakref.ref, aliases)), may_hide))
        if whole := next((region for region in regions if region.geometry == memory.geometry), None):
            self.attach(memory, whole.slot)
            self.known[whole.slot] = memory.contents
        regions.clear()
        return memory

    def _collect_garbage(self) -> None:
        """Collect once a segment. `torch.save` leaves cycles that would keep storages on the host."""
        if not self._has_collected:
            self._has_collected = True
            gc.collect()

    def _is_read_again(self, tensor: torch.Tensor) -> bool:
        """Whether an earlier segment read all of this storage too, and it is no argument's."""
        storage = storage_of(tensor)
        is_first = getattr(storage, "stamp", self._stamp) is self._stamp and not self.defers_scalars
        is_literal = getattr(storage, "maker", None) is self._stamp
        if is_first or is_literal or any(storage_of(argument) is storage for argument in self.arguments):
            return False
        is_scalar = storage.nbytes() <= (0 if self.defers_scalars else tensor.itemsize)
        is_whole = self._region_around(tensor).nbytes == storage.nbytes()
        return is_whole and not is_scalar and not self._regions_of(tensor)

    def _regions_of(self, tensor: torch.Tensor) -> list[_Region]:
        storage = storage_of(tensor)
        if getattr(storage, "stamp", None) is not self._stamp:
            storage.stamp, storage.regions = self._stamp, []
        regions: list[_Region] = storage.regions
        return regions

    def take_literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor for one that `torch.tensor` has just filled."""
        if tensors.has_storage(tensor):
            storage_of(tensor).maker = self._stamp
        return tensor

    def _region_around(self, tensor: torch.Tensor) -> Geometry:
        """Return the geometry of the input that a tensor is a view of: an argument's, if it can be."""
        own, storage, base = Geometry.of(tensor), storage_of(tensor), pytorch.root_of(tensor)
        candidates = [argument for argument in self.arguments if storage_of(argument) is storage]
        if storage_of(base) is storage and base.numel() <= max(2 * own.count, _LARGEST_SENT_WHOLE):
            candidates.append(base)
        return next((geometry for geometry in map(Geometry.of, candidates) if _contains(geometry, own)), own)

    def _region_entry(self, tensor: torch.Tensor, numbers: list[Any]) -> Any:
        wanted, regions = self._region_around(tensor), self._regions_of(tensor)
        region = next((known for known in reversed(regions) if known.geometry == wanted), None)
        is_trusted = region and storage_of(tensor).resizable() and _is_private(tensor)
        if not is_trusted:
            value = pytorch.tensor_on(storage_of(tensor), *wanted)
            if not (region and torch.equal(value, self.known[region.slot].fetch(tensor.device))):
                layout = Layout.of(wanted._replace(offset=0), value.device)
                region = _Region(wanted, self.add_input(layout, snapshot(value)))
                regions.append(region)
                if getattr(storage_of(tensor), "maker", None) is self._stamp:
                    self.literals.add(region.slot)
        assert region
        numbers.append(tensor.storage_offset() - wanted.offset)
        return _entry(region.slot, tensor)

    def slot_of(self, tensor: torch.Tensor) -> int | None:
        """Return the slot whose value is exactly this tensor, if there is one."""
        if not tensors.is_ordinary(tensor):
            return None
        geometry = Geometry.of(tensor)
        if memory := memory_of(tensor):
            return memory.slot if memory.segment is self and memory.geometry == geometry else None
        is_read = getattr(storage_of(tensor), "stamp", None) is self._stamp
        regions = storage_of(tensor).regions if is_read else ()
        return next((region.slot for region in regions if region.geometry == geometry), None)

    def settle_exposed(self, previous: dict[Any, Contents]) -> None:
        """Hide the exposed memories, now that temporary views are gone, or else give their values back."""
        everything: list[Any] | None = None
        for memory, references, may_hide in self._exposed:
            if (storage := memory.real) is None:
                continue
            aliases = [alias for alias in (reference() for reference in references) if alias is not None]
            adopted = previous.get(memory.slot)
            if may_hide and memory.hide(aliases, adopted):
                continue
            storage.times_exposed = times = getattr(storage, "times_exposed", 0) + 1
            if may_hide and times > 1 and times.bit_count() == 1 and storage.resizable():
                everything = everything or live_tensors()
                if memory.hide([tensor for tensor in everything if tensors.is_ordinary(tensor)], adopted):
                    storage.times_exposed = 0
                    continue
            if memory.contents is adopted:
                memory.leave_in(storage)
            else:
                memory.go_home()
                self._warn_of_crossing(memory, times)
        self._exposed = []

    def _warn_of_crossing(self, memory: TensorMemory, times: int) -> None:
        if times > 2 and memory.geometry.count > _LARGEST_SENT_WHOLE and "crossing" not in self.tape.reported:
            self.tape.reported.add("crossing")
            LOG.warning(
                "warning: a tensor of shape %s crosses to the devices and back at each call, since a NumPy "
                "array, another process or an autograd graph can reach its memory",
                list(memory.geometry.shape),
            )


def snapshot(tensor: torch.Tensor) -> Contents:
    """Return a tensor's present value. It is a copy, since the caller may change the tensor at once."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if is_on_a_card(copy):
        return Contents(host=copy)
    return Contents(host=copy, array=from_torch(copy))


def forget_regions(tensor: torch.Tensor) -> None:
    """Forget the copies of a tensor that segments have taken, since it may change without any step."""
    if tensors.has_storage(tensor) and hasattr(storage := storage_of(tensor), "regions"):
        storage.regions = []


def _entry(slot: int, tensor: torch.Tensor) -> Any:
    return slot, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _contains(outer: Geometry, inner: Geometry) -> bool:
    if outer.dtype != inner.dtype or inner.offset < outer.offset:
        return False
    return bool(way_between(outer._replace(offset=0), inner._replace(offset=inner.offset - outer.offset)))


def _is_held(tensor: torch.Tensor) -> bool:
    """Whether the user's Python has a tensor's storage."""
    return tensors.count_holders_of_storage(tensor) > TensorMemory.count_own_holders(tensor)


def _is_private(tensor: torch.Tensor) -> bool:
    """Whether only tensors of this process reach a tensor's memory. PyTorch calls all of a card's shared."""
    return not _is_held(tensor) and (is_on_a_card(tensor) or not storage_of(tensor).is_shared())


def _kind_of(tensor: torch.Tensor) -> str:
    if tensors.has_own_dispatch(tensor):
        return type(tensor).__name__
    return tensor.device.type if tensor.device.type not in ("cpu", "cuda") else "sparse, nested or quantized"
