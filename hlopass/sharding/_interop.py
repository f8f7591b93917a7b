"""What the converters to other libraries' shardings have in common."""

from __future__ import annotations

import itertools

from hlopass.errors import HlopassError
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding


def on_whole_axes(sharding: Sharding, library: str) -> Sharding:
    """The sharding on its own mesh, with the axes that it uses only a part of cut into whole axes."""
    if sharding.manual or sharding.fully_manual or sharding.unknown or not sharding.mesh.axes:
        reason = (
            "it names no mesh; put it on one with on()" if sharding.is_replicated else "it has no such form"
        )
        raise HlopassError(f"{library} cannot express the sharding {sharding.describe()}: {reason}")
    used = [*(axis for dim in sharding.dims for axis in dim.axes), *sharding.unreduced]
    if not any(axis.size for axis in used):
        return sharding
    axes: list[tuple[str, int]] = []
    for name, size in sharding.mesh.axes:
        parts = [axis for axis in used if axis.name == name and axis.size]
        cuts = {cut for axis in parts for cut in (axis.pre_size, axis.pre_size * (axis.size or 1))}
        sizes = [high // low for low, high in itertools.pairwise(sorted({1, *cuts, size}))]
        axes += [(f"{name}_{index}", part) for index, part in enumerate(sizes)] if parts else [(name, size)]
    return sharding.on(Mesh(axes, sharding.mesh.device_ids))


def require_closed(sharding: Sharding, library: str) -> None:
    if sharding.is_open:
        raise HlopassError(f"{library} cannot express the open dimensions of {sharding}")
