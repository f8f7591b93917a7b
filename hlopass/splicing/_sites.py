"""What a call site asks of its kernel."""

from __future__ import annotations

import json
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxlib.mlir import ir

from hlopass._errors import abridged
from hlopass.ir import Module, Op
from hlopass.ir._types import describe_types
from hlopass.sharding._mesh import Mesh

SITE_OPS = ("stablehlo.custom_call", "stablehlo.composite")
_WIDE_ELEMENTS = ("i64", "ui64", "f64", "complex<f64>")


@dataclass(frozen=True)
class Request:
    """Everything that a kernel's code may depend on."""

    operands: Sequence[ir.Type]
    statics: Mapping[str, Any]
    context: ir.Context
    needs_x64: bool = False
    mesh: Mesh | None = None
    manual_axes: frozenset[str] = frozenset()

    def __str__(self) -> str:
        statics = ", ".join(f"{name}={abridged(repr(value), 60)}" for name, value in self.statics.items())
        return describe_types(self.operands) + (f" and {statics}" if statics else "")

    @property
    def key(self) -> Hashable:
        statics = tuple((name, _exact(self.statics[name])) for name in sorted(self.statics))
        return (*self.operands, statics, self.needs_x64, self.mesh, self.manual_axes)


class Kernel(Protocol):
    description: str
    is_traced: bool
    """Whether it is written against the host's mesh, and wrapped in the site's manual region."""

    def instantiate(self, request: Request) -> Module:
        """A fresh module in `request.context`, whose entry takes the operands."""


def _exact(value: Any) -> Hashable:
    """Python's equality would take 1 for 1.0 or True, and 0.0 for -0.0."""
    if isinstance(value, list):
        return (list, *map(_exact, value))
    if isinstance(value, dict):
        return (dict, *((key, _exact(each)) for key, each in value.items()))
    if isinstance(value, float | complex):
        return type(value).__name__, struct.pack("dd", value.real, value.imag)
    return type(value).__name__, value


def has_wide_elements(types: Sequence[ir.Type]) -> bool:
    return any(isinstance(type, ir.ShapedType) and str(type.element_type) in _WIDE_ELEMENTS for type in types)


def statics_attribute(site: Op) -> str | None:
    names = ("composite_attributes", "mhlo.backend_config", "backend_config")
    return next(filter(site.attributes.__contains__, names), None)


def read_statics(site: Op) -> dict[str, Any]:
    name = statics_attribute(site)
    statics = site.attributes[name] if name else {}
    if isinstance(statics, str):
        try:
            statics = json.loads(statics or "{}")
        except (ValueError, RecursionError) as error:
            raise site.error(f"the backend_config of '{site.target}' is not JSON: {error}") from None
    if not isinstance(statics, dict):
        raise site.error(f"the backend_config of '{site.target}' must be a JSON object of static arguments")
    return {key: _plain(value, site) for key, value in statics.items()}


def _plain(value: Any, site: Op) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return [_plain(each, site) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each, site) for key, each in value.items()}
    if isinstance(value, ir.Attribute | ir.Type):
        raise site.error(f"the static argument {value} of '{site.target}' has no Python value")
    return value
