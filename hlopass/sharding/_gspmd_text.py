"""Writes GSPMD's notation, in one spelling for equal shardings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from hlopass.errors import HlopassError
from hlopass.sharding._mesh import Integers, digits_of, relabelled

if TYPE_CHECKING:
    from hlopass.sharding._model import Sharding


def to_gspmd(sharding: Sharding | Sequence[Sharding]) -> str:
    """Return the sharding, or a tuple of them, in GSPMD's notation.

    The notation has no place for open dimensions, priorities or the memory kind, so it leaves them out.
    """
    if isinstance(sharding, Sequence):
        return f"{{{', '.join(map(to_gspmd, sharding))}}}"
    if sharding.reduction != "sum":
        raise HlopassError(f"GSPMD cannot express partial results that combine by {sharding.reduction}")
    if sharding.mesh.is_maximal:
        body = f"maximal device={sharding.mesh.devices[0]}"
    elif sharding.is_all_manual:
        body = "manual"
    elif sharding.unknown or sharding.fully_unreduced:
        body = "unknown" if sharding.unknown else "unreduced"
    else:
        body = "replicated" if sharding.is_replicated else _tiled_text(sharding, len(sharding.dims))
    return f"{{{body}}}" if sharding.group is None else f"{{{body} shard_as {sharding.group}}}"


@lru_cache(maxsize=256)
def _tiled_text(sharding: Sharding, _rank: int) -> str:
    """Return the text from `devices=` on. Equal shardings can differ in rank, so the cache is told that."""
    mesh = sharding.mesh
    mesh.require_no_device_missing()
    keys = [mesh.coordinates(dim.axes) for dim in sharding.dims]
    tiles, kinds = list(sharding.tiles), []
    for kind, axes in (("manual", sharding.manual), ("unreduced", sharding.unreduced)):
        if sharding.mesh.size_along(axes) > 1:
            keys.append(relabelled(mesh.coordinates(axes)))
            tiles.append(sharding.mesh.size_along(axes))
            kinds.append(kind)
    if (replicas := mesh.size // math.prod(tiles)) > 1:
        tiles.append(replicas)
        kinds.append("replicated")
    text = f"devices=[{commas(tiles)}]{_devices_text(np.lexsort(keys[::-1]))}"
    if kinds == ["replicated"]:
        return f"{text} last_tile_dim_replicate"
    return f"{text} last_tile_dims={{{', '.join(kinds)}}}" if kinds else text


def _devices_text(devices: Integers) -> str:
    digits = digits_of(devices)
    if digits is None:
        return commas(devices.tolist())
    order = sorted(range(len(digits)), key=lambda index: -digits[index].stride)
    transpose = f"T({commas(order)})" if len(digits) > 1 else ""
    return f"<=[{commas(digit.size for digit in digits)}]{transpose}"


def commas(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def open_dims_text(sharding: Sharding) -> str:
    opened = [index for index, dim in enumerate(sharding.dims) if dim.is_open]
    return f"unspecified_dims=[{commas(opened)}]" if opened else ""
