"""Renumbers a module's devices.

Ids in collectives are physical, so they do not follow a mesh by themselves.
"""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import NDArray

from hlopass.dialects import stablehlo
from hlopass.passes.normalize_shardings._collecting import Annotations
from hlopass.sharding import Collective

Ids = NDArray[np.int64]


def move_devices(found: Annotations, destination: Ids) -> None:
    """Make device `destination[d]` play the part that device `d` has now."""
    _move_shardings(found, destination)
    module = found.survey.module
    for collective in Collective.all_in(module):
        if collective.names_devices:
            ids = collective.groups
            if (
                not ids.size and "replica_groups" in collective.op.attributes
            ):  # It is one group of all, in order.
                ids = np.arange(len(destination))[None]
            collective.set_groups(np.where(ids < 0, ids, destination[ids]))
    for op in module.find("stablehlo.partition_id"):
        table = op.insert_constant(np.argsort(destination).astype(np.uint32))
        with op.building():
            part = stablehlo.dynamic_slice(table, [stablehlo.partition_id()], [1])
            op.replace_with(stablehlo.reshape(op.result.type, part))


def _move_shardings(found: Annotations, destination: Ids) -> None:
    moved = operator.methodcaller("moved", destination.tolist())
    for annotation in found.values:
        annotation.shardings = tuple(map(moved, annotation.shardings))
    for region in found.regions:
        inputs, outputs, manual, _ = region.boundary
        region.boundary = region.boundary._replace(
            inputs=tuple(each and moved(each) for each in inputs),
            outputs=tuple(each and moved(each) for each in outputs),
            manual=moved(manual),
        )
