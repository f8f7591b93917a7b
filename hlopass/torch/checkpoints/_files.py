"""A safetensors file: the length of its header, the header as JSON, and then each tensor in row-major order.

The `safetensors` library writes only whole files from tensors that are all in memory, so it cannot serve.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir import Array, dtype_named
from hlopass.runtime.devices import Unread
from hlopass.support import reporting_os_errors

_BLOCK_BYTES = 8 << 20
CODES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
"""What safetensors calls each of the dtypes that it has."""
_DTYPES = {code: name for name, code in CODES.items()}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000


class Block(NamedTuple):
    """A box of a tensor that is written, read and checked as one."""

    start: Sequence[int]
    shape: Sequence[int]
    checksum: int | None
    """The CRC-32 of its elements in row-major order. A file that hlopass did not write has none."""

    @property
    def box(self) -> tuple[Any, ...]:
        """The index that selects it, which gives an array even from one of no dimensions."""
        return *(slice(first, first + size) for first, size in zip(self.start, self.shape)), ...

    def overlaps(self, shard: tuple[slice, ...]) -> bool:
        return all(
            (other.start or 0) < own.stop and (other.stop is None or own.start < other.stop)
            for own, other in zip(self.box, shard)
        )

    def runs(self, values: Array, whole: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
        """Yield each stretch of its contiguous `values` that is unbroken in a tensor of the shape `whole`.

        With it comes its offset in that tensor, in bytes.
        """
        strides = [math.prod(whole[dim + 1 :]) * values.itemsize for dim in range(len(whole))]
        last_cut = max((dim for dim, size in enumerate(whole) if self.shape[dim] != size), default=0)
        offsets = np.array([sum(first * stride for first, stride in zip(self.start, strides))], np.int64)
        for size, stride in zip(self.shape[:last_cut], strides):
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        return zip(offsets.tolist(), (run.data for run in _bytes_of(values).reshape(len(offsets), -1)))


def split(start: Sequence[int], shape: Sequence[int], itemsize: int) -> Iterator[Block]:
    """Cut a box between its rows, into blocks of a few megabytes."""
    if not shape:
        yield Block(start, shape, None)
    elif math.prod(shape):
        rows = max(1, _BLOCK_BYTES // (math.prod(shape[1:]) * itemsize))
        for row in range(0, shape[0], rows):
            yield Block((start[0] + row, *start[1:]), (min(rows, shape[0] - row), *shape[1:]), None)


def checksum_of(values: Array) -> int:
    return zlib.crc32(_bytes_of(values).data)


def _bytes_of(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def damaged(path: Path, how: str) -> HlopassError:
    return HlopassError(f"the file is damaged: {how}", SourceLocation(str(path)))


class NewFile:
    """The plan of a file, which every process makes alike, and then fills in part."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
        """The widest elements come first, so that all are aligned."""
        entries: dict[str, Any] = {}
        end = 0
        for name, tensor in self.tensors.items():
            span = [end, end := end + tensor.nbytes]
            entries[name] = {"dtype": CODES[dtype_name(tensor)], "shape": tensor.shape, "data_offsets": span}
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        self._header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self._offsets = {
            name: len(self._header) + entry["data_offsets"][0] for name, entry in entries.items()
        }
        self._size = len(self._header) + end
        self.header_checksum = zlib.crc32(self._header)

    def create(self, path: Path) -> None:
        with reporting_os_errors(path, "write"), path.open("xb") as stream:
            stream.write(self._header)
            stream.truncate(self._size)

    def write(self, stream: Any, name: str, parts: Iterable[tuple[Sequence[int], Array]]) -> list[Block]:
        """Write parts of a tensor, each with the index of its first element, and return their blocks."""
        written = []
        for start, part in parts:
            for within in split([0] * part.ndim, part.shape, part.itemsize):
                values = np.asarray(part[within.box], order="C")
                first = [outer + inner for outer, inner in zip(start, within.start)]
                written.append(block := Block(first, list(within.shape), checksum_of(values)))
                for offset, run in block.runs(values, self.tensors[name].shape):
                    stream.seek(self._offsets[name] + offset)
                    stream.write(run)
        return written


class File:
    """An open file. It stays open while any of its tensors is unread, so deleting it loses none of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reporting_os_errors(path, "read"):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)

    def tensors(self, record: Mapping[str, Any] | None) -> dict[str, Stored]:
        """Read the header. `record` is what the index says of the file, if hlopass wrote it."""
        length = int.from_bytes(self._bytes_at(0, _LENGTH_BYTES), "little")
        if length > min(_LONGEST_HEADER, self._status.st_size):
            raise damaged(self.path, "it does not start as safetensors do")
        header = self._bytes_at(0, _LENGTH_BYTES + length)
        if record and zlib.crc32(header) != record["header"]:
            raise damaged(self.path, "its header does not match its checksum")
        found, size = {}, len(header)
        try:
            for name, entry in json.loads(header[_LENGTH_BYTES:]).items():
                if name != "__metadata__":
                    found[name] = self._stored(name, entry, len(header), record)
                    size += entry["data_offsets"][1] - entry["data_offsets"][0]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise damaged(self.path, f"its header cannot be read ({error})") from None
        if size != self._status.st_size:
            raise damaged(self.path, f"it has {self._status.st_size:,} bytes, and should have {size:,}")
        return found

    def _stored(self, name: str, entry: Any, data_start: int, record: Mapping[str, Any] | None) -> Stored:
        if entry["dtype"] not in _DTYPES:
            message = f"'{name}' has the dtype {entry['dtype']}, which hlopass cannot read"
            raise HlopassError(message, SourceLocation(str(self.path)))
        shape, dtype = tuple(entry["shape"]), dtype_named(_DTYPES[entry["dtype"]])
        begin, end = entry["data_offsets"]
        if end - begin != math.prod(shape) * dtype.itemsize or end > self._status.st_size - data_start:
            raise damaged(self.path, f"it is too short for '{name}'")
        if record:
            blocks = [Block(*fields) for fields in record["blocks"][name]]
        else:
            blocks = list(split([0] * len(shape), shape, dtype.itemsize))
        return Stored(self, name, data_start + begin, shape, dtype, dtype, blocks)

    def _bytes_at(self, offset: int, count: int) -> bytearray:
        self.fill(memoryview(found := bytearray(count)), offset)
        return found

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if not (count := os.preadv(self._descriptor, [buffer], offset)):
                raise damaged(self.path, "it is cut short")
            buffer, offset = buffer[count:], offset + count

    def require_unchanged(self) -> None:
        if os.fstat(self._descriptor).st_mtime_ns != self._status.st_mtime_ns:
            raise HlopassError("the file has changed since it was loaded", SourceLocation(str(self.path)))


@dataclass(frozen=True, eq=False)
class Stored(Unread):
    """A tensor in an open file."""

    file: File
    name: str
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    dtype: np.dtype[Any]
    """The one that it is read as."""
    blocks: Sequence[Block]

    def read(self, shards: Collection[tuple[slice, ...]] | None = None) -> Array:
        # Pages of a mapping take no memory until they are written, and are given back as soon as it dies.
        count = math.prod(self.shape)
        pages = mmap.mmap(-1, max(1, count * self.dtype.itemsize), flags=mmap.MAP_PRIVATE)
        whole = np.frombuffer(pages, self.dtype, count).reshape(self.shape)
        for block in self.blocks:
            if shards is None or any(map(block.overlaps, shards)):
                whole[block.box] = self.read_block(block)
        return whole

    def read_block(self, block: Block) -> Array:
        """Return a block's values, once they have been checked."""
        values = np.empty(block.shape, self.stored_dtype)
        with reporting_os_errors(self.file.path, "read"):
            for offset, run in block.runs(values, self.shape):
                self.file.fill(run, self.offset + offset)
        if block.checksum is None:
            self.file.require_unchanged()
        elif checksum_of(values) != block.checksum:
            raise damaged(self.file.path, f"'{self.name}' does not match its checksum")
        return values
