"""A function's arguments and results."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir._attributes import Attributes, to_attribute, to_python
from hlopass.ir._locations import error_at, location_name, source_location
from hlopass.ir._memory_kinds import PLACEMENT, MemoryKind
from hlopass.ir._value import Value

if TYPE_CHECKING:
    from hlopass.ir._function import Function
    from hlopass.ir._module import Module

NAME = "hlopass.name"
NAME_ATTRIBUTES = (NAME, "jax.arg_info", "jax.result_info")
MEMORY_KIND = "mhlo.memory_kind"
ALIASED_OUTPUT = "tf.aliasing_output"
DONOR = "jax.buffer_donor"
ALIASES = "mhlo.input_output_alias"
# These say what an argument, a result or an op is in a training step. They do not bear on the executable.
ROLE, PHASE, LAYER = "hlopass.role", "hlopass.phase", "hlopass.layer"
STACKED_FROM = "hlopass.stacked_from"

Row = dict[str, ir.Attribute]


def name_keys(name: str) -> tuple[str, ...]:
    """Split a port's name, such as `params['layers'][3].up`, into its keys. A stack has its first layer's."""
    return tuple(re.findall(r"[^\[\]'\"./]+", name.partition(" .. ")[0]))


class Port:
    """The argument or the result of a `function` at an `index`, with its `type`."""

    __slots__ = ("_table", "function", "index", "type")

    def __init__(self, function: Function, table: str, index: int, type: ir.Type) -> None:
        self.function = function
        self.index = index
        self.type = type
        self._table = table

    def __repr__(self) -> str:
        return f"{'arg' if self.is_input else 'result'} {self.index} of @{self.function.symbol}"

    @property
    def is_input(self) -> bool:
        """Whether it is an argument."""
        return self._table == "arg_attrs"

    @property
    def attributes(self) -> Attributes:
        """The port's attributes, to read and to set as Python values."""
        return _PortAttributes(self)

    @property
    def value(self) -> Value:
        """The block argument, or the value that is returned."""
        values = self.function.block.arguments if self.is_input else self.function.terminator.raw.operands
        return Value(values[self.index], self.function.module)

    @property
    def name(self) -> str | None:
        """What the user's program calls it, where the module says."""
        for key in NAME_ATTRIBUTES:
            if name := self.attributes.get(key):
                return str(name)
        return location_name(self._mlir_location) if self.is_input else None

    @name.setter
    def name(self, name: str) -> None:
        self.attributes[NAME] = name

    @property
    def memory_kind(self) -> MemoryKind | None:
        """The kind that is spelled out, in any spelling. Setting it writes the current one."""
        attributes = self.attributes
        spellings = [attributes.get(MEMORY_KIND), attributes.frontend.get(PLACEMENT)]
        try:
            kinds = {MemoryKind.parse(text) for text in spellings if text not in (None, "")}
        except HlopassError as error:
            raise self.error(f"{self}: {error.message}") from None
        if len(kinds) > 1:
            raise self.error(f"{self} is in both {spellings[0]} and {spellings[1]} memory")
        return kinds.pop() if kinds else None

    @memory_kind.setter
    def memory_kind(self, kind: MemoryKind | None) -> None:
        self.attributes.update_frontend({PLACEMENT: None})
        self.attributes[MEMORY_KIND] = None if kind is None else MemoryKind.parse(kind).value

    @property
    def is_donated(self) -> bool:
        """Whether the executable may reuse this argument's buffer."""
        if ALIASED_OUTPUT in self.attributes or self.attributes.get(DONOR):
            return True
        return self.is_input and self.function.is_public and self.index in _aliased(self.function.module)

    def donate(self, to: Port | None = None) -> None:
        """Let the executable reuse this argument's buffer, for the result `to` or else for any that fits."""
        self.attributes[DONOR] = True if to is None else None
        context = self.function.module.context
        self.attributes[ALIASED_OUTPUT] = to and ir.Attribute.parse(f"{to.index} : i32", context)

    @property
    def donated_to(self) -> int | None:
        """The number of the result that reuses this argument's buffer, if the argument names one."""
        index: int | None = self.attributes.get(ALIASED_OUTPUT)
        return index

    @property
    def location(self) -> SourceLocation:
        """Where an argument is declared, or else where its function is."""
        return source_location(self._mlir_location, self.function.module.source)

    def error(self, message: str, *notes: str) -> HlopassError:
        """Return an error located at this port, for the caller to raise."""
        return error_at(self._mlir_location, self.function.module.source, message, notes)

    @property
    def _mlir_location(self) -> ir.Location:
        return self.value.location if self.is_input and self.function.has_body else self.function.raw.location


def _aliased(module: Module) -> frozenset[int]:
    """Return the entry's arguments that are donated in HLO's way, by a list on the module."""
    if (listed := module.attributes.raw(ALIASES)) is None:
        return frozenset()
    numbers = (entry["alias"]["parameter_number"] for entry in map(to_python, listed))
    return module._remember(ALIASES, listed, lambda: frozenset(numbers))


class _PortAttributes(Attributes):
    def __init__(self, port: Port) -> None:
        self._port = port

    def _row(self) -> Row:
        return self._port.function._rows(self._port._table)[self._port.index]

    def raw(self, name: str) -> ir.Attribute | None:
        return self._row().get(name)

    def raw_items(self) -> Row:
        return dict(self._row())

    def _names(self) -> list[str]:
        return list(self._row())

    def _store(self, name: str, value: Any) -> None:
        function, table, row = self._port.function, self._port._table, self._row()
        function.module._history.revision += 1
        if value is None:
            del row[name]
        else:
            row[name] = to_attribute(value, function.module.context, row.get(name))
        if function._unstored is None:
            function._store_rows(table, function._rows(table))
        else:
            function._unstored.add(table)
