"""XLA's HLO, read with jaxlib's importer, and the fields of its proto that the importer drops.

docs/formats.md lists every field.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from jaxlib.mlir import ir

from hlopass.compat import mlir
from hlopass.errors import HlopassError, SourceLocation
from hlopass.formats._hlo_text import (
    ELIDED_TARGET,
    Header,
    check_device_lists,
    read_header,
    syntax_of,
    with_elisions_marked,
)
from hlopass.formats._mlir import read_bytecode
from hlopass.ir import ALIASES, OPTIMIZED, MemoryKind, Module, Port, reporting_diagnostics
from hlopass.support import Message

_SHARDING, _REPLICATED = "mhlo.sharding", "{replicated}"
_EARLIER_DUMP = "read the same compile's before_optimizations dump"
# The tag of field 1 with a length, which is a module's name, or the message that wraps the module.
FIELD_1 = b"\x0a"

# These are the field numbers in XLA's hlo.proto and xla_data.proto.
_ENTRY_NAME, _PROGRAM_SHAPE, _SCHEDULE, _ALIASES, _DEVICE_ASSIGNMENT, _DONORS = 2, 4, 7, 8, 15, 18
_SPMD_SHARDINGS, _BACKEND_CONFIG, _NEWEST_FIELD = {12, 14}, 25, 25
_PARAMETERS, _RESULT = 1, 2
_ELEMENT_TYPE, _TUPLE_SHAPES, _LAYOUT, _MEMORY_SPACE, _TUPLE = 2, 4, 5, 8, 13
_REFUSED_LAYOUT_FIELDS = {9: "dim_level_types", 10: "physical_shape", 17: "split_configs"}
_MEMORY_SPACES = {0: None, 5: MemoryKind.PINNED_HOST}

_PARTITIONED_ENTRY = re.compile(r".*_spmd(\.[0-9]+)?")


def read_text(context: ir.Context, text: str, source: str) -> Module:
    syntax = syntax_of(text)
    check_device_lists(text, syntax, source)
    with reporting_diagnostics(context, source, "cannot read HLO text: "):
        proto = _ModuleProto(mlir.hlo_text_to_proto(with_elisions_marked(text, syntax, source)))
        module = _import(context, proto, read_header(syntax, source), source)
    for marker in module.find("stablehlo.custom_call", target=ELIDED_TARGET):
        elided = ir.Attribute.parse(f"dense_resource<__elided__> : {marker.result.type}", context)
        constant = marker.insert_before("stablehlo.constant", (), [marker.result.type], {"value": elided})
        constant.attributes[_SHARDING] = marker.attributes.raw(_SHARDING)
        marker.replace_with(constant.result)
    return module


def read_proto(context: ir.Context, data: bytes, source: str) -> Module:
    with reporting_diagnostics(context, source, "cannot read the file as an HLO proto: "):
        proto = _ModuleProto(data)
        replicas, partitions = proto.device_counts
        return _import(context, proto, Header(partitions or 1, replicas or 1), source)


def _import(context: ir.Context, proto: _ModuleProto, header: Header, source: str) -> Module:
    try:
        proto.require_known_fields()
        if proto.is_partitioned or (proto.is_scheduled and header.partitions > 1):
            raise HlopassError(
                "the dump is already partitioned, so its shapes are those of one device's part",
                notes=[_EARLIER_DUMP],
            )
        module = _convert(context, proto, source)
        _restore_signature(module, proto)
    except HlopassError as error:
        error.location = error.location or SourceLocation(source)
        raise
    _restore_header(module, header)
    if proto.is_scheduled:
        module.attributes[OPTIMIZED] = True
    return module


def _convert(context: ir.Context, proto: _ModuleProto, source: str) -> Module:
    try:
        with reporting_diagnostics(context, source, "XLA cannot convert the HLO to StableHLO: "):
            bytecode = mlir.hlo_proto_to_bytecode(proto.data)
        return read_bytecode(context, bytecode, source, "the HLO has no valid form in StableHLO")
    except HlopassError as error:
        if proto.is_scheduled:
            error.notes.append(f"the dump is already optimized; {_EARLIER_DUMP}")
        raise


def _restore_signature(module: Module, proto: _ModuleProto) -> None:
    main = module.main
    with main.batch():
        inputs, outputs = main.inputs, main.outputs
        for ports, kinds in ((inputs, proto.argument_kinds()), (outputs, proto.result_kinds())):
            for port, kind in zip(ports, kinds):
                if kind is not None:
                    port.memory_kind = kind
        for index in proto.donors():
            inputs[index].donate()
        if proto.has_tuple_argument:  # The importer flattens it, but not the aliases that point into it.
            module.attributes.discard(ALIASES)
            for index, result in proto.aliases().items():
                inputs[index].donate(outputs[result])


def _restore_header(module: Module, header: Header) -> None:
    for name, count in (("mhlo.num_partitions", header.partitions), ("mhlo.num_replicas", header.replicas)):
        if count != 1:
            module.attributes[name] = ir.Attribute.parse(f"{count} : i32", module.context)
        elif module.attributes.get(name) == 1:  # A count of 1 is HLO's way of not saying.
            del module.attributes[name]
    if header.partitions > 1:
        main = module.main
        with main.batch():
            _restore_freedom(main.inputs, header.free_arguments)
            _restore_freedom(main.outputs, header.free_results)


def _restore_freedom(ports: Sequence[Port], flags: Sequence[bool]) -> None:
    """Drop the shardings that HLO's header lets XLA choose, and state those of the other arguments."""
    for port, is_free in zip(ports, itertools.cycle(flags)):
        if is_free and port.attributes.get(_SHARDING) == _REPLICATED:
            del port.attributes[_SHARDING]
        elif not is_free and _SHARDING not in port.attributes and port.is_input:
            port.attributes[_SHARDING] = _REPLICATED


class _ModuleProto:
    """A module's proto. The importer flattens tuples, so arguments and results are counted as leaves."""

    def __init__(self, data: bytes) -> None:
        # XLA dumps an HloProto or an HloSnapshot. Each holds the next in field 1, a module's name field.
        self._message = Message(data)
        while (inner := self._message.blobs(1)) and inner[-1][:1] == FIELD_1:
            data, self._message = bytes(inner[-1]), Message(inner[-1])
        self.data = data

    def require_known_fields(self) -> None:
        if unknown := [number for number in self._message.numbers if number > _NEWEST_FIELD]:
            raise HlopassError(f"the module has field {min(unknown)}, from a newer XLA than hlopass knows")
        if any(self._message.blobs(_BACKEND_CONFIG)):
            raise HlopassError("StableHLO cannot express a module's backend_config")

    @property
    def is_scheduled(self) -> bool:
        return _SCHEDULE in self._message.numbers

    @property
    def is_partitioned(self) -> bool:
        """Whether XLA's partitioner has left its marks, so that the shapes are those of one device."""
        is_renamed = _PARTITIONED_ENTRY.fullmatch(self._message.text(_ENTRY_NAME)) is not None
        return is_renamed or not _SPMD_SHARDINGS.isdisjoint(self._message.numbers)

    @property
    def device_counts(self) -> tuple[int, int]:
        """The numbers of replicas and of partitions, each of which is 0 if the proto does not say."""
        assignment = self._message.message(_DEVICE_ASSIGNMENT)
        return assignment.integer(1), assignment.integer(2)

    @property
    def has_tuple_argument(self) -> bool:
        return any(shape.integer(_ELEMENT_TYPE) == _TUPLE for shape in self._parameters)

    def argument_kinds(self) -> list[MemoryKind | None]:
        return [_memory_kind(leaf) for shape in self._parameters for _, leaf in _leaves(shape)]

    def result_kinds(self) -> list[MemoryKind | None]:
        return [_memory_kind(leaf) for _, leaf in _leaves(self._result)]

    def donors(self) -> list[int]:
        entries = self._message.message(_DONORS).messages(1)
        return [self._argument_numbers[donor.integer(1), *donor.integers(2)] for donor in entries]

    def aliases(self) -> dict[int, int]:
        """Return, for each argument whose buffer a result reuses, the number of that result."""
        results = {path: number for number, (path, _) in enumerate(_leaves(self._result))}
        return {
            self._argument_numbers[alias.integer(2), *alias.integers(3)]: results[tuple(alias.integers(1))]
            for alias in self._message.message(_ALIASES).messages(1)
        }

    @cached_property
    def _parameters(self) -> list[Message]:
        return self._message.message(_PROGRAM_SHAPE).messages(_PARAMETERS)

    @cached_property
    def _result(self) -> Message:
        return self._message.message(_PROGRAM_SHAPE).message(_RESULT)

    @cached_property
    def _argument_numbers(self) -> dict[Sequence[int], int]:
        paths = (path for index, shape in enumerate(self._parameters) for path, _ in _leaves(shape, (index,)))
        return {path: number for number, path in enumerate(paths)}


def _leaves(shape: Message, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Message]]:
    if shape.integer(_ELEMENT_TYPE) != _TUPLE:
        yield path, shape
    for index, element in enumerate(shape.messages(_TUPLE_SHAPES)):
        yield from _leaves(element, (*path, index))


def _memory_kind(shape: Message) -> MemoryKind | None:
    layout = shape.message(_LAYOUT)
    for number, name in _REFUSED_LAYOUT_FIELDS.items():
        if any(layout.integers(number)):
            raise HlopassError(f"StableHLO cannot express the {name} in the entry's layout")
    if (space := layout.integer(_MEMORY_SPACE)) not in _MEMORY_SPACES:
        raise HlopassError(
            f"StableHLO has no memory kind for the memory space S({space}) in the entry's layout"
        )
    return _MEMORY_SPACES[space]
