"""The ops between an attention's matmuls, and what they compute."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from hlopass.analysis import Constants
from hlopass.ir import Op, Use, Value, has_dtype
from hlopass.passes.raise_attention._algebra import Atom, Polynomial
from hlopass.passes.raise_attention._claims import Test
from hlopass.passes.raise_attention._layouts import (
    Factor,
    Layout,
    Obstacle,
    by_dimension,
    covers,
    is_rearranging,
    is_rounding,
    joined,
    operand_layout,
    result_layout,
)
from hlopass.passes.raise_attention._sinks import Sink
from hlopass.rewrite import in_order
from hlopass.sharding import is_constraint

SCORES, WITH_SINK = Atom("scores"), "with sink"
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
        self._derived = {product.result}
        self._polynomials: dict[tuple[Value, Layout], Polynomial] = {}
        self._vanishing: set[Op] = set()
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
                if len(self._derived) > _MOST_OPS:
                    raise used_elsewhere(op)
                layout = self._layout_after(op, value) if value in self.layouts else None
                if op.result not in self._derived or (layout and op.result not in self.layouts):
                    pending.append(op.result)
                self._derived.add(op.result)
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
            if value in self._derived and (op := value.producer) and op not in found:
                found.add(op)
                pending += op.operands
        return found

    def leaks(self) -> list[Use]:
        """Return the other readers of what those ops compute. Ask once the exits have their polynomials."""
        inside = {*self.ops, *(op for op, _ in self.exits)}
        uses = (use for op in in_order(self.ops | {self.product}) for use in op.result.readers)
        return [use for use in uses if use.op not in inside and not self._vanishes(use.op)]

    def _vanishes(self, op: Op, depth: int = _DEEPEST_SOFTMAX) -> bool:
        """Whether all that comes of the op goes into scatters of zeros."""
        users = [user for each in op.results for user in each.users] if self._vanishing and depth else []
        return op in self._vanishing or bool(users and all(self._vanishes(each, depth - 1) for each in users))

    def _summed_axis(self) -> Factor:
        axes = {
            joined(
                by_dimension(self.layouts[value], self._shape(value))[dim]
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

    def _shape(self, value: Value) -> Sequence[int]:
        return self.sink.logits.shape if self.sink and self.sink.is_wide(value) else value.shape

    def polynomial(self, value: Value, layout: Layout) -> Polynomial:
        if (value, layout) not in self._polynomials:
            self._polynomials[value, layout] = self._expand(value, layout)
        return self._polynomials[value, layout]

    def _expand(self, value: Value, layout: Layout) -> Polynomial:
        op = value.producer
        if self.layouts.get(value, layout) != layout:
            raise Obstacle("its scores meet a transposed copy of themselves")
        if op == self.product:
            return Polynomial.of(SCORES)
        if op and self.sink and (found := self._around_the_sink(self.sink, op, layout)) is not None:
            return found
        if op and (is_rearranging(op) or is_rounding(op)):
            return self.polynomial(op.operands[0], operand_layout(op, layout))
        if value not in self._derived and (element := self.constants.element(value)) is not None:
            return Polynomial.of(float(element))
        if value not in self._derived and not value.shape:
            return Polynomial.of(Atom("outside", (value, layout), is_per_row=True))
        if op and op.name == "stablehlo.reduce" and value in self._derived:
            return self._reduced(op, layout)
        name = op.name.removeprefix("stablehlo.") if op else ""
        # A gradient may be scaled before it meets the scores, and a mask may be a sum of two.
        if (
            op
            and (value in self._derived or name in ("add", "divide", "multiply") or self._gates_a_product(op))
            and (found := self._computed(name, op, layout)) is not None
        ):
            return found
        if value in self._derived or (self.sink and self.sink.is_wide(value)):
            raise Obstacle(f"a '{name}' in it is no part of a softmax")
        return Polynomial.of(Atom("outside", (value, layout), not covers(layout, self.keys)))

    def _around_the_sink(self, sink: Sink, op: Op, layout: Layout) -> Polynomial | None:
        """Return the polynomial of an op that makes a wide value of a narrower one, or the reverse."""
        if sink.is_dropped_by(op):
            return self.polynomial(op.operands[0], layout)
        if len(op.results) > 1 or not sink.is_wide(op.result):
            return None
        if (element := self.constants.element(op.result)) is not None:
            return Polynomial.of(float(element))
        if layout != sink.layout or op.name == "stablehlo.transpose":
            raise Obstacle("its scores are rearranged while they have their sink")
        if op == sink.joining:
            if sink.value in self._derived:
                raise Obstacle("its sink is computed from its scores")
            return Polynomial.of(Atom(WITH_SINK, (self.polynomial(sink.logits, layout),)))
        if op.name == "stablehlo.broadcast_in_dim" and not sink.is_wide(op.operands[0]):
            dims = [
                dim
                for dim, size in zip(op.attributes["broadcast_dimensions"], op.operands[0].shape)
                if size > 1
            ]
            if sink.dim in dims:
                raise Obstacle("its logits are changed after they get their sink")
            return self.polynomial(op.operands[0], joined(sink.dims[dim] for dim in dims))
        if sink.is_added_by(op) and self.constants.element(op.operands[1]) == 0:
            # This is the weights' gradient. The sink has no value, so its own is zero.
            found = self.polynomial(op.operands[0], layout)
            is_zero_there = all(any(_is_by_key(*each) for each in term) for term in found.terms)
            return found if is_zero_there else None
        if op.name == "stablehlo.scatter" and self._scatters_zeros(sink, op):
            self._vanishing.add(op)
            return Polynomial()
        return None

    def _scatters_zeros(self, sink: Sink, op: Op) -> bool:
        """A maximum that is taken off each row passes back the sum of the row's gradient, which is zero."""
        target, _, updates = op.operands
        [body] = op.regions
        return (
            updates.shape == sink.value.shape
            and (body.returned[0] in body.arguments or combiner_of(op) == "add")
            and not self.polynomial(target, sink.layout).terms
            and not self.polynomial(updates, sink.rows).terms
        )

    def _gates_a_product(self, op: Op) -> bool:
        is_zeroed = op.name == "stablehlo.select" and self.constants.element(op.operands[2]) == 0
        kept = op.operands[1] if is_zeroed else None
        while kept is not None and kept.producer and is_rearranging(kept.producer):
            kept = kept.producer.operands[0]
        return kept is not None and kept.produced_by(_DOT) is not None

    def _computed(self, name: str, op: Op, layout: Layout) -> Polynomial | None:
        if name == "select":
            return self._selected(op, layout)
        if op.result not in self._derived and not any(
            self.constants.element(each) is not None for each in op.operands[name == "divide" :]
        ):
            return None
        match name, [self.polynomial(each, layout) for each in op.operands]:
            case "add", [left, right]:
                return left + right
            case "subtract", [left, right]:
                return left - right
            case "multiply", [left, right]:
                return left * right
            case "divide", [left, right]:
                return left * right.reciprocal()
            case "power", [base, exponent] if exponent.number == 2:
                return base * base
            case "negate", [only]:
                return Polynomial() - only
            case "maximum", [left, right] if -math.inf in (left.number, right.number):
                return right if left.number == -math.inf else left
            case "exponential" | "tanh", [only]:
                return Polynomial.of(Atom(name, (only,)))
        return None

    def _reduced(self, op: Op, layout: Layout) -> Polynomial:
        operand, start = op.operands
        inner = self.polynomial(operand, self._before_reducing(op, layout))
        match combiner_of(op), self.constants.element(start):
            case "add", 0:
                return (
                    inner.summed_over_keys()
                    if covers(self._before_reducing(op, layout), self.keys) > covers(layout, self.keys)
                    else inner
                )
            case "maximum", element if element == -math.inf and self._before_reducing(op, layout) != layout:
                return Polynomial.of(Atom("maximum", (inner,), is_per_row=True))
        raise Obstacle("a reduction in it is neither a sum nor a maximum")

    def _before_reducing(self, op: Op, layout: Layout) -> Layout:
        """JAX also sums over dimensions of size 1, which changes nothing."""
        shape, reduced = self._shape(op.operands[0]), op.attributes["dimensions"]
        if (size := math.prod(shape[dim] for dim in reduced)) == 1:
            return layout
        lacks_the_sink = self.sink and not self.sink.is_wide(op.operands[0])
        if size != self.keys.size or covers(layout, self.keys) or lacks_the_sink:
            raise Obstacle("a reduction in it is not over the keys")
        kept, keys = (
            iter(by_dimension(layout, op.result.shape)),
            iter(by_dimension((self.keys,), [shape[dim] for dim in sorted(reduced)])),
        )
        return joined([next(keys if dim in reduced else kept) for dim in range(len(shape))])

    def _selected(self, op: Op, layout: Layout) -> Polynomial | None:
        condition, *branches = op.operands
        if_true, if_false = (self.polynomial(each, layout) for each in branches)
        if condition in self._derived:
            logits = self._all_infinite(condition, layout)
            return (
                Polynomial.of(Atom("has keys", (logits,), is_per_row=True)) * if_false
                if logits and if_true.number == 0
                else None
            )
        kept, fill = (if_true, if_false.number) if if_true.number is None else (if_false, if_true.number)
        if fill is None or (self.sink and self.sink.is_wide(op.result)):
            return None
        test = Test.of(condition, layout if condition.shape else (), kept is if_true)
        return (
            Polynomial.of(Atom("indicator", (test,))) * kept
            if fill == 0
            else Polynomial.of(Atom("masked", (test, kept, fill)))
        )

    def _all_infinite(self, value: Value, layout: Layout) -> Polynomial | None:
        """Return the logits, if the value says for each row whether all of them are minus infinity."""
        test = Test.of(value, layout, holds=True)
        every = test.value.produced_by("stablehlo.reduce")
        if (
            not every
            or not test.holds
            or combiner_of(every) != "and"
            or not self.constants.element(every.operands[1])
        ):
            return None
        each = Test.of(every.operands[0], self._before_reducing(every, test.layout), holds=True)
        compare = each.value.produced_by("stablehlo.compare")
        if not compare or not each.holds or compare.attributes["comparison_direction"] != "EQ":
            return None
        logits, other = (self.polynomial(operand, each.layout) for operand in compare.operands)
        return logits if other.number == -math.inf else None


def _is_by_key(atom: Atom, power: int) -> bool:
    return atom.kind == "outside" and not atom.is_per_row and power > 0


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
