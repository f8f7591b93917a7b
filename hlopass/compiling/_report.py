"""What the compiler says about an executable. It is plain data, and is stored as JSON."""

from __future__ import annotations

import dataclasses
import types
import typing
from dataclasses import dataclass
from functools import cache
from typing import Any

from hlopass.ir import MemoryKind
from hlopass.sharding import Mesh, Sharding, parse

# This stands for the dtype of a buffer that is a token.
TOKEN = "token"


@dataclass(frozen=True)
class Buffer:
    """An argument or a result of an executable: its `name`, `shape`, `dtype` and `memory_kind`.

    `type` has the dtype and the shape as text. An argument that `is_donated` may be reused for a result.
    """

    name: str | None
    shape: tuple[int, ...]
    dtype: str
    sharding: str = "{replicated}"
    """In GSPMD's notation, over the module's device ids."""
    memory_kind: str = "device"
    is_donated: bool = False
    stacked_from: tuple[int, ...] | None = None
    """The arguments or results, as numbered before `roll-layers`, that lie along dimension 0."""

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Memory:
    """The bytes on each device of `arguments`, `outputs`, `temporaries` and `code`, and its `capacity`.

    `host` is what the program keeps in the host's memory.
    """

    arguments: int
    outputs: int
    aliased: int
    """The part of `outputs` that reuses donated arguments."""
    temporaries: int
    code: int
    host: int
    capacity: int | None
    peak: int | None = None
    """The compiler's own figure for all of it, which only the TPU compiler gives."""

    @property
    def total(self) -> int:
        """It is the peak where that is known. The sum of the parts counts some bytes twice."""
        return self.peak or self.arguments + self.outputs - self.aliased + self.temporaries + self.code


@dataclass(frozen=True)
class CollectiveCount:
    """The `count` of instructions of a `kind`, and the `bytes` they give each device. A loop counts once."""

    kind: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Report:
    """What a compile says about its executable. `to_json()` gives what `hlopass compile --json` prints.

    It is for `num_devices` of a `device_kind` in a `target` with its `slices`, on a `mesh` in the order
    `mesh_device_ids`. `hash` is the module's. XLA, at the versions in `compiler`, took `compile_seconds` with
    a `partitioner` and `options`, and counts `flops`, `memory` and `collectives` for one device. `arguments`
    and `results` are the signature.
    """

    target: str
    slices: int
    device_kind: str
    num_devices: int
    device_assignment: tuple[int, ...]
    """The target's id of each of the module's devices."""
    mesh: dict[str, int]
    mesh_device_ids: tuple[int, ...] | None
    hash: str
    cache: str
    """`hit`, `miss` or `off`."""
    partitioner: str
    compiler: dict[str, str]
    options: dict[str, bool | int | float | str]
    compile_seconds: float
    flops: float | None
    memory: Memory
    collectives: tuple[CollectiveCount, ...]
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    avoided_faults: tuple[str, ...] | None = None
    """The names of the faults of XLA's that the compile worked round. An older file does not say."""
    ranks: int | None = None
    """For the module of one rank, how many there are. Each argument and result has a row for each."""

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = to_json(self)
        data["memory"]["total"] = self.memory.total
        return data

    def sharding_of(self, buffer: Buffer) -> Sharding:
        """The buffer's sharding, on the module's mesh if that can express it."""
        sharding = parse(buffer.sharding).with_rank(len(buffer.shape))
        placed = sharding.try_on(Mesh(self.mesh, self.mesh_device_ids)) if self.mesh else None
        return dataclasses.replace(placed or sharding, memory_kind=MemoryKind.parse(buffer.memory_kind))


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: to_json(field) for name, field in vars(value).items()}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


_type_hints = cache(typing.get_type_hints)


def from_json(kind: Any, data: Any) -> Any:
    """Return the value of this type. Raise ValueError if `data` has another; unknown keys are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return from_json(type(data) if type(data) in arguments else arguments[0], data)
    if origin is tuple and isinstance(data, list):
        return tuple(from_json(arguments[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: from_json(arguments[1], item) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return kind(**{name: from_json(hint, data.get(name)) for name, hint in _type_hints(kind).items()})
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"a {type(data).__name__} stands where a {getattr(kind, '__name__', kind)} belongs")
