"""One value, and the places that have a copy of it: PyTorch's memory, XLA's devices, or both."""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hlopass.compat.forks import inherited_jax
from hlopass.errors import HlopassError
from hlopass.ir import MemoryKind
from hlopass.runtime.devices import Unread, as_tensor_on, is_readable_here, layers_of, others_arrive
from hlopass.support import replacing_value

_PATIENCE_SECONDS = 30
_ALL_PROCESSES_ASK: ContextVar[bool] = ContextVar("all_processes_ask", default=False)


class ProgramFailedError(HlopassError):
    """An array has no value, since its program failed, or consumed it and then failed."""


class Residence(enum.Enum):
    """Where a value is. "Host" means PyTorch's own memory, which for a CUDA tensor is on the card.

    | From | By | To |
    |---|---|---|
    | `HOST` | `keep` | `BOTH` |
    | `DEVICES` | `fetch` | `BOTH` |
    | `BOTH` | `free_host` | `DEVICES` |
    | `DEVICES`, `BOTH` | `lose` | `LOST` |
    """

    PENDING = enum.auto()
    """Recorded ops will compute it. Nothing leaves this state: the tensor then gets new contents."""
    HOST = enum.auto()
    BOTH = enum.auto()
    DEVICES = enum.auto()
    LOST = enum.auto()
    """The step that should have computed it failed."""


class Stack:
    """An array whose rows are the values of several tensors, as a loop over layers takes them."""

    def __init__(self, array: Any) -> None:
        self.array = array
        """It is None once the stack has been taken apart."""
        self._rows: list[Any] = []

    def take(self, row: int) -> Any:
        """Return one row as an array of its own. The first call takes the stack apart, on the devices."""
        if self.array is not None:
            self._rows, self.array = layers_of(self.array), None
        taken, self._rows[row] = self._rows[row], None
        return taken


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Contents:
    """A value that never changes. Only its copies come and go, and with none it is lost."""

    host: Any = None
    """The value as an ordinary tensor."""
    array: Any = None
    """The value on the devices, a NumPy array that is cheap to put there, or an `Unread` one."""
    stack: Stack | None = None
    row: int = 0
    """Where the value is on the devices, in place of `array`."""
    label: str = ""
    """The name by which all processes of a job know the value."""
    suited_slot: Any = None
    """The slot of an executable that takes `array` as it is. A weight that is only read keeps suiting it."""

    @property
    def residence(self) -> Residence:
        if self.array is not None or self.stack is not None:
            return Residence.DEVICES if self.host is None else Residence.BOTH
        if self.host is not None:
            return Residence.HOST
        return Residence.PENDING if self is PENDING else Residence.LOST

    @property
    def is_lost(self) -> bool:
        """Whether the residence is `LOST`. A repeated call asks this of every weight."""
        return self.array is None and self.residence is Residence.LOST

    @property
    def is_readable_here(self) -> bool:
        """Whether this process can read all of the value without the others."""
        array = self.array if self.stack is None else self.stack.array
        if array is None and self.stack is not None:
            array = self.unstacked()
        return self.host is not None or array is None or is_readable_here(array)

    @property
    def is_new_to_devices(self) -> bool:
        return self.residence is Residence.HOST

    @property
    def is_offloaded(self) -> bool:
        """Whether XLA has the value in the host's pinned memory, so that it takes none of a device's."""
        return isinstance(self.array, jax.Array) and self.array.sharding.memory_kind == MemoryKind.PINNED_HOST

    def unstacked(self) -> Any:
        """Return the value's own array, or its tensor if it is only on the host."""
        if self.stack is not None:
            self.array, self.stack = self.stack.take(self.row), None
        if self.array is None and self.host is None:
            raise _no_value()
        return self.host if self.array is None else self.array

    def locate(self) -> tuple[Any, int | None]:
        """Return the computed array that has the value, if any, and the value's row if that is a stack."""
        is_stacked = self.stack is not None and self.stack.array is not None
        if not is_stacked:
            self.unstacked()
        self._require_computed()
        return (self.stack.array, self.row) if self.stack else (self.array, None)

    def place(self, slot: Any, *, is_donated: bool) -> Any:
        """Return the value as an executable's slot takes it, and keep that copy for the next call."""
        if slot is self.suited_slot:
            return self.array
        value = self.unstacked()
        # A CPU device would share the host's memory, which eager code may change while the program runs.
        must_copy = self.array is None or (is_donated and type(value) is np.ndarray)
        # Loading waits, so the host holds one unread value at a time.
        placed = slot.load(value) if must_copy or isinstance(value, Unread) else slot.place(value)
        if placed is not value and not slot.is_padded:
            self.keep(array=placed)
        self.suited_slot = slot if placed is self.array else None
        return placed

    def keep(self, *, array: Any = None, stack: Stack | None = None, row: int = 0) -> None:
        """Note where the value now is on the devices."""
        self.array, self.stack, self.row, self.suited_slot = array, stack, row, None

    def free_host(self) -> None:
        if self.residence is Residence.BOTH:
            self.host = None

    def lose(self) -> None:
        self.host = self.array = self.stack = self.suited_slot = None

    def fetch(self, device: Any) -> Any:
        """Return the value as an ordinary tensor, which must not be changed. A failure loses nothing."""
        if self.residence is Residence.LOST:
            raise _no_value()
        if self.residence is Residence.DEVICES:
            self._require_computed()
            self._require_readable()
            self.host = as_tensor_on(device, self.unstacked())
        return self.host

    def _require_computed(self) -> None:
        if inherited_jax():
            raise HlopassError(
                "a forked process cannot read a tensor whose value is on the devices",
                notes=["call sync() before the fork"],
            )
        try:
            jax.block_until_ready(self.array if self.stack is None else self.stack.array)
        except RuntimeError as error:
            raise ProgramFailedError(str(error)) from None

    def _require_readable(self) -> None:
        is_agreed = _ALL_PROCESSES_ASK.get() or self.is_readable_here
        if not (is_agreed or others_arrive(f"{self.label} {self.row}", _PATIENCE_SECONDS)):
            raise HlopassError(
                "a tensor that is sharded over several processes is read by only some of them",
                notes=["call sync() in every process first"],
            )


PENDING, LOST = Contents(), Contents()


def _no_value() -> HlopassError:
    return HlopassError(
        "this tensor comes from an export or a failed call, and has no value outside that trace",
        notes=["return it from the function, or keep it in a buffer of the state"],
    )


def all_processes_asking() -> AbstractContextManager[None]:
    """Within it, every process of a job is known to fetch the same values, so none waits for the others."""
    return replacing_value(_ALL_PROCESSES_ASK, True)
