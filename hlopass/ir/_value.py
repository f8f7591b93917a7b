"""Values, and the places where they are read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlopass.compat.mlir import address_of
from hlopass.ir._attributes import require_own
from hlopass.ir._constants import Array, to_array
from hlopass.ir._locations import error_at
from hlopass.ir._types import dtype_of, is_static, shape_of
from hlopass.ir._walk import block_of, defining_op, is_used

if TYPE_CHECKING:
    from hlopass.ir._module import Module
    from hlopass.ir._op import Op
    from hlopass.ir._region import Region


class Use(NamedTuple):
    """One operand of one `op`, at a `position`."""

    op: Op
    position: int

    def set(self, value: ir.Value) -> None:
        """Make the op read another value here."""
        self.op.set_operand(self.position, value)


class Value(ir.Value):  # type: ignore[misc]
    """An SSA value. It is an MLIR value too, so the builders in `hlopass.dialects` take it."""

    __slots__ = ("__dict__", "__weakref__", "_live_at", "_module")

    def __init__(self, raw: ir.Value, module: Module, _live_at: int = 0) -> None:
        ir.Value.__init__(self, raw)
        self._module = module
        self._live_at = _live_at  # As for an op.

    def __repr__(self) -> str:
        return f"<Value {self.type}>"

    @property
    def module(self) -> Module:
        """The module that the value is in."""
        return self._module

    @property
    def producer(self) -> Op | None:
        """The op that defines this value, or None for an argument."""
        raw = defining_op(self)
        op = None if raw is None else self._module._op(raw, self._live_at)
        if op is None or op.is_erased:
            self._module._require_live_value(self)
        return op

    def produced_by(self, name: str, target: str | None = None) -> Op | None:
        """Return the producer, if it is such an op."""
        op = self.producer
        return op if op is not None and op.name == name and (target is None or target == op.target) else None

    @property
    def index(self) -> int:
        """The value's number among its producer's results, or among its region's arguments."""
        is_argument = isinstance(self.owner, ir.Block)
        return int(ir.BlockArgument(self).arg_number if is_argument else ir.OpResult(self).result_number)

    @property
    def region(self) -> Region:
        """The region that defines this value."""
        self._module._require_live_value(self)
        return self._module._region(block_of(self))

    @property
    def users(self) -> list[Op]:
        """The ops that read the value, each once."""
        return list(dict.fromkeys(use.op for use in self.readers))

    @property
    def readers(self) -> list[Use]:
        """Each operand that is this value. An op that reads it twice is listed twice."""
        self._module._require_live_value(self)
        uses = list(self.uses)
        ops = self._module._live_ops(use.owner.operation for use in uses)
        return [Use(op, use.operand_number) for op, use in zip(ops, uses)]

    @property
    def is_erased(self) -> bool:
        """Whether its producer or its region has been erased, or the argument dropped."""
        owner = self.owner
        if isinstance(owner, ir.Block):
            return (
                address_of(self) in self._module._erased or self._module._op(owner.owner.operation).is_erased
            )
        return self._module._op(owner.operation).is_erased

    @property
    def is_used(self) -> bool:
        """Whether anything reads the value."""
        return is_used(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of a static tensor. Raises for any other type."""
        self._module._require_live_value(self)
        return shape_of(self.type)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        self._module._require_live_value(self)
        return dtype_of(self.type)

    @property
    def constant(self) -> Array | None:
        """The value as an array, if it is a constant or a broadcast scalar constant.

        A large constant with one repeated element is a read-only view of that element.
        """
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
        self._module._history.revision += 1
        if producer is None:
            self.replace_all_uses_with(other)
        else:
            self.replace_all_uses_except(other, producer)

    def wrap(self, build: Callable[[Value, Op], ir.Value]) -> Value:
        """Put new ops between this value and all who read it now, and return what those read instead.

        `build(value, place)` makes the ops with builders, or by inserting before `place`.
        """
        readers, producer = self.readers, self.producer
        # The bindings find an op's successor only by reading its whole block, so a marker stands in for it.
        place = (producer or self.region.first_op)._insert_marker()
        if producer:
            place.raw.move_after(producer.raw)
        with place.building():
            wrapped = self._module.value(build(self, place))
        place.erase()
        for op, position in readers:
            op.raw.operands[position] = wrapped
        return wrapped

    def change_type(self, type: ir.Type) -> None:
        """Give the value another type. If a function takes or returns it, its signature and calls follow.

        Nothing is converted, so the value's producer and its readers have to accept the new type.
        """
        self._module._require_live_value(self)
        self._module._history.revision += 1
        self.set_type(require_own(type, ir.Type, self._module.context))
        functions = [use.op.function for use in self.readers if use.op.name == "func.return"]
        if self.producer is None and self.region.op.name == "func.func":
            functions.append(self.region.op.function)
        for function in dict.fromkeys(functions):
            function._follow_body()
