"""What an op is, apart from its operands and regions: its name, significant attributes and result types."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from hlopass.analysis._defaults import MODULE, PORT, implied_comparison_types, is_insignificant
from hlopass.analysis._effects import has_own_effect
from hlopass.analysis._survey import DATA_FLOW_EDGES
from hlopass.compat.mlir import attributes_of
from hlopass.errors import HlopassError
from hlopass.ir import (
    FRONTEND_ATTRIBUTES,
    LAYER,
    MEMORY_KIND,
    NAME_ATTRIBUTES,
    PALLAS_TARGET,
    PLACEMENT,
    MemoryKind,
    Module,
    Op,
    Port,
    canonical_payload,
    entries_of,
    is_resource,
    may_refer_to_functions,
    resource_bytes,
    stored_bytes,
    to_attribute,
    to_python,
)
from hlopass.sharding import (
    CHANNEL,
    COLLECTIVES,
    GSPMD,
    MANUAL_COMPUTATION,
    SHARDY,
    Collective,
    ManualRegion,
    Sharding,
    ShardingReader,
    dense_groups,
    is_constraint,
    names_mesh_axes,
    result_sharding_attribute,
)

CONSTRAINT = "sharding constraint"
_SPECIAL = (CONSTRAINT, "stablehlo.get_tuple_element")


class ElidedConstantError(HlopassError):
    """A constant's data is missing, so two different programs could look alike."""


def digest(*parts: bytes | str) -> bytes:
    """Return the SHA-256 of the parts. Each is framed by its length, so that no two lists read alike."""
    hasher = sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


class AttributeDigests:
    """Digests each distinct attribute once. A reference to a function is left as a hole, and reported."""

    def __init__(self, module: Module) -> None:
        self._functions = {function.symbol for function in module.functions}
        self._meshes = sorted(
            f"{op.attributes['sym_name']}={op.attributes.raw('mesh')}" for op in module.children("sdy.mesh")
        )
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
            return _combined(["array"], list(map(self.of, attribute)))
        if isinstance(attribute, ir.DictAttr):
            entries = entries_of(attribute)
            return _combined(["dictionary", *entries], list(map(self.of, entries.values())))
        if isinstance(attribute, ir.DenseElementsAttr) and (data := stored_bytes(attribute)) is not None:
            return digest("dense", str(attribute.type), sha256(data).digest()), ()
        if is_resource(attribute):
            if (blob := resource_bytes(attribute)) is None:
                raise ElidedConstantError("a constant's data was elided, so the module gets no hash")
            return digest("resource", str(attribute.type), blob), ()
        text = str(attribute)  # It has every bit. A name in it might be a mesh's, and then the meshes count.
        meshes = self._meshes if "@" in text or text.startswith("#sdy") else []
        return digest("text", text, *meshes), ()


def _combined(header: list[str], found: list[tuple[bytes, tuple[str, ...]]]) -> tuple[bytes, tuple[str, ...]]:
    symbols = tuple(symbol for _, named in found for symbol in named)
    return digest(*header, *(part for part, _ in found)), symbols


class Field(NamedTuple):
    """One named part of a label, with the functions that it refers to."""

    digest: bytes
    value: Any
    """What to show in a diff: an attribute, shardings or plain text."""
    symbols: tuple[str, ...] = ()


class Crossings(NamedTuple):
    """A manual region as the way each value, and the effects, cross its boundary."""

    inputs: list[Label]
    outputs: list[Label]
    effects: Label


@dataclass(eq=False)
class Label:
    """What an op, a port or a module is by itself. Its `digest` covers its name, fields and types."""

    name: str
    fields: Mapping[str, Field]
    types: Sequence[ir.Type] = ()
    has_effect: bool = False
    crossings: Crossings | None = None

    def __post_init__(self) -> None:
        names = sorted(self.fields)
        self.symbols = tuple(symbol for name in names for symbol in self.fields[name].symbols)
        parts = (part for name in names for part in (name, self.fields[name].digest))
        self.digest = digest(self.name, digest(*parts), *map(str, self.types))
        self.is_ordinary = len(self.types) == 1 and not (
            self.symbols or self.has_effect or self.name in _SPECIAL
        )
        """Whether the op's one result is just the op applied to its inputs."""


def text_field(value: object) -> Field:
    return _text_field(str(value))


@lru_cache(maxsize=1024)
def _text_field(text: str) -> Field:
    return Field(digest("plain", text), text)


class Labels:
    """Makes each distinct label of a module once.

    With `exact_shardings`, shardings count as they are written, mesh and all. That is for merging code within
    one module, where a sharding must stay on its mesh.
    """

    def __init__(self, module: Module, *, exact_shardings: bool = False) -> None:
        self._module = module
        self._exact_shardings = exact_shardings
        self._reader = ShardingReader.of(module)
        self._attributes = AttributeDigests(module)
        self._known: dict[Hashable, Label] = {}
        self._sharding_digests: dict[Sharding, bytes] = {}

    def of_op(self, op: ir.Operation) -> Label:
        name = op.name
        key = (name, attributes_of(op), *op.results.types)
        if name == "stablehlo.compare":
            key += (op.operands[0].type,)
        if (label := self._known.get(key)) is None:
            label = self._known[key] = self._op_label(Op(op, self._module))
        return label

    def of_port(self, port: Port) -> Label:
        attributes = port.attributes.raw_items()
        for name in (*NAME_ATTRIBUTES, LAYER):  # They do not count, and would make each port's key its own.
            attributes.pop(name, None)
        key = (PORT, port.type, *attributes.items())
        if (label := self._known.get(key)) is None:
            label = self._known[key] = Label(PORT, self._port_fields(port, attributes), [port.type])
        return label

    def of_module(self, device_count: int) -> Label:
        fields = self._fields(self._module.op, MODULE, self._module.attributes.raw_items())
        return Label("module", {**fields, "devices": text_field(device_count)})

    def _port_fields(self, port: Port, attributes: dict[str, ir.Attribute]) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        if not self._exact_shardings and (shardings := self._reader.of_port(port)):
            fields["sharding"] = self._sharding_field(shardings)
            del attributes[SHARDY if SHARDY in attributes else GSPMD]
        if port.memory_kind not in (None, MemoryKind.DEVICE):
            fields["memory kind"] = text_field(port.memory_kind)
        attributes.pop(MEMORY_KIND, None)
        if isinstance(frontend := attributes.get(FRONTEND_ATTRIBUTES), ir.DictAttr):
            others = {name: value for name, value in entries_of(frontend).items() if name != PLACEMENT}
            attributes[FRONTEND_ATTRIBUTES] = to_attribute(others, self._module.context)
        return fields | self._fields(port, PORT, attributes)

    def _op_label(self, op: Op) -> Label:
        name, attributes = op.name, op.attributes.raw_items()
        fields = {} if self._exact_shardings else self._take_shardings(op, attributes)
        if is_constraint(op):
            name = CONSTRAINT
            attributes.pop("call_target_name", None)
        elif name in ("func.return", "stablehlo.return", "sdy.return"):
            name = "return"
        elif name in COLLECTIVES:
            self._respell_collective(op, attributes)
        elif name == "stablehlo.compare" and "compare_type" in attributes:
            implied = implied_comparison_types(op.operands[0].type.element_type)
            if to_python(attributes["compare_type"]) in implied:
                del attributes["compare_type"]
        elif op.target == PALLAS_TARGET and isinstance(config := op.attributes.get("backend_config"), str):
            payload = canonical_payload(config, op.attributes.get("kernel_name"))
            fields["Pallas kernel"] = Field(digest(payload), payload)
            del attributes["backend_config"]
            attributes.pop("kernel_name", None)
        fields |= self._fields(op, op.name, attributes)
        types = op.raw.results.types
        crossings = self._crossings(fields, types) if "manual_axes" in fields else None
        return Label(name, fields, types, has_own_effect(op.raw), crossings)

    def _crossings(self, fields: Mapping[str, Field], types: Sequence[ir.Type]) -> Crossings:
        shared = {name: field for name, field in fields.items() if name not in ("in_shardings", "sharding")}

        def crossing(name: str, sharding: Sharding, *types: ir.Type) -> Label:
            return Label(name, {**shared, "sharding": self._sharding_field([sharding])}, types)

        return Crossings(
            [crossing("manual region's input", sharding) for sharding in fields["in_shardings"].value],
            [crossing("manual region's result", *pair) for pair in zip(fields["sharding"].value, types)],
            Label("manual region", shared),
        )

    def _take_shardings(self, op: Op, attributes: dict[str, ir.Attribute]) -> dict[str, Field]:
        name = result_sharding_attribute(op)
        if name is None or op.name in DATA_FLOW_EDGES:
            return {}
        shardings = self._reader.of_results(op)
        fields = {"sharding": self._sharding_field(shardings)}
        del attributes[name]
        if is_constraint(op):
            attributes.pop("backend_config", None)  # Its open dimensions are in the sharding.
        if op.name == MANUAL_COMPUTATION:
            region = ManualRegion.of(op)
            del attributes["in_shardings"], attributes["manual_axes"]
            fields |= {
                "in_shardings": self._sharding_field(region.inputs),
                "manual_axes": self._sharding_field([Sharding(region.mesh, manual=region.axes)]),
            }
        return fields

    def _respell_collective(self, op: Op, attributes: dict[str, ir.Attribute]) -> None:
        context = self._module.context
        # Having a channel selects the collective's mode; the channel's number does not.
        if attributes.pop(CHANNEL, None) is not None and Collective(op).channel > 0:
            attributes[CHANNEL] = to_attribute(True, context)
        if (groups := attributes.get("replica_groups")) is not None and names_mesh_axes(groups):
            dense = dense_groups(op, groups, self._reader.meshes)
            attributes["replica_groups"] = to_attribute(dense, context)

    def _sharding_field(self, shardings: Sequence[Sharding]) -> Field:
        for sharding in shardings:
            if sharding not in self._sharding_digests:
                self._sharding_digests[sharding] = digest(repr(sharding.key))
        return Field(digest(*map(self._sharding_digests.__getitem__, shardings)), tuple(shardings))

    def _fields(
        self, holder: Op | Port, kind: str, attributes: Mapping[str, ir.Attribute]
    ) -> dict[str, Field]:
        fields = {}
        for name, attribute in attributes.items():
            if not is_insignificant(kind, name, attribute):
                try:
                    value, symbols = self._attributes.of(attribute)
                except ElidedConstantError as error:
                    error.location = holder.location
                    raise
                if symbols and not _can_call(holder, kind):
                    value, symbols = digest(value, *symbols), ()
                fields[f"@{name}"] = Field(value, attribute, symbols)
        return fields


def _can_call(holder: Op | Port, kind: str) -> bool:
    """Whether a holder's references are calls. Any other is no edge of the graph, so only its name counts."""
    return isinstance(holder, Op) and kind != MODULE and may_refer_to_functions(holder.raw)
