"""Collects the ops between an attention's matmuls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from hlopass.analysis import Constants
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
from hlopass.passes.raise_attention._sinks import Sink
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


def products_before(exponential: Op) -> list[Op]:
    """Return the matmuls that an exponential is of, through ops of the same size, or of that less a sink."""
    sizes, values = {math.prod(exponential.result.shape)}, exponential.operands
    found: dict[Op, None] = {}
    for _ in range(_DEEPEST_SOFTMAX):
        whole = (each for each in values if has_dtype(each.type) and math.prod(each.shape) in sizes)
        ops = [*filter(None, dict.fromkeys(each.producer for each in whole))]
        found |= {op: None for op in ops if op.name == _DOT}
        sinks = (Sink.of(op, each, ()) for op in ops for each in op.operands)
        sizes |= {math.prod(each.logits.shape) for each in sinks if each}
        values = [each for op in ops if op.name in _KNOWN or is_constraint(op) for each in op.operands]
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
        for use in readers_behind(each for op in sums for each in op.results)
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
                if op.name == _DOT and op.region == region and value in self.layouts:
                    self.exits += [use] * (use not in self.exits)
                if not (op.name in _KNOWN or is_constraint(op)) or len(op.results) > 1 or op.region != region:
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
        found, pending = set[Op](), [op.operands[position] for op, position in self.exits]
        while pending:
            value = pending.pop()
            if value in self.derived and (op := value.producer) and op not in found:
                found.add(op)
                pending += op.operands
        return found

    def leaks(self) -> list[Use]:
        """Return the other readers of what those ops compute."""
        inside = {*self.ops, *(op for op, _ in self.exits)}
        uses = (use for op in in_order(self.ops | {self.product}) for use in op.result.readers)
        return [use for use in uses if use.op not in inside]

    def _summed_axis(self) -> Factor:
        axes = {
            joined(
                by_dimension(self.layouts[value], self.shape_of(value))[dim]
                for dim in op.attributes["dimensions"]
            )
            for op in self.ops
            if op.name == "stablehlo.reduce" and (value := op.operands[0]) in self.layouts
        } - {()}
        if len(axes) != 1 or len(axis := axes.pop()) != 1:
            raise next(
                (used_elsewhere(op) for op, _ in self.leaks() if op.name not in _KNOWN),
                Obstacle("its scores are not normalized over one axis"),
            )
        if self.sink and self.sink.dims[self.sink.dim] != axis:
            raise Obstacle("its scores get one more element along an axis that is not normalized")
        return axis[0]

    def shape_of(self, value: Value) -> Sequence[int]:
        """Return the value's shape without the sink's column."""
        return self.sink.logits.shape if self.sink and self.sink.is_wide(value) else value.shape


def combiner_of(reduce: Op) -> str | None:
    """Name the op that a reduction applies. torch_xla follows `and` with a select of true and false."""
    [body] = reduce.regions
    [value] = body.returned
    if (select := value.produced_by("stablehlo.select")) and [
        each.constant for each in select.operands[1:]
    ] == [True, False]:
        value = select.operands[0]
    op = value.producer
    return op.name.removeprefix("stablehlo.") if op and set(op.operands) == set(body.arguments) else None
