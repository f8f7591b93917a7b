"""Transformations of a whole module, as functions that a pass can call.

Each is the work of one built-in pass, whose help says what it does. A pass never runs another pass, so one
that needs another's work in the middle of its own calls the function.
"""

from hlopass.transforms._branches import fold_branches
from hlopass.transforms._common_subexpressions import merge_equal_ops
from hlopass.transforms._inliner import inline_calls
from hlopass.transforms._layer_loops import unroll_layers
from hlopass.transforms._marks import mark_jax_step as mark_jax_step
from hlopass.transforms._marks import mark_layers as mark_layers
from hlopass.transforms._memory_kinds import normalize_memory_kinds
from hlopass.transforms._mesh_sizes import obstacles_to_resizing as obstacles_to_resizing
from hlopass.transforms._mesh_sizes import resize_mesh
from hlopass.transforms._nan_paths import NO_NAN as NO_NAN
from hlopass.transforms._nan_paths import NanOrigin as NanOrigin
from hlopass.transforms._nan_paths import add_nan_path
from hlopass.transforms._nan_paths import follow_nan_path as follow_nan_path
from hlopass.transforms._scans import expand_scans
from hlopass.transforms.shardings import normalize_shardings
from hlopass.transforms.splicing import splice_kernels

__all__ = [
    "add_nan_path",
    "expand_scans",
    "fold_branches",
    "inline_calls",
    "merge_equal_ops",
    "normalize_memory_kinds",
    "normalize_shardings",
    "resize_mesh",
    "splice_kernels",
    "unroll_layers",
]
