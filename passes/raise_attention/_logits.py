"""Takes the logits apart into the scores, and what masks and biases them.

The masks are either *proved* to be a band with padding, or *given* to the kernel as data, with any bias.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hlopass.analysis import Constants
from hlopass.composites import EmptyRows, Term, operands_of_draw
from hlopass.ir import Value
from hlopass.passes.raise_attention._layouts import Layout, Obstacle, Test, View, is_rearranging, is_rounding
from hlopass.passes.raise_attention._masks import Mask, MaskReader
from hlopass.passes.raise_attention._polynomials import SCORES, Atom, Polynomial

# A penalty this large swallows any score that it is added to.
_SWALLOWING = -1e30
_NO_SUM = "its logits are not a sum of scores and masks"


class LogitsReader(abc.ABC):
    """Finds the scale and the cap in the logits, and hands each bias and mask to its subclass."""

    def __init__(self, *, ignores_offsets: bool) -> None:
        # A small constant in the logits changes nothing, unless a sink or a mild fill competes with them.
        self._largest_offset = int(ignores_offsets)
        self.scale = 1.0
        self.factor: tuple[Value, int] | None = None
        """A run-time scalar that scales the scores too, with its power."""
        self.cap: float | None = None
        self.slope = Polynomial.of(1.0)
        """The derivative of the logits by the scores, but for a constant factor."""
        self.selects: list[tuple[Test, float]] = []
        """The masks that replace logits, each with what it puts in their place."""

    def read(self, logits: Polynomial, scale: float = 1.0) -> None:
        """Note each part, from the scores outwards."""
        terms = self._without_factors(logits).linear_terms()
        scored = [atom for atom in terms if atom.kind != "outside"]
        if len(scored) != 1 or abs(logits.terms.get(frozenset(), 0)) > self._largest_offset:
            raise Obstacle(_NO_SUM)
        self._read_scored(scored[0], scale * terms.pop(scored[0]))
        for atom, coefficient in terms.items():
            self._add(atom.parts[0], atom.parts[1], scale * coefficient)
        if not math.isfinite(self.scale):
            raise Obstacle(_NO_SUM)

    def _read_scored(self, atom: Atom, factor: float) -> None:
        if atom == SCORES:
            self.scale *= factor
        elif atom.kind == "tanh" and factor > 0 and (inner := atom.parts[0].ratio_to(Polynomial.of(SCORES))):
            self.scale, self.cap = self.scale * inner * factor, factor
            self.slope -= Polynomial.of(atom) * Polynomial.of(atom)
        elif atom.kind == "masked" and factor > 0:
            test, kept, fill = atom.parts
            self.read(kept, factor)
            self.selects.append((test, factor * fill))
            self._select(test, factor * fill)
        else:
            raise Obstacle(_NO_SUM)

    def _without_factors(self, logits: Polynomial) -> Polynomial:
        """Note a run-time scalar by which the scores are multiplied, and leave it out."""
        scaled = [term for term in logits.terms if (SCORES, 1) in term and len(term) > 1]
        if len(scaled) != 1 or len(scaled[0]) > 2 or not any(is_scalar(atom) for atom, _ in scaled[0]):
            return logits
        factors = scaled[0] - {(SCORES, 1)}
        [self.factor] = [(atom.parts[0], power) for atom, power in factors]
        self.slope *= Polynomial([(factors, 1.0)])
        return Polynomial(
            (term - factors if term == scaled[0] else term, value) for term, value in logits.terms.items()
        )

    def is_only(self, test: Test) -> bool:
        """Whether that mask selects minus infinity, and no other selects."""
        return self.selects == [(test, -math.inf)]

    @abc.abstractmethod
    def _add(self, value: Value, layout: Layout, scale: float) -> None: ...

    @abc.abstractmethod
    def _select(self, test: Test, fill: float) -> None: ...

    @abc.abstractmethod
    def allow(self, gates: Collection[Test]) -> bool:
        """Whether the kernel can give the scores' gradient when it is zeroed under these masks."""


class Proved(LogitsReader):
    def __init__(self, reader: MaskReader, *, has_sink: bool) -> None:
        super().__init__(ignores_offsets=not has_sink)
        self._reader, self._has_sink = reader, has_sink
        self._penalties: list[tuple[Mask, float]] = []

    def _add(self, value: Value, layout: Layout, scale: float) -> None:
        self._penalties += self._reader.bias(value, layout, scale)

    def _select(self, test: Test, fill: float) -> None:
        if fill > self._reader.least_penalty:
            raise Obstacle("it selects a mask whose values are not low enough")
        self._penalties.append((self._reader.mask(test), fill))

    def allow(self, gates: Collection[Test]) -> bool:
        selected = {self._reader.mask(test) for test, _ in self.selects}
        return not gates or set(map(self._reader.mask, gates)) == selected

    def is_only(self, test: Test) -> bool:
        return super().is_only(test) and len(self._penalties) == 1

    def mask(self) -> Mask:
        mask = functools.reduce(Mask.__and__, (mask for mask, _ in self._penalties), Mask())
        tokens = self._reader.tokens
        if not all(tokens.restart_with(positions, mask.segments) for positions in mask.positions):
            raise Obstacle("its mask is not provably a band, as its positions may be any")
        if mask.lowest > min(0, mask.highest) or mask.highest < tokens.queries.size - tokens.keys.size:
            raise Obstacle("its mask leaves some query no key at all")
        if len(mask.segments) > 1:
            raise Obstacle("its mask compares more than one kind of segment")
        return mask

    def empty_rows(self, *, is_safe: bool, is_gated: bool, has_gradient: bool) -> EmptyRows:
        if not (mask := self.mask()).tests and not mask.segments:
            return EmptyRows.IMPOSSIBLE
        if self._has_sink:
            return EmptyRows.ZERO
        penalties = [penalty for hidden, penalty in self._penalties if hidden != Mask()]
        is_selected = len(self.selects) == len(self._penalties)
        if set(penalties) == {-math.inf}:
            if is_safe or not (self.selects and is_gated and has_gradient):
                return EmptyRows.ZERO if is_safe else EmptyRows.NAN
            if is_selected:
                return EmptyRows.GATED_NAN
        # Selects of one fill leave the same row as a single select does. Added penalties would pile up.
        is_level = len(set(penalties)) == 1 if is_selected else len(penalties) == 1
        if is_level and (is_selected or penalties[0] <= _SWALLOWING):
            return EmptyRows.MEAN if is_selected and is_gated else EmptyRows.MEAN_WITH_GRADIENT
        raise Obstacle("a row that is all padding would depend on how its masks add up")


class GivenTerm(NamedTuple):
    kind: Term
    operands: tuple[Test | View, ...]
    """A mask is a `Test`, and comes first."""
    fill: float = 0.0
    whole: View | None = None
    """The select that an `add_where` was made of."""

    @property
    def masks(self) -> set[Test]:
        return {operand for operand in self.operands if isinstance(operand, Test)}


class Given(LogitsReader):
    def __init__(self, constants: Constants) -> None:
        super().__init__(ignores_offsets=False)
        self._constants = constants
        self.terms: list[GivenTerm] = []

    def _add(self, value: Value, layout: Layout, scale: float) -> None:
        self.terms += self._summands(View(value, layout, scale))

    def _summands(self, view: View) -> Iterator[GivenTerm]:
        """Yield a term for each part of a sum or a select, so that the larger whole is never built."""
        view = _unarranged(view)
        op = view.value.producer
        if op and op.name == "stablehlo.add":
            for summand in op.operands:
                yield from self._summands(view._replace(value=summand))
            return
        if op and op.name == "stablehlo.select" and op.operands[0].shape:
            condition, *branches = op.operands
            for holds, (kept, other) in ((True, branches), (False, branches[::-1])):
                if (element := self._constants.element(other)) is not None:
                    operands = Test.of(condition, view.layout, holds), _unarranged(view._replace(value=kept))
                    yield GivenTerm(Term.ADD_WHERE, operands, view.scale * float(element), view)
                    return
        yield GivenTerm(Term.ADD, (view,))

    def _select(self, test: Test, fill: float) -> None:
        self.terms.append(GivenTerm(Term.KEEP, (test,), fill))

    def allow(self, gates: Collection[Test]) -> bool:
        return set(gates) == {test for test, _ in self.selects}

    def narrowed(self, term: GivenTerm) -> GivenTerm:
        """Return the term with the earliest value of its mask, which may vary along fewer axes."""
        operands = (self._earliest(own) if isinstance(own, Test) else own for own in term.operands)
        return term._replace(operands=tuple(operands))

    def _earliest(self, test: Test) -> Test:
        """Look through comparisons with zero, and through an `and` with a constant that is all true."""
        op = test.value.producer
        if op and op.name == "stablehlo.compare" and self._constants.element(op.operands[1]) == 0:
            if (direction := op.attributes["comparison_direction"]) in ("EQ", "NE"):
                return self._earliest(Test.of(op.operands[0], test.layout, test.holds == (direction == "NE")))
        elif op and op.name == "stablehlo.and" and test.value.dtype == bool:
            vectors = Constants(op.module, largest=max(test.value.shape, default=1))
            for kept, other in (op.operands, op.operands[::-1]):
                source = Test.of(other, test.layout, holds=True)
                if source.holds and (flags := vectors[source.value]) is not None and flags.all():
                    return self._earliest(Test.of(kept, test.layout, test.holds))
        return test

    def term_behind(self, gates: Collection[Test]) -> int:
        """Return the number of a term whose bias has the logits' gradient, zeroed under these masks."""
        for number, term in enumerate(self.terms):
            later = {mask for other in self.terms[number:] if other.kind is Term.KEEP for mask in other.masks}
            if term.kind is not Term.KEEP and set(gates) == term.masks | later:
                return number
            if term.whole and set(gates) == later:  # The program sums the gradient before it masks it.
                self.terms[number] = GivenTerm(Term.ADD, (term.whole,))
                return number
        raise Obstacle("the gradient of its logits is used elsewhere, and not for a bias")


def dropout_term(factor: Atom, constants: Constants) -> GivenTerm:
    """Return the term for an indicator or an outside value that multiplies the weights."""
    view = _unarranged(View(*factor.parts)) if factor.kind == "outside" else None
    test = Test.of(view.value, view.layout, holds=True) if view else factor.parts[0]
    if view and test.value.dtype != bool:
        return GivenTerm(Term.MULTIPLY, (view,))
    if test.holds and (drawn := operands_of_draw(test.value, constants.element)):
        rows, columns, threshold = (_unarranged(View(value, test.layout)) for value in drawn)
        # A constant may be written as large as the scores. `emit` takes its one number in the value's place.
        number: Any = constants.element(threshold.value)
        return GivenTerm(Term.DRAW, (rows, columns, threshold if number is None else View(number, ())))
    return GivenTerm(Term.MULTIPLY, (test,))


def is_scalar(atom: Atom) -> bool:
    return atom.kind == "outside" and not atom.parts[0].shape


def _unarranged(view: View) -> View:
    """Go back through the ops that rearrange a value, or widen it to float32."""
    return view.behind(lambda op: is_rearranging(op) or (is_rounding(op) and op.result.dtype == "float32"))
