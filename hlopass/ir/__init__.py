"""Modules, functions, regions, ops and values, and safe ways to edit them.

A *port* is an argument or a result of a function. A *capture* is an outside value that an op's region reads.
A *leaf* is a tensor or a token, alone or inside a tuple. A *transfer* moves a value to a kind of memory.
"""

from hlopass.ir._attributes import FRONTEND_ATTRIBUTES as FRONTEND_ATTRIBUTES
from hlopass.ir._attributes import Attributes, parse_attribute
from hlopass.ir._attributes import entries_of as entries_of
from hlopass.ir._attributes import to_attribute as to_attribute
from hlopass.ir._attributes import to_python as to_python
from hlopass.ir._bytecode import BYTECODE_MAGIC as BYTECODE_MAGIC
from hlopass.ir._bytecode import names_bytecode as names_bytecode
from hlopass.ir._constants import Array as Array
from hlopass.ir._constants import from_array as from_array
from hlopass.ir._constants import is_resource as is_resource
from hlopass.ir._constants import resource_bytes as resource_bytes
from hlopass.ir._constants import splat_element as splat_element
from hlopass.ir._constants import stored_bytes as stored_bytes
from hlopass.ir._constants import to_array as to_array
from hlopass.ir._convention import CallingConvention
from hlopass.ir._dimensions import (
    ConvolutionDimensions,
    DotDimensions,
    DotSide,
    GatherDimensions,
    ScatterDimensions,
)
from hlopass.ir._function import LISTING_PORTS as LISTING_PORTS
from hlopass.ir._function import PORT_LAYOUTS as PORT_LAYOUTS
from hlopass.ir._function import Function
from hlopass.ir._locations import location_name as location_name
from hlopass.ir._locations import reporting_diagnostics as reporting_diagnostics
from hlopass.ir._memory_kinds import PLACEMENT as PLACEMENT
from hlopass.ir._memory_kinds import TRANSFER_TARGET as TRANSFER_TARGET
from hlopass.ir._memory_kinds import MemoryKind, find_transfers, is_transfer, transfer_destination
from hlopass.ir._memory_kinds import default_kind_hint as default_kind_hint
from hlopass.ir._module import OPTIMIZED as OPTIMIZED
from hlopass.ir._module import TUNED_FOR, Module
from hlopass.ir._module import empty_like as empty_like
from hlopass.ir._module import require_module as require_module
from hlopass.ir._mosaic import PALLAS_TARGET as PALLAS_TARGET
from hlopass.ir._mosaic import PallasKernel as PallasKernel
from hlopass.ir._mosaic import canonical_payload as canonical_payload
from hlopass.ir._nesting import check_text_nesting as check_text_nesting
from hlopass.ir._nesting import read_within_limit as read_within_limit
from hlopass.ir._op import TERMINATORS as TERMINATORS
from hlopass.ir._op import Op
from hlopass.ir._port import ALIASED_OUTPUT as ALIASED_OUTPUT
from hlopass.ir._port import ALIASES as ALIASES
from hlopass.ir._port import DONOR as DONOR
from hlopass.ir._port import LAYER as LAYER
from hlopass.ir._port import MEMORY_KIND as MEMORY_KIND
from hlopass.ir._port import NAME as NAME
from hlopass.ir._port import NAME_ATTRIBUTES as NAME_ATTRIBUTES
from hlopass.ir._port import PHASE as PHASE
from hlopass.ir._port import ROLE as ROLE
from hlopass.ir._port import STACKED_FROM as STACKED_FROM
from hlopass.ir._port import Port
from hlopass.ir._port import name_keys as name_keys
from hlopass.ir._region import Region, clone_ops, move_ops
from hlopass.ir._static_shapes import is_instance_of as is_instance_of
from hlopass.ir._static_shapes import refine_shapes
from hlopass.ir._tuples import pack, unpack
from hlopass.ir._types import (
    byte_size,
    has_dtype,
    is_static,
    is_tensor,
    leaf_types,
    rank_of,
    tensor_type,
    with_shape,
)
from hlopass.ir._types import describe_types as describe_types
from hlopass.ir._types import dtype_name_of as dtype_name_of
from hlopass.ir._types import dtype_named as dtype_named
from hlopass.ir._types import dtype_of as dtype_of
from hlopass.ir._types import is_token as is_token
from hlopass.ir._types import item_size as item_size
from hlopass.ir._types import shape_of as shape_of
from hlopass.ir._types import types_of as types_of
from hlopass.ir._value import Use, Value
from hlopass.ir._walk import MAY_REFER as MAY_REFER
from hlopass.ir._walk import blocks_of as blocks_of
from hlopass.ir._walk import defining_op as defining_op
from hlopass.ir._walk import inputs_of as inputs_of
from hlopass.ir._walk import is_used as is_used
from hlopass.ir._walk import may_refer_to_functions as may_refer_to_functions
from hlopass.ir._walk import ops_in as ops_in
from hlopass.ir._walk import referenced_symbols as referenced_symbols
from hlopass.ir._walk import remap_inputs as remap_inputs
from hlopass.ir._walk import walk as walk

__all__ = [
    "TUNED_FOR",
    "Attributes",
    "CallingConvention",
    "ConvolutionDimensions",
    "DotDimensions",
    "DotSide",
    "Function",
    "GatherDimensions",
    "MemoryKind",
    "Module",
    "Op",
    "Port",
    "Region",
    "ScatterDimensions",
    "Use",
    "Value",
    "byte_size",
    "clone_ops",
    "find_transfers",
    "has_dtype",
    "is_static",
    "is_tensor",
    "is_transfer",
    "leaf_types",
    "move_ops",
    "pack",
    "parse_attribute",
    "rank_of",
    "refine_shapes",
    "tensor_type",
    "transfer_destination",
    "unpack",
    "with_shape",
]
