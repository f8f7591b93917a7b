"""Collects the ops between an attention's matmuls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hlopass.analysis import Constants, reachable
from hlopass.ir import Op, Use, Value, has_dtype
from hlopass.passes.raise_attention._layouts import (
    Factor,
    Layout,
    Obstacle,
    by_dimension,
    is_rearranging,
    joined,
    result_layout,
)
from hlopass.rewrite import in_order
from hlopass.sharding import is_constraint

_DOT = "stablehlo.dot_general"
_ARITHMETIC = """
    add and broadcast_in_dim compare concatenate convert divide exponential maximum multiply negate not power
    reduce reshape select slice subtract tanh transpose
"""
_KNOWN = frozenset(f"stablehlo.{name}" for name in _ARITHMETIC.split())
_BETWEEN = frozenset(f"stablehlo.{name}" for name in ("add", "convert", "maximum", "select"))
_DEEPEST_SOFTMAX = 32
_MOST_OPS = 400


@dataclass(frozen=True)
class Sink:
    """One more logit in each row, which takes a share of the softmax and has no value.

    A value that has it is *wide*. It gets the layout that it would have without it, so that the proof of a
    softmax and its gradient is the usual one.
    """

    joining: Op
    """The concatenation of the logits and the sink."""
    position: int
    """The number of the sink among its operands."""
    layout: Layout
    """That of the logits."""

    @classmethod
    def of(cls, op: Op, logits: Value, layout: Layout) -> Sink | None:
        if op.name != "stablehlo.concatenate" or len(op.operands) != 2:
            return None
        sink = cls(op, 1 - op.operands.index(logits), layout)
        return sink if sink.value.shape[sink.dim] == 1 < logits.shape[sink.dim] else None

    @property
    def value(self) -> Value:
        return self.joining.operands[self.position]

    @property
    def logits(self) -> Value:
        return self.joining.operands[1 - self.position]

    @property
    def dim(self) -> int:
        return int(self.joining.attributes["dimension"])

    @property
    def rows(self) -> Layout:
        """The layout of the sink, and of its gradient."""
        return joined(factors for dim, factors in enumerate(self.dims) if dim != self.dim)

    @property
    def dims(self) -> list[Layout]:
        return by_dimension(self.layout, self.logits.shape)

    def is_wide(self, value: Value) -> bool:
        return value.shape == self.joining.result.shape

    def is_dropped_by(self, op: Op) -> bool:
        return self._slices(op, self.logits, 1 - self.position)

    def is_picked_by(self, op: Op) -> bool:
        return self._slices(op, self.value, self.position * self.logits.shape[self.dim])

    def is_added_by(self, op: Op) -> bool:
        """Whether the op pads a value that is shaped as the logits at the sink's place."""
        return (
            op.name == "stablehlo.pad"
            and op.operands[0].shape == self.logits.shape
            and [list(op.attributes[edge]) for edge in ("edge_padding_low", "edge_padding_high")]
            == [self._along(1 - self.position), self._along(self.position)]
            and self.is_wide(op.result)
        )

    def _slices(self, op: Op, like: Value, start: int) -> bool:
        return (
            op.name == "stablehlo.slice"
            and self.is_wide(op.operands[0])
            and op.result.shape == like.shape
            and list(op.attributes["start_indices"]) == self._along(start)
            and set(op.attributes["strides"]) == {1}
        )

    def _along(self, amount: int) -> list[int]:
        return [amount * (dim == self.dim) for dim in range(len(self.logits.shape))]


def products_before(exponential: Op) -> list[Op]:
    """Return the matmuls that an exponential is of, through ops of the same size, or of that less a sink."""
    sizes, values = {math.prod(exponential.result.shape)}, exponential.operands
    found: dict[Op, None] = {}
    for _ in range(_DEEPEST_SOFTMAX):
        whole = (value for value in values if has_dtype(value.type) and math.prod(value.shape) in sizes)
        ops = [*filter(None, dict.fromkeys(value.producer for value in whole))]
        found |= {op: None for op in ops if op.name == _DOT}
        sinks = (Sink.of(op, operand, ()) for op in ops for operand in op.operands)
        sizes |= {math.prod(sink.logits.shape) for sink in sinks if sink}
        values = [operand for op in ops if op.name in _KNOWN or is_constraint(op) for operand in op.operands]
    return list(found)


def is_normalized(exponential: Op) -> bool:
    """Whether something is divided by a sum of the exponentials, as in a softmax and not in a SiLU."""

    def readers_behind(values: Iterable[Value]) -> Iterator[Use]:
        pending, seen = list(values), set[Op]()
        while pending and len(seen) < _MOST_OPS:
            for use in pending.pop().readers:
                yield use
                if use.op not in seen and (use.op.name in _BETWEEN or is_rearranging(use.op)):
                    seen.add(use.op)
                    pending += use.op.results

    sums = {use.op for use in readers_behind(exponential.results) if use.op.name == "stablehlo.reduce"}
    return any(
        (use.op.name, use.position) == ("stablehlo.divide", 1)
        for use in readers_behind(result for op in sums for result in op.results)
    )


def used_elsewhere(op: Op) -> Obstacle:
    return Obstacle(f"its scores are used elsewhere, by the '{op.name}' at {op.location}")


class Scores:
    """All that is computed from one matmul's result, up to the next matmuls."""

    def __init__(self, product: Op, constants: Constants) -> None:
        self.product, self.constants = product, constants
        self._size = math.prod(product.result.shape)
        self.layouts: dict[Value, Layout] = {product.result: (Factor(1, self._size),)}
        """Those of the values that are as large as the scores."""
        self.exits: list[Use] = []
        """The matmuls that read them."""
        self.sink: Sink | None = None
        self.derived = {product.result}
        """The values that are computed from the scores."""
        self._spread()
        self.ops = self._ops_before_exits()
        """Those that lead from the scores to the matmuls."""
        self.keys = self._summed_axis()

    def _spread(self) -> None:
        pending, region = [self.product.result], self.product.region
        while pending:
            value = pending.pop()
            for use in value.readers:
                op = use.op
                if op.region != region:
                    continue
                if op.name == _DOT and value in self.layouts and use not in self.exits:
                    self.exits.append(use)
                if not (op.name in _KNOWN or is_constraint(op)) or len(op.results) > 1:
                    continue
                if len(self.derived) > _MOST_OPS:
                    raise used_elsewhere(op)
                layout = self._layout_after(op, value) if value in self.layouts else None
                if op.result not in self.derived or (layout and op.result not in self.layouts):
                    pending.append(op.result)
                self.derived.add(op.result)
                if layout:
                    self.layouts.setdefault(op.result, layout)

    def _layout_after(self, op: Op, operand: Value) -> Layout | None:
        """Return the layout of the op's result, if that is as large as the scores."""
        sink = self.sink = self.sink or Sink.of(op, operand, self.layouts[operand])
        if sink and (sink.is_wide(operand) or sink.is_wide(op.result)):
            is_wide = sink.is_wide(op.result) and op.name != "stablehlo.transpose"
            return sink.layout if is_wide or sink.is_dropped_by(op) else None
        is_whole = math.prod(op.result.shape) == self._size
        return result_layout(op, self.layouts[operand]) if is_whole else None

    def _ops_before_exits(self) -> set[Op]:
        def makers(values: Iterable[Value]) -> list[Op]:
            return [value.producer for value in values if value in self.derived and value.producer]

        return reachable(makers(op.operands[at] for op, at in self.exits), lambda op: makers(op.operands))

    def leaks(self) -> list[Use]:
        """Return the other readers of what those ops compute."""
        inside = {*self.ops, *(op for op, _ in self.exits)}
        uses = (use for op in in_order(self.ops | {self.product}) for use in op.result.readers)
        return [use for use in uses if use.op not in inside]

    def _summed_axis(self) -> Factor:
        axes = {
            joined(self._dims_of(value)[dim] for dim in op.attributes["dimensions"])
            for op in self.ops
            if op.name == "stablehlo.reduce" and (value := op.operands[0]) in self.layouts
        } - {()}
        if len(axes) != 1 or len(axis := axes.pop()) != 1:
            unknown = (used_elsewhere(op) for op, _ in self.leaks() if op.name not in _KNOWN)
            raise next(unknown, Obstacle("its scores are not normalized over one axis"))
        if self.sink and self.sink.dims[self.sink.dim] != axis:
            raise Obstacle("its scores get one more element along an axis that is not normalized")
        return axis[0]

    def _dims_of(self, value: Value) -> list[Layout]:
        return by_dimension(self.layouts[value], self.shape_of(value))

    def shape_of(self, value: Value) -> Sequence[int]:
        """Return the value's shape without the sink's column."""
        return self.sink.logits.shape if self.sink and self.sink.is_wide(value) else value.shape
