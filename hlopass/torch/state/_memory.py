"""A storage whose value hlopass keeps, and its way from PyTorch's memory to the devices and back.

The value belongs to the storage and to no function. So it lives as long as any alias does, every compiled
function finds it, and views need no bookkeeping. A storage has one of two attributes:

- `memory`, while hlopass has the value. Between two calls, all tensors on such a storage are blanks.
- `home`, on a blank's storage whose value has gone back. Each blank moves there at its next use.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from hlopass.compat import placeholder_tensors, pytorch, tensors
from hlopass.compat.dispatch_keys import plainly
from hlopass.compat.tensors import storage_of
from hlopass.errors import HlopassError
from hlopass.torch.state._device_checks import require_verdicts
from hlopass.torch.state._device_residency import PENDING, Contents, ProgramFailedError
from hlopass.torch.state._geometry import Geometry, Layout, Type, dense
from hlopass.torch.state._thread_turns import TURNS


class Reader(Protocol):
    """The recorded ops that use a memory, and that have not run yet."""

    is_exporting: bool
    """Whether they never will."""

    def read(self, memory: TensorMemory) -> Contents:
        """Compute the memory's pending value."""

    def flush(self) -> None:
        """Run all the pending ops."""

    def release(self, memory: TensorMemory) -> None:
        """Stop using the memory, which eager code is about to take."""


class TensorMemory:
    """The value of one storage, and the tensors that stand for it meanwhile."""

    __slots__ = ("__weakref__", "anchor", "blanks", "contents", "layout", "real", "segment", "slot")

    def __init__(self, layout: Layout, contents: Contents, blanks: list[Any]) -> None:
        self.layout = layout
        """That of a tensor which fills the storage. The contents have its shape."""
        self.contents = contents
        self.blanks = blanks
        """Weak references to the storages of its blanks. Each time that it is hidden adds one."""
        self.real: Any = None
        """While it is *exposed*, the real storage, which eager code could use unnoticed."""
        self.anchor: Any = None
        """The storage that the value must go back into, since something else may own that memory."""
        self.segment: Reader | None = None
        self.slot = 0
        """The memory's number in the segment."""

    @property
    def geometry(self) -> Geometry:
        return self.layout.geometry

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @staticmethod
    def adopt(tensor: torch.Tensor, *, is_copied: bool) -> TensorMemory:
        """Take charge of an ordinary tensor's storage, which is exposed until its tensors are hidden."""
        storage, root = storage_of(tensor), pytorch.root_of(tensor)
        flat = dense(Type((storage.nbytes() // tensor.itemsize,), tensor.dtype))
        candidates = map(Geometry.of, (root, tensor))
        geometry = next((candidate for candidate in candidates if _fills(candidate, storage)), flat)
        host = pytorch.tensor_on(storage, *geometry)
        contents = Contents(host=host.clone() if is_copied else host)
        memory = TensorMemory(Layout.of(geometry, tensor.device), contents, getattr(storage, "blanks", []))
        memory.real = storage
        for holder in memory.storages():
            holder.memory = memory
        return memory

    @staticmethod
    def count_own_holders(tensor: torch.Tensor) -> int:
        """Count hlopass's own references to an ordinary tensor's storage, which are those of its blanks."""
        return sum(reference() is not None for reference in getattr(storage_of(tensor), "blanks", ()))

    def storages(self) -> list[Any]:
        """Return its storages. PyTorch 2.9's collector would empty one that only a cycle refers to."""
        found = [*(reference() for reference in self.blanks), self.real]
        return [storage for storage in found if storage is not None]

    def as_operand(self) -> torch.Tensor:
        """Return a blank that fills the memory, for a recorded op to take."""
        tensor = new_tensor(self.layout, self.contents)[0]
        storage_of(tensor).memory = self
        return tensor

    @property
    def is_away(self) -> bool:
        """Whether the memory has its tensors' value, all of them are blanks, and no pending op uses it."""
        return bool(self.blanks) and self.real is None and not (self.segment or self.is_lost)

    @property
    def is_lost(self) -> bool:
        return self.contents.is_lost

    def is_filled_by(self, tensor: torch.Tensor) -> bool:
        """Whether the contents are just this tensor's value, which for a view they may not be."""
        return Geometry.of(tensor) == self.geometry and not (tensor.is_conj() or tensor.is_neg())

    def hide(self, aliases: Iterable[Any], adopted: Contents | None) -> bool:
        """Make blanks of the tensors on an exposed storage, if these are all. Return whether they were.

        The contents that the memory was `adopted` with may hold an alias of our own.
        """
        storage = self.real
        stored = filter(tensors.has_storage, aliases)
        found = {id(alias): alias for alias in stored if storage_of(alias) is storage}
        own = adopted is not None and adopted.host is not None and storage_of(adopted.host) is storage
        found.pop(id(adopted and adopted.host), None)
        if not found or len(found) + own != tensors.count_tensors_on(storage):
            return False
        self.anchor = None if storage.resizable() or self.device.type == "cuda" else storage
        self.real = storage.memory = None
        hidden = [*self.storages(), placeholder_tensors.make_blanks(list(found.values()), storage.nbytes())]
        self.blanks, storage.blanks = list(map(weakref.ref, hidden)), []
        for blank in hidden:
            blank.memory, blank.home = self, None
        return True

    def value(self) -> Contents:
        """Return the contents, after computing them if they are pending."""
        contents = self.segment.read(self) if self.segment and self.contents is PENDING else self.contents
        require_verdicts()
        return contents

    def go_home(self) -> None:
        """Give the value back to PyTorch. If that fails for want of memory, it stays where it is."""
        contents, failure = self.value(), None
        if not self.storages():  # Computing it has taken it home.
            return
        try:
            value = contents.fetch(self.device).to(self.device)
        except ProgramFailedError as error:
            filler = torch.nan if self.geometry.dtype.is_floating_point else 0
            value, failure = torch.tensor(filler).expand(self.geometry.shape), error
        home = self._storage_for(value) if self.real is None else self.real
        if self.segment:
            self.segment.release(self)
        if storage_of(value) is not home:
            pytorch.tensor_on(home, *self.geometry).copy_(value)
        self.leave_in(home)
        if failure:
            raise HlopassError(
                "the value of this tensor was lost in a step that failed on the devices",
                notes=[failure.message, "the tensor now holds NaNs; load a checkpoint"],
            )

    def leave_in(self, home: torch.UntypedStorage) -> None:
        """End the memory, whose value is in this real storage."""
        home.blanks = self.blanks
        for storage in self.storages():
            storage.home, storage.memory = None if storage is home else home, None
        self.blanks, self.real = [], None

    def _storage_for(self, value: torch.Tensor) -> torch.UntypedStorage:
        """Return the storage that a value goes home to. That is its own if it lies rightly there."""
        nbytes = self.storages()[0].nbytes()
        if self.anchor is not None:
            return self.anchor
        if Geometry.of(value) == self.geometry and storage_of(value).nbytes() == nbytes:
            return storage_of(value)
        return torch.UntypedStorage(nbytes, device=self.device)


def _fills(geometry: Geometry, storage: torch.UntypedStorage) -> bool:
    return geometry.nbytes == storage.nbytes() and not geometry.offset and geometry.is_dense


def new_tensor(layout: Layout, contents: Contents) -> tuple[Any, TensorMemory]:
    """Return a blank, and the new memory that it fills."""
    (shape, dtype, strides, _), device, nbytes = layout
    tensor, storage = placeholder_tensors.new_blank(shape, strides, dtype, device, nbytes)
    storage.memory = memory = TensorMemory(layout, contents, [weakref.ref(storage)])
    return tensor, memory


def new_blank(geometry: Geometry, device: torch.device, contents: Contents) -> torch.Tensor:
    """Return a blank of this geometry, whose value is these contents."""
    return new_tensor(Layout.of(geometry, device), contents)[0]


def memory_of(tensor: torch.Tensor) -> TensorMemory | None:
    """Return the memory that has a tensor's value, or None for an ordinary tensor."""
    return getattr(storage_of(tensor), "memory", None) if tensors.has_storage(tensor) else None


def bring_home(tensor: torch.Tensor) -> None:
    """Make a tensor an ordinary one, with its current value."""
    if memory_of(tensor):
        with TURNS.take(), TURNS.lock, plainly():
            if memory := memory_of(tensor):
                memory.go_home()
    if placeholder_tensors.is_blank(tensor):
        storage = storage_of(tensor)
        home = getattr(storage, "home", None)
        placeholder_tensors.move_to(tensor, storage if home is None else home)


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor with the same value and geometry, to be read. The value stays where it is."""
    with TURNS.take(), TURNS.lock, plainly():
        if not (memory := memory_of(tensor)):
            bring_home(tensor)
            return tensor
        value = memory.value().fetch(memory.device).to(memory.device)
        if Geometry.of(value) != memory.geometry:
            storage = torch.UntypedStorage(memory.layout.nbytes, device=value.device)
            value = pytorch.tensor_on(storage, *memory.geometry).copy_(value)
        alias = tensor.data
        placeholder_tensors.move_to(alias, storage_of(value))
        return alias


def send_away(tensor: torch.Tensor) -> TensorMemory | None:
    """Return a memory that is away for a tensor, unless it has other aliases. Call it `plainly`."""
    if not (memory := memory_of(tensor)):
        bring_home(tensor)
        memory = TensorMemory.adopt(tensor, is_copied=False)
        if not memory.hide([tensor], memory.contents):
            memory.leave_in(storage_of(tensor))
    return memory if memory.is_away else None


def bring_all_home() -> None:
    """Bring home each tensor that has a value, in an order that is the same for all processes of a job."""
    away = [(memory_of(tensor), tensor) for tensor in live_tensors() if placeholder_tensors.is_blank(tensor)]
    for memory, tensor in sorted(away, key=lambda pair: pair[0].contents.label if pair[0] else ""):
        if hasattr(storage_of(tensor), "memory") and not (memory and memory.is_lost):
            bring_home(tensor)


def live_tensors() -> list[Any]:
    """Return every tensor that the user may have. It takes a tenth of a second, and is a last resort."""
    return [tensor for tensor in tensors.all_tensors() if "is_spare" not in vars(tensor)]
