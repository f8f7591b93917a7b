"""The module inside a serialized `jax.export.Exported`.

Only fields that every version of the schema has are read, so this needs no jax and also opens files that
JAX's own reader refuses as expired.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import flatbuffers

# Offsets into the vtable of JAX's `Exported` table.
_IN_TREE, _PLATFORMS, _MODULE, _KEPT_ARGUMENTS = 8, 22, 30, 34
# And of its `PyTreeDef` table.
_TREE_KIND, _TREE_CHILDREN = 4, 6
_LEAF = 0


class CallingConvention(NamedTuple):
    """How the exported function's arguments relate to those of the module's entry."""

    argument_count: int
    kept_arguments: tuple[int, ...]
    platforms: tuple[str, ...]


def read_exported(data: bytes) -> tuple[bytes, CallingConvention] | None:
    """The portable artifact and its calling convention, or None if `data` is not a whole export."""
    try:
        table = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
        start, size = _vector(table, _MODULE)
        if not size or start + size > len(data):
            return None
        kept_start, kept_count = _vector(table, _KEPT_ARGUMENTS)
        names_start, name_count = _vector(table, _PLATFORMS)
        convention = CallingConvention(
            _count_leaves(data, table.Indirect(table.Pos + table.Offset(_IN_TREE))),
            struct.unpack_from(f"<{kept_count}H", data, kept_start),
            tuple(table.String(names_start + 4 * index).decode() for index in range(name_count)),
        )
    except (struct.error, TypeError, ValueError, RecursionError):
        return None
    return data[start : start + size], convention


def _vector(table: flatbuffers.Table, field: int) -> tuple[int, int]:
    offset = table.Offset(field)
    return (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)


def _count_leaves(data: bytes, position: int) -> int:
    tree = flatbuffers.Table(data, position)
    if tree.GetSlot(_TREE_KIND, _LEAF, flatbuffers.number_types.Int8Flags) == _LEAF:
        return 1
    start, count = _vector(tree, _TREE_CHILDREN)
    return sum(_count_leaves(data, tree.Indirect(start + 4 * index)) for index in range(count))
