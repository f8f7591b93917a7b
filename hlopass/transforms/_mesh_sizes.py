"""Other sizes for a mesh's axes, and what in a module stands in their way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from hlopass.analysis import Survey
from hlopass.errors import HlopassError, suggestion
from hlopass.ir import Module, Op, Port, is_static, leaf_types
from hlopass.sharding import (
    MANUAL_COMPUTATION,
    Axis,
    ManualRegion,
    Mesh,
    Sharding,
    declare_mesh,
    meshes_of,
    set_device_count,
)

_REMEDY = "resize before the kernel is spliced in, or export again on the new mesh"


def resize_mesh(module: Module, sizes: Mapping[str, int]) -> bool:
    """Give axes of a Shardy module's mesh other sizes, as the pass `resize-mesh` does, or raise an error.

    Return whether any size differs from the old one.
    """
    if (old := Survey.of(module).mesh) is None:
        raise module.error("the module has no mesh to resize")
    for name in sizes.keys() - old.shape.keys():
        raise module.error(f"the mesh has no axis '{name}'{suggestion(name, old.shape)}")
    new = Mesh({**old.shape, **sizes})
    if new.shape == old.shape:
        return False
    for obstacle in obstacles_to_resizing(module, old, new):
        raise obstacle
    module.run_native_passes("sdy-lift-inlined-meshes,builtin.module(sdy-lift-inlined-meshes)")
    for part in (module, *module.nested_modules):
        _redeclare(part, new)
    return True


def obstacles_to_resizing(module: Module, old: Mesh, new: Mesh) -> Iterator[HlopassError]:
    """Yield a located error for each thing in a Shardy module that holds only at the old sizes."""
    changed = {name for name, size in old.axes if new.shape[name] != size}
    if not changed:
        return
    for part in (module, *module.nested_modules):
        survey = Survey.of(part)
        for op in [collective.op for collective in survey.collectives] + part.find("stablehlo.partition_id"):
            yield op.error(f"this '{op.name}' numbers the devices of the mesh {old}", _REMEDY)
        for op in part.find(MANUAL_COMPUTATION):
            if fixed := sorted(axis.name for axis in ManualRegion.of(op).axes if axis.name in changed):
                yield op.error(
                    f"this manual region was traced with {fixed[0]}={old.shape[fixed[0]]}", _REMEDY
                )
        for holder, shardings in survey.annotated:
            types = leaf_types([holder.type] if isinstance(holder, Port) else holder.result_types)
            for sharding, type in zip(shardings, types):
                shape = tuple(type.shape) if is_static(type) else ()
                yield from _obstacles_in(holder, sharding, shape, old, new)


def _obstacles_in(
    holder: Op | Port, sharding: Sharding, shape: tuple[int, ...], old: Mesh, new: Mesh
) -> Iterator[HlopassError]:
    axes = [axis for dim in sharding.dims for axis in dim.axes]
    if sharding.mesh.is_maximal or (sharding.mesh.axes and sharding.mesh != old):
        yield holder.error(f"this sharding is not on the mesh {old}")
    elif sharding.unreduced or any(axis != Axis(axis.name) for axis in (*axes, *sharding.replicated)):
        yield holder.error(f"the meaning of the sharding {sharding} depends on the sizes of its axes")
    else:
        for dim, size in zip(sharding.dims, shape):
            before, after = (math.prod(mesh.shape[axis.name] for axis in dim.axes) for mesh in (old, new))
            if size % after and not size % before:
                yield holder.error(f"{after} devices cannot share a dimension of {size} equally")


def _redeclare(module: Module, mesh: Mesh) -> None:
    names = list(mesh.shape)
    symbols = [symbol for symbol, declared in meshes_of(module).items() if list(declared.shape) == names]
    for declaration in module.children("sdy.mesh"):
        if (symbol := declaration.attributes["sym_name"]) in symbols:
            declaration.erase()
            declare_mesh(module, mesh, symbol)
    if symbols:
        set_device_count(module, mesh.size)
