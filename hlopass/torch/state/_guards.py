"""Records the Python values that a trace has baked in, so that a change to one is noticed.

Those are the attributes that the function read of any `nn.Module`, hooks among them, and the tensors that it
read and that are no inputs.
"""

from __future__ import annotations

import functools
import inspect
import logging
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import TensorWeakRef

from hlopass.compat import pytorch, tensors
from hlopass.kernels import function_key, static_key
from hlopass.runtime import from_torch
from hlopass.torch.state._snapshots import Snapshot
from hlopass.torch.state._turns import turn

_ATOMS = frozenset({bool, int, str, bytes, type(None), torch.dtype, torch.device})
_PLAIN = _ATOMS | {float}
_OPAQUE = (type, types.ModuleType, functools.partial, logging.Logger, torch.nn.Module, torch.optim.Optimizer)
_ABSENT = object()
_DEEPEST = 6
_LARGEST_COMPARED = 4096


class _Met(dict[int, Hashable]):
    """The summaries of the objects that were met, such as a configuration that all layers share, by id."""

    def __init__(self) -> None:
        self.containers: list[Any] = []
        """While these hold the same objects, every summary stays the same, but for those of `others`."""
        self.keyed: list[dict[Any, Any]] = []
        """These are the containers whose keys count too."""
        self.others: list[Any] = []
        """These can change within: an array or an object with slots."""


def _summary(value: Any, known: _Met, depth: int = 0) -> Hashable:
    """Return a key that changes with the value, and keeps no tensor, module or function alive."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float | complex | np.generic | np.ndarray):
        known.others += [value] * isinstance(value, np.ndarray)
        return static_key(value)
    if depth < _DEEPEST and isinstance(value, tuple | list | dict | set | frozenset):
        known.containers += [value] * (not isinstance(value, tuple))
        known.keyed += [value] if isinstance(value, dict) else []
        items = value.items() if isinstance(value, dict) else value
        return kind, *[_summary(each, known, depth + 1) for each in items]
    if isinstance(value, torch.Tensor):
        return id(value)
    if depth >= _DEEPEST or isinstance(value, _OPAQUE) or inspect.isroutine(value):
        return function_key(value)
    if id(value) not in known:
        known[id(value)] = None  # It may refer to itself.
        slots = (name for each in kind.__mro__ for name in getattr(each, "__slots__", ()) if name[0] != "_")
        contents = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        known.containers.append(own := getattr(value, "__dict__", {}))
        known.others += [value] * (len(contents) > len(own))
        known[id(value)] = (kind, _summary(contents, known, 1)) if contents else function_key(value)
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
    """The attributes that were read, of the instance or of its class."""
    methods: set[str]
    """The other names that were read. The instance lacked those."""
    written: dict[str, Any]

    def note(self, name: str, attributes: Mapping[str, Any], known: _Met) -> None:
        if name in self.present or name in self.methods or name in self.written:
            return
        value = attributes.get(name, getattr(type(self.module()), name, _ABSENT))
        if name not in attributes and (value is _ABSENT or hasattr(type(value), "__get__")):
            self.methods.add(name)
        else:
            self.present[name] = _summary(value, known)


class Guards:
    def __init__(self) -> None:
        self._modules: list[_ModuleGuard] = []
        self._constants: list[tuple[TensorWeakRef, Hashable]] = []

    def change(self) -> str | None:
        """Name something that is no longer as the trace found it, if anything is."""
        known = _Met()
        for reference, present, methods, _ in self._modules:
            if (module := reference()) is None:
                return "a module"
            attributes = vars(module)
            for name, summary in present.items():
                value = attributes[name] if name in attributes else getattr(type(module), name, _ABSENT)
                if _summary(value, known) != summary:
                    return f"{type(module).__name__}.{name}"
            if not attributes.keys().isdisjoint(methods):
                return f"{type(module).__name__}.{min(attributes.keys() & methods)}"
        return None if self._constants_hold() else "a tensor that is no input"

    def _constants_hold(self) -> bool:
        return all(each() is not None and _contents(each()) == contents for each, contents in self._constants)

    def quick_check(self, also: Iterable[Any]) -> Callable[[], bool]:
        """Return a test that nothing has changed from now on, here or in the containers in `also`.

        It may fail where `change` would find nothing, and it keeps what it compares alive.
        """
        met, inherited = _Met(), dict[tuple[type, str], Any]()
        for reference, present, _, _ in self._modules:
            met.containers.append(attributes := vars(module := reference()))
            for name in present:
                if name not in attributes:
                    inherited[type(module), name] = getattr(type(module), name, _ABSENT)
                _summary(attributes.get(name, inherited.get((type(module), name))), met)
        snapshot, others = Snapshot([*met.containers, *also], met.keyed), list(met.others)
        summary = _summary(others, _Met())
        return lambda: (
            snapshot.is_current()
            and all(getattr(*key, _ABSENT) is value for key, value in inherited.items())
            and _summary(others, _Met()) == summary
            and self._constants_hold()
        )

    def renewed(self) -> Guards:
        """Return guards on the same things, as those are now."""
        guards, known = Guards(), _Met()
        for reference, present, methods, _ in self._modules:
            guards._modules.append(guard := _ModuleGuard(reference, {}, set(), {}))
            for name in (*present, *methods):
                guard.note(name, vars(reference()), known)
        guards._constants = [(each, _contents(each())) for each, _ in self._constants]
        return guards

    def repeat_writes(self) -> None:
        """Set again the plain attributes that the function set, as `model.train()` does."""
        for reference, values in self._writes:
            vars(reference()).update(values)

    @functools.cached_property
    def _writes(self) -> list[tuple[weakref.ref[Any], dict[str, Any]]]:
        return [
            (guard.module, {name: each for name, each in guard.written.items() if type(each) in _PLAIN})
            for guard in self._modules
            if guard.written
        ]

    def forget_temporaries(self) -> None:
        """What the function made by itself is gone once it has returned."""
        self._modules = [each for each in self._modules if each.module() is not None]
        self._constants = [each for each in self._constants if each[0]() is not None]

    def note_constants(self, values: Iterable[Any]) -> None:
        with tensors.as_plain():
            self._constants += [(TensorWeakRef(each), _contents(each)) for each in values]

    @contextmanager
    def recording(self, state: Iterable[Any]) -> Iterator[None]:
        """Note what this thread reads and writes of any module's attributes, with the values from before.

        The modules of the `state` hold stand-ins meanwhile, so any other thread that uses one has to wait.
        """
        thread, known, own = threading.get_ident(), _Met(), {id(each): each for each in state}
        plainly, as_ever = object.__getattribute__, torch.nn.Module.__setattr__
        seen: dict[int, tuple[_ModuleGuard, dict[str, Any]]] = {}

        def guard_of(module: Any) -> tuple[_ModuleGuard, dict[str, Any]]:
            if id(module) not in seen or seen[id(module)][0].module() is not module:
                self._modules.append(guard := _ModuleGuard(weakref.ref(module), {}, set(), {}))
                seen[id(module)] = guard, dict(plainly(module, "__dict__"))
                for name in (pytorch.CHILDREN, *pytorch.TENSOR_TABLES * (id(module) not in own)):
                    guard.note(name, seen[id(module)][1], known)
            return seen[id(module)]

        def read(module: Any, name: str) -> Any:
            if threading.get_ident() == thread:
                guard, attributes = guard_of(module)
                if name != "__dict__" and name not in pytorch.TENSOR_TABLES:
                    guard.note(name, attributes, known)
            elif id(module) in own:
                with turn():
                    pass
            return plainly(module, name)

        def write(module: Any, name: str, value: Any) -> None:
            as_ever(module, name, value)
            if threading.get_ident() == thread and name in plainly(module, "__dict__"):
                guard_of(module)[0].written[name] = value if type(value) in _PLAIN else _ABSENT

        for module in own.values():
            guard_of(module)
        try:
            torch.nn.Module.__getattribute__, torch.nn.Module.__setattr__ = read, write
            yield
        finally:
            del torch.nn.Module.__getattribute__
            torch.nn.Module.__setattr__ = as_ever
