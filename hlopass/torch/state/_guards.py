"""Records the Python values that a trace has baked in, so that a change to one is noticed.

Those are the attributes that the function read of any `nn.Module`, hooks among them, and the tensors that it
read and that are no inputs.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import TensorWeakRef

from hlopass.compat import pytorch, tensors
from hlopass.kernels import function_key, static_key
from hlopass.runtime import from_torch

_ATOMS = frozenset({bool, int, str, bytes, type(None), torch.dtype, torch.device})
_DEEPEST = 6
_LARGEST_COMPARED = 4096
# The tensors in the first two are state, or else constants. The last is read to reach any other attribute.
_UNGUARDED = frozenset({"_parameters", "_buffers", "__dict__"})


def _summary(value: Any, known: dict[int, Hashable], depth: int = 0) -> Hashable:
    """Return a key that changes with the value, and keeps no tensor, module or function alive.

    `known` has the objects that were met before, such as a configuration that all layers share.
    """
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float | complex | np.generic | np.ndarray):
        return static_key(value)
    if depth < _DEEPEST and isinstance(value, tuple | list | dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return kind, *[_summary(each, known, depth + 1) for each in items]
    if isinstance(value, torch.Tensor):
        return id(value)
    is_opaque = callable(value) or isinstance(value, logging.Logger | type(torch) | torch.optim.Optimizer)
    if is_opaque or depth >= _DEEPEST or not hasattr(value, "__dict__"):
        return function_key(value)
    if id(value) not in known:
        known[id(value)] = None  # It may refer to itself.
        known[id(value)] = kind, _summary(vars(value), known, 1)
    return known[id(value)]


def _contents(tensor: Any) -> Hashable:
    """A small tensor is compared by value, since a change through `.data` leaves its version as it is."""
    if tensor.is_meta:
        return None
    if tensor.is_inference() or tensor.numel() <= _LARGEST_COMPARED:
        return tensor.shape, from_torch(tensor).tobytes()
    return pytorch.version_of(tensor), tensor.data_ptr()


class _ModuleGuard(NamedTuple):
    module: weakref.ref[Any]
    present: dict[str, Hashable]
    absent: set[str]
    """The names that the instance lacked, such as those of its class's methods."""

    def note(self, name: str, attributes: Mapping[str, Any], known: dict[int, Hashable]) -> None:
        if name not in attributes:
            self.absent.add(name)
        elif name not in self.present:
            self.present[name] = _summary(attributes[name], known)


class Guards:
    def __init__(self) -> None:
        self._modules: list[_ModuleGuard] = []
        self._constants: list[tuple[TensorWeakRef, Hashable]] = []

    def change(self) -> str | None:
        """Name something that is no longer as the trace found it, if anything is."""
        known: dict[int, Hashable] = {}
        for reference, present, absent in self._modules:
            if (module := reference()) is None:
                return "a module"
            attributes = vars(module)
            for name, summary in present.items():
                if name not in attributes or _summary(attributes[name], known) != summary:
                    return f"{type(module).__name__}.{name}"
            if not attributes.keys().isdisjoint(absent):
                return f"{type(module).__name__}.{min(attributes.keys() & absent)}"
        for constant, contents in self._constants:
            if (tensor := constant()) is None or _contents(tensor) != contents:
                return "a tensor that is no input"
        return None

    def renewed(self) -> Guards:
        """Return guards on the same things, as those are now."""
        guards, known = Guards(), dict[int, Hashable]()
        for reference, present, absent in self._modules:
            guards._modules.append(guard := _ModuleGuard(reference, {}, set()))
            for name in (*present, *absent):
                guard.note(name, vars(reference()), known)
        guards._constants = [(each, _contents(each())) for each, _ in self._constants]
        return guards

    def forget_temporaries(self) -> None:
        """What the function made by itself is gone once it has returned."""
        self._modules = [each for each in self._modules if each.module() is not None]
        self._constants = [each for each in self._constants if each[0]() is not None]

    def note_constants(self, values: Iterable[Any]) -> None:
        with tensors.as_plain():
            self._constants += [(TensorWeakRef(each), _contents(each)) for each in values]

    @contextmanager
    def recording(self, modules: Iterable[Any]) -> Iterator[None]:
        """Note each attribute that this thread reads of a module, with the value from before the block."""
        thread, plainly, known = threading.get_ident(), object.__getattribute__, dict[int, Hashable]()
        seen: dict[int, tuple[_ModuleGuard, dict[str, Any]]] = {}

        def read(module: Any, name: str) -> Any:
            if threading.get_ident() == thread:
                if id(module) not in seen or seen[id(module)][0].module() is not module:
                    self._modules.append(guard := _ModuleGuard(weakref.ref(module), {}, set()))
                    seen[id(module)] = guard, dict(plainly(module, "__dict__"))
                    guard.note(pytorch.CHILDREN, seen[id(module)][1], known)
                if name not in _UNGUARDED:
                    guard, attributes = seen[id(module)]
                    guard.note(name, attributes, known)
            return plainly(module, name)

        for module in modules:
            read(module, "__dict__")
        try:
            torch.nn.Module.__getattribute__ = read
            yield
        finally:
            del torch.nn.Module.__getattribute__
