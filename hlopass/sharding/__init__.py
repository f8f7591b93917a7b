"""One value for shardings, with readers and writers for GSPMD, Shardy, JAX, torch_xla and DTensor."""

from hlopass.ir._memory_kind import MemoryKind
from hlopass.sharding._attributes import sharding_of
from hlopass.sharding._dtensor import from_dtensor, from_dtensor_spec, to_dtensor, to_dtensor_spec
from hlopass.sharding._gspmd import to_gspmd
from hlopass.sharding._inference import infer_mesh
from hlopass.sharding._jax import from_jax, to_jax
from hlopass.sharding._mesh import Axis, Mesh
from hlopass.sharding._model import Dim, Sharding
from hlopass.sharding._parsing import parse, parse_tuple
from hlopass.sharding._shardy import to_shardy
from hlopass.sharding._torch_xla import from_torch_xla, from_xla_tensor, to_torch_xla

__all__ = [
    "Axis",
    "Dim",
    "MemoryKind",
    "Mesh",
    "Sharding",
    "from_dtensor",
    "from_dtensor_spec",
    "from_jax",
    "from_torch_xla",
    "from_xla_tensor",
    "infer_mesh",
    "parse",
    "parse_tuple",
    "sharding_of",
    "to_dtensor",
    "to_dtensor_spec",
    "to_gspmd",
    "to_jax",
    "to_shardy",
    "to_torch_xla",
]
