"""Ops that are safe to hold across edits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlopass.compat.mlir import address_of
from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir._attributes import Attributes, OpAttributes, require_own, to_attribute, to_python
from hlopass.ir._constants import from_array
from hlopass.ir._dimensions import DIMENSION_ATTRIBUTES, Dimensions, read_dimensions
from hlopass.ir._locations import error_at, name_scope, source_location
from hlopass.ir._types import describe_types
from hlopass.ir._value import Value
from hlopass.ir._walk import (
    block_of,
    defining_op,
    inputs_of,
    is_used,
    may_refer_to_functions,
    referenced_symbols,
    rename_references,
    walk,
)

if TYPE_CHECKING:
    from hlopass.ir._function import Function
    from hlopass.ir._module import Module
    from hlopass.ir._region import Region

_TARGET_ATTRIBUTES = {
    "stablehlo.custom_call": "call_target_name",
    "stablehlo.composite": "name",
    "func.call": "callee",
}
_CALLEE_ATTRIBUTES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
TERMINATORS = frozenset({"func.return", "stablehlo.return", "sdy.return"})


def target_of(op: ir.Operation) -> str | None:
    name = _TARGET_ATTRIBUTES.get(op.name)
    return str(to_python(op.attributes[name])) if name else None


class Op:
    """An operation, and the `module` that it is in. Once it is erased, every use of it raises."""

    __slots__ = ("_address", "_live_at", "_name", "_raw", "module")

    def __init__(self, raw: ir.Operation, module: Module, _live_at: int = 0) -> None:
        self._raw = raw
        self._address = 0
        self._name = ""
        self._live_at = _live_at  # The op is live for as long as just this many things have been erased.
        self.module = module

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._raw == other._raw

    def __hash__(self) -> int:
        if not self._address:
            self._address = address_of(self._raw)
        return self._address

    def __repr__(self) -> str:
        return "<erased op>" if self.is_erased else f"<Op {self.name} at {self.location}>"

    @property
    def is_erased(self) -> bool:
        """Whether the op, or one around it, has been erased."""
        erased = self.module._erased
        if self._live_at != len(erased):
            if (self._address or self.__hash__()) in erased:
                return True
            self._live_at = len(erased)
        return False

    @property
    def raw(self) -> ir.Operation:
        """The MLIR operation, for what this class lacks. It is unchecked, and dies with the `Module`."""
        if self._live_at != len(self.module._erased) and self.is_erased:
            raise self.error(f"this '{self._raw.name}' was erased")
        return self._raw

    @property
    def name(self) -> str:
        """The op's name with its dialect, such as `stablehlo.add`."""
        if not self._name or self._live_at != len(self.module._erased):
            self._name = self.raw.name
        return self._name

    @property
    def target(self) -> str | None:
        """What a custom call, composite or call names; None for any other op."""
        return target_of(self.raw)

    @property
    def callee(self) -> Function | None:
        """The function that a call runs, or that a composite stands for; None for any other op."""
        name = _CALLEE_ATTRIBUTES.get(self.name)
        return self.module.function(self.attributes[name]) if name else None

    @property
    def operands(self) -> list[Value]:
        """The values that the op takes, in a new list."""
        return [Value(operand, self.module) for operand in self.raw.operands]

    @property
    def results(self) -> list[Value]:
        """The values that the op gives, in a new list."""
        return [Value(result, self.module, self._live_at) for result in self.raw.results]

    @property
    def result(self) -> Value:
        """The op's one result. Raises if it has another number of them."""
        results = self.raw.results
        if len(results) != 1:
            raise self.error(f"'{self.name}' has {len(results)} results, not one")
        return Value(results[0], self.module, self._live_at)

    @property
    def operand_types(self) -> list[ir.Type]:
        """The operands' types."""
        return [operand.type for operand in self.raw.operands]

    @property
    def result_types(self) -> list[ir.Type]:
        """The results' types."""
        return list(self.raw.results.types)

    @property
    def captures(self) -> list[Value]:
        """The outside values that the op's regions read, in order of first use."""
        return self.reads[len(self.raw.operands) :]

    @property
    def reads(self) -> list[Value]:
        """All that the op reads: its operands, and then its captures."""
        return [Value(value, self.module) for value in inputs_of(self.raw)]

    @property
    def regions(self) -> list[Region]:
        """The op's regions, such as a loop's condition and body."""
        return [self.module._region_of(self, index) for index in range(len(self.raw.regions))]

    @property
    def dimensions(self) -> Dimensions:
        """The dimension numbers of a `dot_general`, a gather, a scatter or a convolution, as plain values."""
        for name in DIMENSION_ATTRIBUTES:
            if (found := read_dimensions(self.attributes.raw(name))) is not None:
                return found
        raise self.error(f"'{self.name}' has no dimension numbers")

    @property
    def references(self) -> list[str]:
        """The symbols of the functions that the op calls or otherwise names."""
        return referenced_symbols(self.raw) if may_refer_to_functions(self.raw) else []

    @property
    def is_used(self) -> bool:
        """Whether anything reads one of the results."""
        return any(map(is_used, self.raw.results))

    @property
    def attributes(self) -> Attributes:
        """The op's attributes, to read and to set as Python values."""
        return OpAttributes(self)

    @property
    def parent(self) -> Op | None:
        """The op whose region holds this one."""
        parent = self.raw.parent
        return None if parent is None else Op(parent.operation, self.module, self._live_at)

    @property
    def region(self) -> Region:
        """The region that holds this op."""
        return self.module._region(self.raw.block)

    @property
    def function(self) -> Function:
        """The function that this op is in, or that it is."""
        op = self.raw
        while op.name != "func.func":
            if op == self.module._root:
                raise self.error(f"this '{self.name}' is in no function")
            op = op.parent
        return self.module._function(op.operation)

    def is_inside(self, other: Op) -> bool:
        """Whether a region of `other` holds this op, at any depth."""
        op = self.parent
        while op is not None and op != other:
            op = op.parent
        return op is not None

    def is_before(self, other: Op) -> bool:
        """Whether this op comes earlier than another of the same region."""
        if self.raw.block != other.raw.block:
            raise self.error(f"'{self.name}' and '{other.name}' are in different regions")
        return bool(self._raw.is_before_in_block(other._raw))

    @property
    def scope(self) -> str:
        """Where in the model the op is, as in `jit(step)/layer_3/attention`. It is empty if nothing says."""
        return name_scope(self._raw.location)

    @property
    def location(self) -> SourceLocation:
        """The line of the user's program that the op came from, or else its place in the module's file."""
        return source_location(self._raw.location, self.module.source)

    def error(self, message: str, *notes: str) -> HlopassError:
        """An error located at this op, for the caller to raise."""
        return error_at(self._raw.location, self.module.source, message, notes)

    def find(self, *names: str, target: str | None = None) -> list[Op]:
        """The ops nested in this one that have one of `names` (any, if none is given) and `target`."""
        root, wanted = self.raw, frozenset(names)
        found = walk(root, (lambda op: op.name in wanted) if wanted else None)
        if found and found[0] == root:
            del found[0]
        return self.module._live_ops(op for op in found if target is None or target_of(op) == target)

    def set_operand(self, index: int, value: ir.Value) -> None:
        """Make the op read another value at one position."""
        self._require_in_scope(value)
        operands = self.raw.operands
        operands[range(len(operands))[index]] = value  # The bindings do not check the index.
        self.module._history.revision += 1

    def redirect(self, symbols: Mapping[str, str]) -> None:
        """Where the op names a function that is a key of `symbols`, make it name that key's value."""
        rename_references(self.raw, symbols)
        self.module._history.revision += 1

    def move_before(self, other: Op) -> None:
        """Move this op within its function. Its inputs must still reach it, and its results their readers."""
        is_within_itself = other == self or (len(self.raw.regions) and other.is_inside(self))
        if other.module is not self.module or is_within_itself:
            raise self.error(f"cannot move '{self.name}' there")
        if self.raw.block != other.raw.block:
            for value in inputs_of(self._raw):
                other._require_in_scope(value)
            for user in (user for result in self.results for user in result.users):
                if not user._is_within(other.raw.block):
                    raise self.error(
                        f"'{user.name}' at {user.location} could no longer read this '{self.name}'"
                    )
        self._raw.move_before(other._raw)
        self.module._history.revision += 1

    @contextmanager
    def building(self) -> Iterator[None]:
        """Builders from `hlopass.dialects` called in this block insert before this op, at its location."""
        raw, history = self.raw, self.module._history
        history.revision += 1
        with raw.context, self._just_before(), raw.location:
            yield
        history.revision += 1

    def _require_in_scope(self, value: ir.Value) -> None:
        """Refuse a value that this op cannot see. Its use would dangle once its block is erased or copied."""
        self.module._require_live_value(value)
        if not self._is_within(block_of(value)):
            raise self.error(f"the value is not in scope at this '{self.name}'")

    def _is_within(self, block: ir.Block) -> bool:
        op = self.raw
        while op != self.module._root:
            if op.block == block:
                return True
            op = op.parent
        return False

    def _insert_marker(self) -> Op:
        """Insert an op that only marks a place, for the caller to erase."""
        token = stablehlo.TokenType.get(self.module.context)
        return self.insert_before("stablehlo.create_token", (), [token])

    def _just_before(self) -> ir.InsertionPoint:
        if self._raw == self.module._root:
            raise self.error("nothing can be inserted before the module itself")
        return ir.InsertionPoint(self.raw)

    def insert_before(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        result_types: Sequence[ir.Type] = (),
        attributes: Mapping[str, Any] | None = None,
        *,
        regions: int = 0,
    ) -> Op:
        """Create an op before this one, at this op's location."""
        raw, context = self.raw, self.module.context
        if not context.is_registered_operation(name):
            raise self.error(f"unknown op '{name}'")
        for operand in operands:
            self._require_in_scope(operand)
        types = [require_own(type, ir.Type, context) for type in result_types]
        attributes = attributes or {}
        converted = {key: to_attribute(value, context) for key, value in attributes.items()}
        created = ir.Operation.create(
            name, types, list(operands), converted, regions=regions, loc=raw.location, ip=self._just_before()
        ).operation
        [op] = self.module._live_ops([created])
        self.module._note_edit(name)
        try:
            for key in attributes:
                if key not in created.attributes:  # It was of the wrong kind.
                    op.attributes[key] = attributes[key]
        except HlopassError:
            self.module._bury(created)
            raise
        return op

    def insert_call(self, function: Function, operands: Sequence[ir.Value]) -> Op:
        """Create a call before this op."""
        callee = ir.FlatSymbolRefAttr.get(function.symbol, self.module.context)
        return self.insert_before("func.call", operands, function.type.results, {"callee": callee})

    def insert_constant(self, array: Any) -> Value:
        """Create a constant before this op."""
        value = from_array(array, self.module.context)
        return self.insert_before("stablehlo.constant", (), [value.type], {"value": value}).result

    def clone(self, before: Op | None = None) -> Op:
        """Copy this op, with the same operands, to just before `before` or itself."""
        if before is not None:
            if before.module is not self.module:
                raise self.error("cannot clone an op into another module")
            for value in inputs_of(self.raw):
                before._require_in_scope(value)
        self.module._note_edit(self.name)
        return Op(self.raw.clone(ip=(before or self)._just_before()).operation, self.module, self._live_at)

    def replace_with(self, *values: ir.Value) -> None:
        """Make the users of this op's results read `values`, and erase it."""
        results = self.results
        for value in values:
            self._require_in_scope(value)
        if [value.type for value in values] != [result.type for result in results]:
            raise self.error(
                f"the replacement gives {describe_types(value.type for value in values)}, "
                f"but '{self.name}' gives {describe_types(result.type for result in results)}"
            )
        for value in values:
            producer = defining_op(value)
            if producer is not None and any(read in results for read in (value, *producer.operands)):
                raise self.error(f"the replacement reads the result of the '{self.name}' that it replaces")
        for result, value in zip(results, values):
            result.replace_all_uses_with(value)
        self.erase()

    def erase(self) -> None:
        """Remove this op. Raises if its results are still used."""
        if self.is_used:
            user = next(user for result in self.results for user in result.users)
            raise self.error(f"cannot erase '{self.name}': '{user.name}' at {user.location} still uses it")
        if self.name in TERMINATORS or self._raw == self.module._root:
            raise self.error(f"cannot erase '{self.name}': its parent needs it")
        self.module._bury(self._raw, self._address)
