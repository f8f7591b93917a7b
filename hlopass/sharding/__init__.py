"""One value for shardings, with readers and writers for GSPMD, Shardy, JAX, torch_xla and DTensor.

A *constraint* is an op that states its operand's sharding. A *marker* is a custom call by which GSPMD states
a constraint or the edge of a manual region. A *manual* axis is one along which each device computes by
itself.
"""

from hlopass.ir import MemoryKind
from hlopass.sharding._attributes import ENTER_MANUAL as ENTER_MANUAL
from hlopass.sharding._attributes import GSPMD as GSPMD
from hlopass.sharding._attributes import GSPMD_MARKERS as GSPMD_MARKERS
from hlopass.sharding._attributes import LEAVE_MANUAL as LEAVE_MANUAL
from hlopass.sharding._attributes import NUM_PARTITIONS as NUM_PARTITIONS
from hlopass.sharding._attributes import SHARDING_GROUP as SHARDING_GROUP
from hlopass.sharding._attributes import SHARDY as SHARDY
from hlopass.sharding._attributes import ShardingReader as ShardingReader
from hlopass.sharding._attributes import (
    Style,
    constrain,
    constrain_readers,
    declare_mesh,
    has_sharding,
    is_constraint,
    meshes_of,
    set_device_count,
    set_shardings,
    sharding_of,
    shardings_of,
)
from hlopass.sharding._attributes import insert_marker as insert_marker
from hlopass.sharding._attributes import result_sharding_attribute as result_sharding_attribute
from hlopass.sharding._collectives import CHANNEL as CHANNEL
from hlopass.sharding._collectives import COLLECTIVES as COLLECTIVES
from hlopass.sharding._collectives import Collective
from hlopass.sharding._collectives import dense_groups as dense_groups
from hlopass.sharding._collectives import names_mesh_axes as names_mesh_axes
from hlopass.sharding._dtensor import from_dtensor, from_dtensor_spec, to_dtensor, to_dtensor_spec
from hlopass.sharding._gspmd import parse_gspmd as parse_gspmd
from hlopass.sharding._gspmd_text import open_dims_text as open_dims_text
from hlopass.sharding._gspmd_text import to_gspmd
from hlopass.sharding._inference import infer_mesh
from hlopass.sharding._jax import from_jax, to_jax
from hlopass.sharding._jax import mesh_from_jax as mesh_from_jax
from hlopass.sharding._manual_region import MANUAL_COMPUTATION as MANUAL_COMPUTATION
from hlopass.sharding._manual_region import ManualRegion
from hlopass.sharding._mesh import Axis, Mesh
from hlopass.sharding._mesh import check_device_count as check_device_count
from hlopass.sharding._mesh import factorizations as factorizations
from hlopass.sharding._model import Dim, Sharding
from hlopass.sharding._parser import names_its_mesh as names_its_mesh
from hlopass.sharding._parser import parse, parse_tuple
from hlopass.sharding._shardy import to_shardy
from hlopass.sharding._torch_xla import from_torch_xla, from_xla_tensor, to_torch_xla
from hlopass.sharding._torch_xla import mesh_from_torch_xla as mesh_from_torch_xla

__all__ = [
    "Axis",
    "Collective",
    "Dim",
    "ManualRegion",
    "MemoryKind",
    "Mesh",
    "Sharding",
    "Style",
    "constrain",
    "constrain_readers",
    "declare_mesh",
    "from_dtensor",
    "from_dtensor_spec",
    "from_jax",
    "from_torch_xla",
    "from_xla_tensor",
    "has_sharding",
    "infer_mesh",
    "is_constraint",
    "meshes_of",
    "parse",
    "parse_tuple",
    "set_device_count",
    "set_shardings",
    "sharding_of",
    "shardings_of",
    "to_dtensor",
    "to_dtensor_spec",
    "to_gspmd",
    "to_jax",
    "to_shardy",
    "to_torch_xla",
]
