"""Writes the values between an attention's matmuls as polynomials, so that all softmaxes look alike.

The values that are not mere sums and products are *atoms*. Each framework spells the gradient of a softmax in
its own way. Multiplied out, all are the same polynomial.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hlopass.ir import Op, Use, Value
from hlopass.passes.raise_attention._layouts import (
    Layout,
    Obstacle,
    Test,
    by_dimension,
    combiner_of,
    covers,
    is_rearranging,
    is_rounding,
    joined,
    operand_layout,
    wide_places,
)
from hlopass.passes.raise_attention._scores import Scores, Sink

_MOST_TERMS = 64
_LONGEST_VANISHING_CHAIN = 32


@dataclass(frozen=True)
class Atom:
    kind: str
    parts: tuple[Any, ...] = ()
    is_per_row: bool = False
    """Whether it is the same for every key."""

    @property
    def is_indicator(self) -> bool:
        """Whether it is 0 or 1, and so equal to its own square."""
        return self.kind in ("indicator", "has keys")


Monomial = frozenset[tuple[Atom, int]]


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        sums: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
        self._hash = hash(frozenset(self.terms))
        if len(self.terms) > _MOST_TERMS:
            raise Obstacle("too much is computed from its scores")

    @classmethod
    def of(cls, item: Atom | float) -> Polynomial:
        return cls([(frozenset([(item, 1)]), 1.0) if isinstance(item, Atom) else (frozenset(), item)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * Polynomial.of(-1.0)

    def __mul__(self, other: Polynomial) -> Polynomial:
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return Polynomial((_product(first, second), a * b) for (first, a), (second, b) in pairs)

    def reciprocal(self) -> Polynomial:
        if len(self.terms) != 1 or any(atom.is_indicator for atom in self.atoms):
            raise Obstacle("its scores are divided by more than a sum")
        [(monomial, coefficient)] = self.terms.items()
        return Polynomial([(frozenset((atom, -power) for atom, power in monomial), 1 / coefficient)])

    def summed_over_keys(self) -> Polynomial:
        """Return the sum over the keys, with what is the same for every key moved out of it."""
        terms = []
        for monomial, coefficient in self.terms.items():
            outside = frozenset(pair for pair in monomial if pair[0].is_per_row)
            total = Atom("sum", (monomial - outside,), is_per_row=True)
            terms.append((_product(outside, frozenset([(total, 1)])), coefficient))
        return Polynomial(terms)

    def ratio_to(self, other: Polynomial) -> float | None:
        """Return the number that `other` has to be multiplied by to give this, if there is one."""
        if not self.terms or self.terms.keys() != other.terms.keys():
            return None
        first, *rest = (coefficient / other.terms[monomial] for monomial, coefficient in self.terms.items())
        return first if all(math.isclose(first, ratio) for ratio in rest) else None

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    @property
    def number(self) -> float | None:
        return None if self.atoms else sum(self.terms.values())

    def linear_terms(self) -> dict[Atom, float]:
        """Return each atom with its coefficient. A constant term is left out, since a softmax ignores it."""
        if any([power for _, power in monomial] not in ([], [1]) for monomial in self.terms):
            raise Obstacle("its logits are not a sum of scores and masks")
        return {atom: coefficient for monomial, coefficient in self.terms.items() for atom, _ in monomial}


def _product(first: Monomial, second: Monomial) -> Monomial:
    powers = dict(first)
    for atom, power in second:
        powers[atom] = 1 if atom.is_indicator else powers.get(atom, 0) + power
    return frozenset(pair for pair in powers.items() if pair[1])


SCORES, WITH_SINK = Atom("scores"), "with sink"


class Polynomials:
    """`of(value, layout)` is the value as a polynomial in the scores and in what comes from outside them."""

    def __init__(self, scores: Scores) -> None:
        self.scores, self._constants = scores, scores.constants
        self._sink, self._keys = scores.sink, scores.keys
        self._polynomials: dict[tuple[Value, Layout], Polynomial] = {}
        self._vanishing: set[Op] = set()

    def leaks(self) -> list[Use]:
        """Return the scores' leaks that have an effect. Ask once the exits have their polynomials."""
        return [use for use in self.scores.leaks() if not self._vanishes(use.op)]

    def _vanishes(self, op: Op, depth: int = _LONGEST_VANISHING_CHAIN) -> bool:
        """Whether all that comes of the op goes into scatters of zeros."""
        users = [user for result in op.results for user in result.users] if self._vanishing and depth else []
        return op in self._vanishing or bool(users and all(self._vanishes(user, depth - 1) for user in users))

    def of(self, value: Value, layout: Layout) -> Polynomial:
        if (value, layout) not in self._polynomials:
            self._polynomials[value, layout] = self._expand(value, layout)
        return self._polynomials[value, layout]

    def _expand(self, value: Value, layout: Layout) -> Polynomial:
        op, is_derived = value.producer, value in self.scores.derived
        if self.scores.layouts.get(value, layout) != layout:
            raise Obstacle("its scores meet a transposed copy of themselves")
        if op == self.scores.product:
            return Polynomial.of(SCORES)
        if op and self._sink and (found := self._around_the_sink(self._sink, op, layout)) is not None:
            return found
        if op and (is_rearranging(op) or is_rounding(op)):
            return self.of(op.operands[0], operand_layout(op, layout))
        if not is_derived and (element := self._constants.element(value)) is not None:
            return Polynomial.of(float(element))
        if not is_derived and not value.shape:
            return Polynomial.of(Atom("outside", (value, layout), is_per_row=True))
        name = op.name.removeprefix("stablehlo.") if op else ""
        if op and name == "reduce" and is_derived:
            return self._reduced(op, layout)
        # A gradient may be scaled before it meets the scores, and a mask may be a sum of two.
        is_open = is_derived or name in ("add", "divide", "multiply") or (op and self._gates_a_product(op))
        if op and is_open and (found := self._computed(name, op, layout)) is not None:
            return found
        if is_derived or (self._sink and self._sink.is_wide(value)):
            raise Obstacle(f"a '{name}' in it is no part of a softmax")
        return Polynomial.of(Atom("outside", (value, layout), not covers(layout, self._keys)))

    def _around_the_sink(self, sink: Sink, op: Op, layout: Layout) -> Polynomial | None:
        """Return the polynomial of an op that makes a wide value of a narrower one, or the reverse."""
        if sink.is_dropped_by(op):
            return self.of(op.operands[0], layout)
        if len(op.results) > 1 or not sink.is_wide(op.result):
            return None
        if (element := self._constants.element(op.result)) is not None:
            return Polynomial.of(float(element))
        if layout != sink.layout or op.name == "stablehlo.transpose":
            raise Obstacle("its scores are rearranged while they have their sink")
        if op == sink.joining:
            if sink.value in self.scores.derived:
                raise Obstacle("its sink is computed from its scores")
            return Polynomial.of(Atom(WITH_SINK, (self.of(sink.logits, layout),)))
        if op.name == "stablehlo.broadcast_in_dim" and not sink.is_wide(op.operands[0]):
            dims = wide_places(op).values()
            if sink.dim in dims:
                raise Obstacle("its logits are changed after they get their sink")
            return self.of(op.operands[0], joined(sink.dims[dim] for dim in dims))
        if sink.is_added_by(op) and self._constants.element(op.operands[1]) == 0:
            # This is the weights' gradient. The sink has no value, so its own is zero.
            found = self.of(op.operands[0], layout)
            is_zero_there = all(any(_is_by_key(*pair) for pair in term) for term in found.terms)
            return found if is_zero_there else None
        if op.name == "stablehlo.scatter" and self._scatters_zeros(sink, op):
            self._vanishing.add(op)
            return Polynomial()
        return None

    def _scatters_zeros(self, sink: Sink, op: Op) -> bool:
        """Whether it scatters only zeros. A row's maximum passes back the sum of its gradient, which is 0."""
        target, _, updates = op.operands
        [body] = op.regions
        return (
            updates.shape == sink.value.shape
            and (body.returned[0] in body.arguments or combiner_of(op) == "add")
            and not self.of(target, sink.layout).terms
            and not self.of(updates, sink.rows).terms
        )

    def _gates_a_product(self, op: Op) -> bool:
        is_zeroed = op.name == "stablehlo.select" and self._constants.element(op.operands[2]) == 0
        return is_zeroed and _is_a_product(op.operands[1])

    def _computed(self, name: str, op: Op, layout: Layout) -> Polynomial | None:
        if name == "select":
            return self._selected(op, layout)
        scales = (self._constants.element(operand) is not None for operand in op.operands[name == "divide" :])
        # The weights' gradient is a product of two matrices, and dropout multiplies it.
        drops = name == "multiply" and any(map(_is_a_product, op.operands))
        if op.result not in self.scores.derived and not (drops or any(scales)):
            return None
        match name, [self.of(operand, layout) for operand in op.operands]:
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
        before = self._before_reducing(op, layout)
        inner = self.of(operand, before)
        match combiner_of(op), self._constants.element(start):
            case "add", 0:
                is_over_keys = covers(before, self._keys) and not covers(layout, self._keys)
                return inner.summed_over_keys() if is_over_keys else inner
            case "maximum", element if element == -math.inf and before != layout:
                return Polynomial.of(Atom("maximum", (inner,), is_per_row=True))
        raise Obstacle("a reduction in it is neither a sum nor a maximum")

    def _before_reducing(self, op: Op, layout: Layout) -> Layout:
        """Return the layout of a reduction's operand, which has the keys too."""
        shape, reduced = self.scores.shape_of(op.operands[0]), op.attributes["dimensions"]
        if (size := math.prod(shape[dim] for dim in reduced)) == 1:
            return layout  # JAX also sums over dimensions of size 1, which changes nothing.
        lacks_the_sink = self._sink and not self._sink.is_wide(op.operands[0])
        if size != self._keys.size or covers(layout, self._keys) or lacks_the_sink:
            raise Obstacle("a reduction in it is not over the keys")
        kept = iter(by_dimension(layout, op.result.shape))
        keys = iter(by_dimension((self._keys,), [shape[dim] for dim in sorted(reduced)]))
        return joined([next(keys if dim in reduced else kept) for dim in range(len(shape))])

    def _selected(self, op: Op, layout: Layout) -> Polynomial | None:
        condition, *branches = op.operands
        if_true, if_false = (self.of(branch, layout) for branch in branches)
        if condition in self.scores.derived:
            logits = self._all_infinite(condition, layout)
            if not logits or if_true.number != 0:
                return None
            return Polynomial.of(Atom("has keys", (logits,), is_per_row=True)) * if_false
        kept, fill = (if_true, if_false.number) if if_true.number is None else (if_false, if_true.number)
        if fill is None or (self._sink and self._sink.is_wide(op.result)):
            return None
        test = Test.of(condition, layout if condition.shape else (), kept is if_true)
        if fill == 0:
            return Polynomial.of(Atom("indicator", (test,))) * kept
        return Polynomial.of(Atom("masked", (test, kept, fill)))

    def _all_infinite(self, value: Value, layout: Layout) -> Polynomial | None:
        """Return the logits, if the value says for each row whether all of them are minus infinity."""
        test = Test.of(value, layout, holds=True)
        every = test.value.produced_by("stablehlo.reduce") if test.holds else None
        if not every or combiner_of(every) != "and" or not self._constants.element(every.operands[1]):
            return None
        by_key = Test.of(every.operands[0], self._before_reducing(every, test.layout), holds=True)
        compare = by_key.value.produced_by("stablehlo.compare")
        if not compare or not by_key.holds or compare.attributes["comparison_direction"] != "EQ":
            return None
        logits, other = (self.of(operand, by_key.layout) for operand in compare.operands)
        return logits if other.number == -math.inf else None


def _is_a_product(value: Value) -> bool:
    """Whether the value is a matmul's result, perhaps rounded or in another order."""
    size = math.prod(value.shape)
    while (op := value.producer) and (is_rearranging(op) or is_rounding(op)):
        value = op.operands[0]
    return value.produced_by("stablehlo.dot_general") is not None and math.prod(value.shape) == size


def _is_by_key(atom: Atom, power: int) -> bool:
    return atom.kind == "outside" and not atom.is_per_row and power > 0
