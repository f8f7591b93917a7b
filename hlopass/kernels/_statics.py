"""A key for a static argument that changes exactly when its value does."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import struct
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from hlopass.errors import HlopassError

_EXACT_TYPES = frozenset({bool, int, str, bytes, types.NoneType, types.EllipsisType, range})
_pack_float = struct.Struct("d").pack


def static_key(value: Any) -> Hashable:
    """Return a key that tells 1, 1.0, True and the zeros apart, sees into mutables, and holds no function."""
    kind: Any = type(value)
    if kind in _EXACT_TYPES:
        return kind, value
    if kind is float:
        return kind, _pack_float(value)
    if kind is complex:
        return kind, _pack_float(value.real), _pack_float(value.imag)
    if isinstance(value, enum.Enum | type | np.dtype | types.ModuleType):
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(static_key, value)
    if isinstance(value, Mapping):
        return kind, *((static_key(key), static_key(entry)) for key, entry in value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(static_key, value))
    if isinstance(value, slice):
        return kind, static_key((value.start, value.stop, value.step))
    if hasattr(value, "__array__") or kind is bytearray:
        return kind, *_array_key(value)
    if dataclasses.is_dataclass(value):
        return kind, *(static_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    if callable(value):
        return function_key(value)
    if kind.__hash__ not in (None, object.__hash__):
        return kind, value
    # Its identity says nothing about what it holds now, in its slots and in its dict.
    if (state := object.__getstate__(value) or getattr(value, "__dict__", None)) is not None:
        return kind, static_key(state)
    if kind.__hash__ is None:
        raise HlopassError(
            f"a {kind.__name__} cannot be a static argument: there is no telling when it changes"
        )
    return kind, value


def _array_key(value: Any) -> tuple[Hashable, ...]:
    if "key<" in str(getattr(value, "dtype", "")):
        import jax

        return str(value.dtype), *_array_key(jax.random.key_data(value))
    if hasattr(value, "requires_grad"):
        hint = "pass it in a tuple, list or dict, or register its container with torch's pytree"
        raise HlopassError("a tensor cannot be part of a static argument", notes=[hint])
    array = np.asarray(value)
    if array.dtype.hasobject:
        return array.shape, static_key(array.ravel().tolist())
    return (
        array.dtype,
        array.shape,
        getattr(value, "weak_type", False),
        hashlib.sha256(array.tobytes()).digest(),
    )


def function_key(function: Any) -> Hashable:
    """Return a function's identity. A partial or a bound method is made at each mention, so use its parts."""
    if isinstance(function, functools.partial):
        return function_key(function.func), static_key(function.args), static_key(function.keywords)
    if isinstance(function, types.MethodType):
        return function_key(function.__func__), _Identity(function.__self__)
    return _Identity(function)


class _Identity:
    """Equal to another for the same object, for as long as that lives."""

    __slots__ = ("_get", "_id")

    def __init__(self, referent: Any) -> None:
        self._id = id(referent)
        try:
            self._get: Callable[[], Any] = weakref.ref(referent)
        except TypeError:
            self._get = lambda: referent

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Identity) and self._get() is other._get() is not None)
