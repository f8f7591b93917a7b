"""Ops and values that are safe to hold across edits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxlib.mlir import ir
from numpy.typing import NDArray

from hlopass._errors import HlopassError, SourceLocation, abridged
from hlopass.ir._attributes import Attributes, dense_array, require_own, to_attribute, to_python
from hlopass.ir._constants import from_array, to_array
from hlopass.ir._jaxlib import address_of, attributes_of
from hlopass.ir._locations import error_at, source_location
from hlopass.ir._types import describe_types, dtype_of, is_static, shape_of
from hlopass.ir._walk import block_of, clone_op, defining_op, inputs_of, is_used, walk

if TYPE_CHECKING:
    from hlopass.ir._module import Module

_TARGET_ATTRIBUTES = {
    "stablehlo.custom_call": "call_target_name",
    "stablehlo.composite": "name",
    "func.call": "callee",
}
_TERMINATORS = frozenset({"func.return", "stablehlo.return", "sdy.return"})


def target_of(op: ir.Operation) -> str | None:
    name = _TARGET_ATTRIBUTES.get(op.name)
    return str(to_python(op.attributes[name])) if name else None


class Value(ir.Value):  # type: ignore[misc]
    """An SSA value. It is an MLIR value too, so the builders in `hlopass.dialects` take it."""

    def __init__(self, raw: ir.Value, module: Module) -> None:
        super().__init__(raw)
        self._module = module

    @property
    def producer(self) -> Op | None:
        """The op that defines this value, or None for an argument."""
        self._module._require_live_value(self)
        op = defining_op(self)
        return None if op is None else Op(op, self._module)

    def produced_by(self, name: str, target: str | None = None) -> Op | None:
        """The producer, if it is such an op."""
        op = self.producer
        return op if op is not None and op.name == name and target in (None, op.target) else None

    @property
    def users(self) -> list[Op]:
        self._module._require_live_value(self)
        return list(dict.fromkeys(Op(use.owner.operation, self._module) for use in self.uses))

    @property
    def shape(self) -> tuple[int, ...]:
        self._module._require_live_value(self)
        return shape_of(self.type)

    @property
    def dtype(self) -> np.dtype[Any]:
        self._module._require_live_value(self)
        return dtype_of(self.type)

    @property
    def constant(self) -> NDArray[Any] | None:
        """The value as an array, if it is a constant or a broadcast scalar constant."""
        if constant := self.produced_by("stablehlo.constant"):
            return to_array(constant.raw.attributes["value"])
        broadcast = self.produced_by("stablehlo.broadcast_in_dim")
        if broadcast and is_static(self.type) and not broadcast.operands[0].type.rank:
            scalar = broadcast.operands[0].constant
            return None if scalar is None else np.broadcast_to(scalar, self.shape)
        return None

    def replace_uses_with(self, other: ir.Value) -> None:
        """Make every user read `other`, except the op that computes `other` from this value."""
        self._module._require_live_value(self)
        self._module._require_live_value(other)
        if other == self:  # MLIR would loop for ever.
            return
        if other.type != self.type:
            message = f"cannot replace a {self.type} with a {other.type}"
            raise error_at(self.location, self._module.source, message)
        producer = defining_op(other)
        if block_of(other) != block_of(self):
            for user in self.users:
                if producer is None or user.raw != producer:
                    user._require_in_scope(other)
        if producer is None:
            self.replace_all_uses_with(other)
        else:
            self.replace_all_uses_except(other, producer)

    def __repr__(self) -> str:
        return f"<Value {self.type}>"


class Op:
    """An operation. Once it is erased, every use of it raises."""

    __slots__ = ("_address", "_raw", "module")

    def __init__(self, raw: ir.Operation, module: Module) -> None:
        self._raw = raw
        self._address = 0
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
        return (self._address or hash(self)) in self.module._erased

    @property
    def raw(self) -> ir.Operation:
        """The MLIR operation, for what this class lacks. It is unchecked, and dies with the `Module`."""
        if self.module._erased and self.is_erased:
            raise self.error(f"this '{self._raw.name}' was erased")
        return self._raw

    @property
    def name(self) -> str:
        return str(self.raw.name)

    @property
    def target(self) -> str | None:
        """What a custom call, composite or call names; None for any other op."""
        return target_of(self.raw)

    @property
    def operands(self) -> list[Value]:
        return [Value(operand, self.module) for operand in self.raw.operands]

    @property
    def results(self) -> list[Value]:
        return [Value(result, self.module) for result in self.raw.results]

    @property
    def result(self) -> Value:
        results = self.raw.results
        if len(results) != 1:
            raise self.error(f"'{self.name}' has {len(results)} results, not one")
        return Value(results[0], self.module)

    @property
    def is_used(self) -> bool:
        return any(map(is_used, self.raw.results))

    @property
    def attributes(self) -> Attributes:
        return _OpAttributes(self)

    @property
    def parent(self) -> Op | None:
        """The op whose region holds this one."""
        parent = self.raw.parent
        return None if parent is None else Op(parent.operation, self.module)

    @property
    def location(self) -> SourceLocation:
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
        return [Op(op, self.module) for op in found if target is None or target_of(op) == target]

    def set_operand(self, index: int, value: ir.Value) -> None:
        self._require_in_scope(value)
        operands = self.raw.operands
        operands[range(len(operands))[index]] = value  # The bindings do not check the index.

    @contextmanager
    def building(self) -> Iterator[None]:
        """Builders from `hlopass.dialects` called in this block insert before this op, at its location."""
        raw = self.raw
        with raw.context, self._just_before(), raw.location:
            yield

    def _require_in_scope(self, value: ir.Value) -> None:
        """A use from outside the block that defines a value would dangle once that is erased or copied."""
        self.module._require_live_value(value)
        block, op = block_of(value), self.raw
        while op != self.module._root:
            if op.block == block:
                return
            op = op.parent
        raise self.error(f"the value is not in scope at this '{self.name}'")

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
        op = Op(created, self.module)
        try:
            for key in attributes:
                if key not in created.attributes:  # It was of the wrong kind.
                    op.attributes[key] = attributes[key]
        except HlopassError:
            self.module._bury(created)
            raise
        return op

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
        return Op(clone_op(self.raw, (before or self)._just_before(), {}), self.module)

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
            if producer is not None and any(each in results for each in (value, *producer.operands)):
                raise self.error(f"the replacement reads the result of the '{self.name}' that it replaces")
        for result, value in zip(results, values):
            result.replace_all_uses_with(value)
        self.erase()

    def erase(self) -> None:
        """Remove this op. Raises if its results are still used."""
        if self.is_used:
            user = next(user for result in self.results for user in result.users)
            raise self.error(f"cannot erase '{self.name}': '{user.name}' at {user.location} still uses it")
        if self.name in _TERMINATORS or self.parent is None:
            raise self.error(f"cannot erase '{self.name}': its parent needs it")
        self.module._bury(self._raw)


class _OpAttributes(Attributes):
    def __init__(self, op: Op) -> None:
        self._op = op

    def raw(self, name: str) -> ir.Attribute | None:
        attributes = self._op.raw.attributes
        return attributes[name] if name in attributes else None  # noqa: SIM401  0.7.1 has no get().

    def _names(self) -> list[str]:
        return [name for name, _ in attributes_of(self._op.raw)]

    def _store(self, name: str, value: Any) -> None:
        attributes, context, old = self._op.raw.attributes, self._op.module.context, self.raw(name)
        if value is None:
            del attributes[name]
            return
        # MLIR silently drops an attribute that the op declares to be of another kind.
        attributes[name] = to_attribute(value, context, old)
        if name not in attributes and (array := dense_array(value, context)) is not None:
            attributes[name] = array
        if name not in attributes:
            if old is not None:
                attributes[name] = old
            raise self._op.error(
                f"the attribute '{name}' of '{self._op.name}' cannot be {abridged(repr(value))}",
                "pass an ir.Attribute of the kind that the op declares",
            )
