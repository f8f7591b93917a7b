"""Modules, functions, ops and values, and safe ways to edit them."""

from hlopass.ir._attributes import Attributes
from hlopass.ir._editing import extract, inline, outline
from hlopass.ir._function import Function
from hlopass.ir._memory_kind import MemoryKind
from hlopass.ir._module import Module
from hlopass.ir._op import Op, Value
from hlopass.ir._port import Port
from hlopass.ir._reading import load, parse
from hlopass.ir._types import tensor_type

__all__ = [
    "Attributes",
    "Function",
    "MemoryKind",
    "Module",
    "Op",
    "Port",
    "Value",
    "extract",
    "inline",
    "load",
    "outline",
    "parse",
    "tensor_type",
]
