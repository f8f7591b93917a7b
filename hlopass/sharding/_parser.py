"""Reads a sharding in either notation.

A serialized `OpSharding` is first spelled as text, so that one parser checks both. XLA's own can crash on it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache

from hlopass.errors import HlopassError, abridged
from hlopass.sharding._gspmd import MESH_KEYWORDS, parse_gspmd
from hlopass.sharding._gspmd_text import commas
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._shardy import REDUCTIONS, parse_shardy
from hlopass.support import MAX_NESTING, Message

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_NAMED_LEAF = re.compile(rf"{{\s*(?:{'|'.join(MESH_KEYWORDS)})\s*\[")
# These are the values of `OpSharding.Type`, and then the numbers of the fields, in XLA's xla_data.proto.
_KINDS = ("replicated", "maximal", "tuple", "devices", "manual", "unknown", "unreduced")
_KIND, _TILES, _DEVICES, _ELEMENTS, _LAST_IS_REPLICATED, _SUBGROUPS = 1, 3, 4, 5, 6, 8
_IOTA_SHAPE, _IOTA_ORDER, _IS_GROUPED, _GROUP, _IS_LIKE, _NAMED = 9, 10, 11, 12, 13, 14
_MESH, _DIMS, _REDUCTION = 2, 3, 8
_AXIS_SETS = {"replicated": 4, "unreduced": 5, "manual": 7}


def parse(text: str, meshes: Mapping[str, Mesh] | None = None) -> Sharding:
    """Read one GSPMD or Shardy sharding. `meshes` gives the meaning of Shardy's `@mesh` references."""
    sharding = parse_any(text, meshes or {})
    if isinstance(sharding, tuple):
        raise HlopassError(f"'{abridged(text)}' holds several shardings; use parse_tuple")
    return sharding


def parse_tuple(text: str, meshes: Mapping[str, Mesh] | None = None) -> tuple[Sharding, ...]:
    """Read a GSPMD tuple sharding or Shardy's `sharding_per_value`."""
    sharding = parse_any(text, meshes or {})
    return sharding if isinstance(sharding, tuple) else (sharding,)


def parse_any(text: str, meshes: Mapping[str, Mesh]) -> Sharding | tuple[Sharding, ...]:
    with blaming(text):
        is_shardy = text.lstrip().startswith(("#", "<"))
        return parse_shardy(text, meshes) if is_shardy else parse_gspmd(_as_text(text))


@lru_cache(maxsize=256)
def names_its_mesh(text: str) -> bool:
    """Whether a valid `mhlo.sharding` is really a Shardy sharding, in the spelling that HLO has for one."""
    return _NAMED_LEAF.search(_as_text(text)) is not None


def _as_text(sharding: str) -> str:
    """Return the text, or that of a serialized `OpSharding`. An empty one has every default: replicated."""
    if sharding and not _CONTROL_CHARACTER.search(sharding):
        return sharding
    data = sharding.encode(errors="surrogateescape")
    try:
        return _text(Message(data), 0)
    except (ValueError, IndexError) as error:
        raise HlopassError(f"it is neither text nor a serialized OpSharding: {error}") from None


@contextmanager
def blaming(text: str) -> Iterator[None]:
    try:
        yield
    except HlopassError as error:
        shown = text if text.isprintable() else ascii(text)[1:-1]
        raise HlopassError(f"invalid sharding '{abridged(shown)}': {error.message}") from None


def _text(proto: Message, depth: int) -> str:
    if depth > MAX_NESTING:
        raise HlopassError(f"tuples are nested deeper than the limit of {MAX_NESTING}")
    if _NAMED in proto.numbers:
        return _named_text(proto.message(_NAMED))
    words = [kind := _KINDS[proto.integer(_KIND)]]
    if kind == "tuple":
        return f"{{{', '.join([_text(element, depth + 1) for element in proto.messages(_ELEMENTS)])}}}"
    if kind == "maximal":
        words.append(f"device={proto.integers(_DEVICES)[0]}")
    if kind == "devices":
        iota = _iota_text(proto.integers(_IOTA_SHAPE), proto.integers(_IOTA_ORDER))
        devices = f"<={iota}" if iota else commas(proto.integers(_DEVICES))
        words = [f"devices=[{commas(proto.integers(_TILES))}]{devices}"]
        if subgroups := proto.integers(_SUBGROUPS):
            words.append(f"last_tile_dims={{{commas(_KINDS[subgroup] for subgroup in subgroups)}}}")
        elif proto.integer(_LAST_IS_REPLICATED):
            words.append("last_tile_dim_replicate")
    if proto.integer(_IS_GROUPED):
        words.append(f"shard_{'like' if proto.integer(_IS_LIKE) else 'as'} {proto.integer(_GROUP)}")
    return f"{{{' '.join(words)}}}"


def _named_text(proto: Message) -> str:
    mesh = proto.message(_MESH)
    axes = [(json.dumps(axis.text(1), ensure_ascii=False), axis.integer(2)) for axis in mesh.messages(1)]
    devices = _iota_text(*map(mesh.message(3).integers, (1, 2))) or commas(mesh.integers(2))
    if devices and not axes:
        return f"{{maximal device={devices}}}"

    def axis(reference: Message) -> str:
        name, part = axes[reference.integer(1)][0], reference.message(2)
        return f"{name}:({part.integer(1)}){part.integer(2)}" if part.numbers else name

    def dim(entry: Message) -> str:
        names, is_closed = list(map(axis, entry.messages(1))), entry.integer(2)
        return f"{{{commas(names if is_closed else [*names, '?'])}}}"

    parts = [f"mesh[{commas(f'{name}={size}' for name, size in axes)}]"]
    if devices:
        parts.append(f"device_ids=({devices})")
    parts.append(f"[{commas(map(dim, proto.messages(_DIMS)))}]")
    for name, number in _AXIS_SETS.items():
        if members := commas(map(axis, proto.messages(number))):
            reduction = REDUCTIONS[proto.integer(_REDUCTION)] if name == "unreduced" else ""
            parts.append(f"{name}={reduction}{{{members}}}")
    return f"{{{', '.join(parts)}}}"


def _iota_text(shape: Sequence[int], order: Sequence[int]) -> str:
    return f"[{commas(shape)}]T({commas(order)})" if shape else ""
