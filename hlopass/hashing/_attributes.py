"""Digests of attributes, equal in every process and jaxlib for equal values."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import sha256

from jaxlib.mlir import ir

from hlopass._errors import HlopassError
from hlopass.ir import Module
from hlopass.ir._attributes import entries_of
from hlopass.ir._constants import has_buffer, is_resource, resource_bytes

_TEXT_CHUNK = 1 << 24


class ElidedConstantError(HlopassError):
    """A constant's data is missing, so two different programs could look alike."""


def digest(*parts: bytes | str) -> bytes:
    """Each part is framed by its length, so that no two lists of parts read alike."""
    hasher = sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


class AttributeDigests:
    """Digests each distinct attribute once. A reference to a function is left as a hole, and reported."""

    def __init__(self, module: Module) -> None:
        self._functions = dict.fromkeys(function.symbol for function in module.functions)
        self._meshes = [
            f"{op.attributes['sym_name']}={op.attributes.raw('mesh')}" for op in module.children("sdy.mesh")
        ]
        self._known: dict[ir.Attribute, tuple[bytes, tuple[str, ...]]] = {}

    def of(self, attribute: ir.Attribute) -> tuple[bytes, tuple[str, ...]]:
        """The digest, and the functions referred to, in order."""
        if (known := self._known.get(attribute)) is None:
            known = self._known[attribute] = self._compute(attribute)
        return known

    def _compute(self, attribute: ir.Attribute) -> tuple[bytes, tuple[str, ...]]:
        if isinstance(attribute, ir.StringAttr):
            return digest("string", attribute.value_bytes), ()
        if isinstance(attribute, ir.FlatSymbolRefAttr) and attribute.value in self._functions:
            return digest("function"), (attribute.value,)
        if isinstance(attribute, ir.ArrayAttr):
            return self._nested(["array"], attribute)
        if isinstance(attribute, ir.DictAttr):
            entries = entries_of(attribute)
            return self._nested(["dictionary", *entries], entries.values())
        if isinstance(attribute, ir.DenseElementsAttr) and has_buffer(attribute) and not attribute.is_splat:
            data = memoryview(attribute) if 0 not in attribute.type.shape else b""
            return digest("dense", str(attribute.type), sha256(data).digest()), ()
        if is_resource(attribute):
            if (blob := resource_bytes(attribute)) is None:
                raise ElidedConstantError("a constant's data was elided, so the module gets no hash")
            return digest("resource", str(attribute.type), blob), ()
        return self._as_printed(str(attribute))

    def _nested(self, header: list[str], elements: Iterable[ir.Attribute]) -> tuple[bytes, tuple[str, ...]]:
        found = [self.of(element) for element in elements]
        symbols = tuple(symbol for _, each in found for symbol in each)
        return digest(*header, *(each for each, _ in found)), symbols

    def _as_printed(self, text: str) -> tuple[bytes, tuple[str, ...]]:
        """MLIR prints every bit. A name in such text might be a mesh or function, so those count as well."""
        if len(text) > _TEXT_CHUNK:
            chunks = (text[start : start + _TEXT_CHUNK] for start in range(0, len(text), _TEXT_CHUNK))
            return digest("long text", *map(digest, chunks)), ()
        if "@" not in text and not text.startswith("#sdy<"):
            return digest("text", text), ()
        return digest("text", text, *self._meshes), tuple(name for name in self._functions if name in text)
