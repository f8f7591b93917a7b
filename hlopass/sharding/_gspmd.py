"""Reads GSPMD's notation, as in `{devices=[2,1,4]<=[8] last_tile_dim_replicate}`.

HLO writes a sharding on a named mesh in the same place, as in `{mesh['data'=2], [{'data'}, {?}]}`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hlopass.errors import HlopassError
from hlopass.sharding._mesh import Axis, Mesh, check_device_count
from hlopass.sharding._model import Dim, Sharding
from hlopass.sharding._scanner import Scanner
from hlopass.sharding._shardy import REDUCTIONS, scan_axis, scan_dim, scan_mesh_axes
from hlopass.support import MAX_NESTING

_SUBGROUP_KINDS = ("manual", "unreduced", "replicated")
MESH_KEYWORDS = ("mesh", "maximal_mesh", "single_device")
_AXIS_SETS = ("replicated", "unreduced", "manual")


def parse_gspmd(text: str) -> Sharding | tuple[Sharding, ...]:
    """Read a sharding in GSPMD's notation. A tuple gives its leaves, in order."""
    scanner = Scanner(text)
    sharding = _sharding(scanner, 0)
    scanner.expect_end()
    return sharding


def _sharding(scanner: Scanner, depth: int) -> Sharding | tuple[Sharding, ...]:
    if depth > MAX_NESTING:
        raise HlopassError(f"tuples are nested deeper than the limit of {MAX_NESTING}")
    scanner.expect("{")
    if scanner.peek() not in ("{", "}"):
        return _leaf(scanner)
    leaves: list[Sharding] = []
    while not scanner.accept("}"):
        if leaves:
            scanner.expect(",")
        element = _sharding(scanner, depth + 1)
        leaves += element if isinstance(element, tuple) else [element]
    return tuple(leaves)


def _leaf(scanner: Scanner) -> Sharding:
    if scanner.peek() in MESH_KEYWORDS:
        return _named_leaf(scanner)
    fields: dict[str, Any] = {}
    while not scanner.accept("}"):  # XLA's parser takes the fields in any order.
        if (name := scanner.peek()) in fields or name not in _FIELDS:
            scanner.fail("'}'" if fields else "replicated, manual, unknown, maximal or devices")
        scanner.expect(name)
        fields[name] = _FIELDS[name](scanner)
    # `shard_like` is only a hint, and its groups are not those of `shard_as`.
    return replace(_of_kind(fields), group=fields.get("shard_as"))


def _of_kind(fields: Mapping[str, Any]) -> Sharding:
    kinds = [kind for kind in (*_PLAIN_KINDS, "maximal", "devices") if kind in fields]
    if len(kinds) != 1:
        raise HlopassError("expected one of replicated, manual, unknown, unreduced, maximal and devices")
    [kind] = kinds
    allowed = {"maximal": ["device"], "devices": ["last_tile_dim_replicate", "last_tile_dims"]}.get(kind, [])
    for name in fields.keys() - {kind, *allowed, "metadata", "shard_as", "shard_like"}:
        raise HlopassError(f"{name} does not go with {kind}")
    if kind == "devices":
        subgroups = ["replicated"] if "last_tile_dim_replicate" in fields else []
        tiles, devices = fields[kind]
        return _tiled(tiles, devices, fields.get("last_tile_dims", []) + subgroups)
    if kind == "maximal" and "device" not in fields:
        raise HlopassError("expected 'device' after maximal")
    return Sharding(Mesh((), [fields["device"]])) if kind == "maximal" else _PLAIN_KINDS[kind]


def _device(scanner: Scanner) -> int:
    scanner.expect("=")
    return scanner.integer()


def _tile_assignment(scanner: Scanner) -> tuple[list[int], list[int]]:
    scanner.expect("=")
    tiles = scanner.items("[", scanner.integer, "]")
    if not tiles or 0 in tiles:
        raise HlopassError("every dimension needs at least one tile")
    check_device_count(math.prod(tiles))
    return tiles, _iota_devices(scanner, math.prod(tiles)) if scanner.accept("<=") else _device_list(scanner)


def _subgroup_kinds(scanner: Scanner) -> list[str]:
    scanner.expect("=")
    return scanner.items("{", lambda: scanner.choice(_SUBGROUP_KINDS), "}")


def _tiled(tiles: list[int], devices: list[int], kinds: list[str]) -> Sharding:
    rank = len(tiles) - len(kinds)
    if rank < 0:
        raise HlopassError(f"{len(kinds)} subgroup dimensions are named, but there are only {len(tiles)}")
    mesh = Mesh([(f"d{index}", size) for index, size in enumerate(tiles)], devices)
    mesh.require_no_device_missing()
    axes = [(axis,) if size > 1 else () for axis, size in zip(mesh.whole_axes, tiles)]

    def subgroup(wanted: str) -> tuple[Axis, ...]:
        return tuple(axis for kind, of_kind in zip(kinds, axes[rank:]) if kind == wanted for axis in of_kind)

    return Sharding(
        mesh, tuple(map(Dim, axes[:rank])), manual=subgroup("manual"), unreduced=subgroup("unreduced")
    )


def _device_list(scanner: Scanner) -> list[int]:
    devices = [scanner.integer()]
    while scanner.accept(","):
        devices.append(scanner.integer())
    return devices


def with_open_dims(sharding: Sharding, backend_config: str) -> Sharding:
    """Apply a constraint's `unspecified_dims=[0,2]`."""
    if not backend_config:
        return sharding
    scanner = Scanner(backend_config)
    scanner.expect("unspecified_dims", "=")
    opened = scanner.items("[", scanner.integer, "]")
    scanner.expect_end()
    if sharding.fully_manual or sharding.mesh.is_maximal:
        return sharding
    if any(index >= len(sharding.dims) for index in opened):
        raise HlopassError(f"{backend_config} is out of range for rank {len(sharding.dims)}")
    dims = (dim._replace(is_open=True) if index in opened else dim for index, dim in enumerate(sharding.dims))
    return replace(sharding, dims=tuple(dims))


def _named_leaf(scanner: Scanner) -> Sharding:
    """Read from the mesh's keyword to the sharding's closing brace."""
    fields: dict[str, Any] = {"mesh": _mesh(scanner)}
    while scanner.accept(","):
        if scanner.peek() == "[":
            fields["dims"] = tuple(scanner.items("[", lambda: scan_dim(scanner), "]"))
        elif (name := scanner.choice((*_AXIS_SETS, "device_ids", "metadata"))) == "metadata":
            _skip_metadata(scanner)
        elif name == "device_ids":
            fields["mesh"] = _in_order(scanner, fields["mesh"])
        else:
            fields |= _axis_set(scanner, name, fields["mesh"])
    scanner.expect("}")
    return Sharding(**fields, _any_rank=not fields.get("dims"))


def _mesh(scanner: Scanner) -> Mesh:
    if scanner.take() == "mesh":
        return Mesh(scan_mesh_axes(scanner))
    scanner.expect("[", "device_id")
    device = _device(scanner)
    scanner.expect("]")
    return Mesh((), [device])


def _in_order(scanner: Scanner, mesh: Mesh) -> Mesh:
    scanner.expect("=", "(")
    if scanner.peek() == "[":
        devices = _iota_devices(scanner, mesh.size)
        scanner.expect(")")
        return Mesh(mesh.axes, devices)
    return Mesh(mesh.axes, scanner.items("", scanner.integer, ")"))


def _axis_set(scanner: Scanner, name: str, mesh: Mesh) -> dict[str, Any]:
    """Read one set of axes, as fields of a `Sharding`.

    A set that lists no axes has all of them. For `replicated`, that says no more than closed dimensions do.
    """
    has_value = scanner.accept("=")
    fields: dict[str, Any] = {}
    if name == "unreduced" and has_value and scanner.peek() in REDUCTIONS:
        fields["reduction"] = scanner.take()
    if has_value and (scanner.peek() == "{" or not fields):
        return fields | {name: tuple(scanner.items("{", lambda: scan_axis(scanner), "}"))}
    return fields | ({} if name == "replicated" else {name: mesh.whole_axes})


def _skip_metadata(scanner: Scanner) -> None:
    scanner.expect("=", "{")
    depth = 1
    while depth:
        depth += {"{": 1, "}": -1}.get(scanner.take(), 0)


def _iota_devices(scanner: Scanner, count: int) -> list[int]:
    """Read a device order that is written as `[2,4]T(1,0)`."""
    shape = scanner.items("[", scanner.integer, "]")
    check_device_count(math.prod(shape))
    if math.prod(shape) != count:
        raise HlopassError(f"the iota has {math.prod(shape)} devices where {count} are needed")
    order = scanner.items("(", scanner.integer, ")") if scanner.accept("T") else list(range(len(shape)))
    if sorted(order) != list(range(len(shape))):
        listed = ",".join(map(str, order))
        raise HlopassError(f"the iota order T({listed}) is not a permutation of its {len(shape)} dimensions")
    wide = [dimension for dimension, size in enumerate(shape) if size > 1]  # NumPy allows only 64.
    grid = np.arange(count).reshape([shape[dimension] for dimension in wide])
    turned = grid.transpose([wide.index(dimension) for dimension in order if dimension in wide])
    devices: list[int] = turned.ravel().tolist()
    return devices


_PLAIN_KINDS = {
    "replicated": Sharding(),
    "manual": Sharding(fully_manual=True),
    "unknown": Sharding(unknown=True),
    "unreduced": Sharding(fully_unreduced=True),
}
_FIELDS: dict[str, Callable[[Scanner], Any]] = {
    **dict.fromkeys((*_PLAIN_KINDS, "maximal", "last_tile_dim_replicate"), lambda _: True),
    "device": _device,
    "devices": _tile_assignment,
    "last_tile_dims": _subgroup_kinds,
    "metadata": _skip_metadata,
    "shard_as": Scanner.integer,
    "shard_like": Scanner.integer,
}
