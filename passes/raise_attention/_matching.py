"""Proves that some scores are those of softmax attention, and names the parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hlopass.ir import Op, Use, Value
from hlopass.passes.lower_attention import EmptyRows
from hlopass.passes.raise_attention._algebra import Atom, Polynomial
from hlopass.passes.raise_attention._claims import Mask, Test
from hlopass.passes.raise_attention._layouts import (
    FLOATS,
    Factor,
    Layout,
    Obstacle,
    Side,
    by_dimension,
    covers,
    cut,
    joined,
    product_layouts,
)
from hlopass.passes.raise_attention._masks import MaskReader
from hlopass.passes.raise_attention._scores import SCORES, Scores
from hlopass.passes.raise_attention._views import View, destination_of, source_of

SHORTEST = 128
_DEEPEST_DROPOUT = 24
# A penalty this large swallows any score that it is added to.
_SWALLOWING = -1e30
OUTPUT, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT = "output", "dq", "dk", "dv"


@dataclass
class Attention:
    queries: Factor
    keys: Factor
    operands: dict[str, View]
    """`q`, `k` and `v`, and for a backward pass `do`, the output's gradient."""
    results: list[tuple[str, View]] = field(default_factory=list)
    """A result's `scale` is what the kernel's own has to be multiplied by."""
    scale: float = 1.0
    factor: tuple[Value, int] | None = None
    """A run-time scalar that scales the scores too, with its power."""
    cap: float | None = None
    mask: Mask = field(default_factory=Mask)
    empty_rows: EmptyRows = EmptyRows.IMPOSSIBLE
    is_precise: bool = False
    """Whether a matmul of float32 asks for more than the default precision."""


class Matcher:
    def __init__(self, scores: Scores, readers: Callable[..., MaskReader], *, ungroups: bool) -> None:
        self._scores, self._keys, self._ungroups = scores, scores.keys, ungroups
        self._is_precise = False
        product, whole = scores.product, scores.layouts[scores.product.result]
        queries, keys = self._queries_and_keys(product, whole)
        side = next(each for each in Side.both(product) if each.value == queries.value)
        dims = by_dimension(queries.layout, side.value.shape)
        free = [factor for dim in side.free for factor in dims[dim]]
        self._queries = max(free, key=lambda factor: factor.size, default=Factor(1, 1))
        if min(self._queries.size, self._keys.size) < SHORTEST:
            raise Obstacle(
                f"{self._queries.size} queries and {self._keys.size} keys are too few for the kernel to pay"
            )
        axes = (self._queries, self._keys)
        self._reader = readers(*axes, product.result.dtype)
        self._found = Attention(*axes, {})
        self._found.scale = self._operand("q", queries) * self._operand("k", keys)
        self._groups = tuple(
            each
            for each in cut(whole, self._edges(self._found.operands["k"].layout))
            if not covers(self._found.operands["k"].layout, each) and each != self._queries
        )
        self._penalties: list[tuple[Mask, float]] = []
        self._selects: list[Test] = []
        self._slope = Polynomial.of(1.0)
        """The derivative of the logits by the scores, but for a constant factor."""

    def attention(self) -> Attention:
        scores = self._scores
        exits = [
            (use, scores.polynomial(value := use.op.operands[use.position], scores.layouts[value]))
            for use in scores.exits
        ]
        exponentials = {atom for _, each in exits for atom in each.atoms if atom.kind == "exponential"}
        if len(exponentials) != 1:
            raise Obstacle("its scores do not pass through one softmax")
        logits = _unshifted(exponential := exponentials.pop())
        self._read_logits(logits, 1.0)
        gate = self._gate_of_the_weights(exits)
        gated_exponential = Polynomial.of(exponential) * Polynomial.of(gate or 1.0)
        weights = gated_exponential * gated_exponential.summed_over_keys().reciprocal()
        has_keys = Atom("has keys", (logits,), is_per_row=True)
        is_safe = any(has_keys in each.atoms for _, each in exits)
        weights *= Polynomial.of(has_keys if is_safe else 1.0)
        gated = {self._read_exit(use, each, weights) for use, each in exits} - {None}
        if "v" not in self._found.operands or len(gated) > 1:
            raise Obstacle("its weights are not applied to values")
        self._found.mask = functools.reduce(Mask.__and__, (mask for mask, _ in self._penalties), Mask())
        self._reader.tokens.require_restarting_positions(self._found.mask)
        self._found.empty_rows = self._empty_rows(
            is_safe=is_safe or gate is not None, is_gated=False not in gated
        )
        self._found.is_precise = self._is_precise
        return self._found

    def _gate_of_the_weights(self, exits: Sequence[tuple[Use, Polynomial]]) -> Atom | None:
        """`softmax(where=...)` zeroes the weights under the mask that made their logits minus infinity."""
        shared = set.intersection(*(each.atoms for _, each in exits))
        gates = (atom for atom in shared if atom.kind == "indicator" and [atom.parts[0]] == self._selects)
        return next(gates, None) if [penalty for _, penalty in self._penalties] == [-math.inf] else None

    def _edges(self, layout: Layout) -> set[int]:
        return {edge for each in (*layout, self._queries, self._keys) for edge in (each.stride, each.end)}

    def _note_matmul(self, dot: Op) -> None:
        if "algorithm" in dot.attributes:
            raise Obstacle("a matmul in it names its algorithm")
        for value in (*dot.operands, dot.result):
            if value.dtype.name not in FLOATS:
                raise Obstacle(f"the kernel has no {value.dtype}")
        is_wide = any(each.dtype.name == "float32" for each in dot.operands)
        self._is_precise |= is_wide and any(
            each != "DEFAULT" for each in dot.attributes.get("precision_config", ())
        )

    def _queries_and_keys(self, dot: Op, layout: Layout) -> tuple[View, View]:
        self._note_matmul(dot)
        first, second = map(View, dot.operands, product_layouts(dot, layout))
        if covers(first.layout, self._keys) == covers(second.layout, self._keys):
            raise Obstacle("its softmax is over a batch")
        return (second, first) if covers(first.layout, self._keys) else (first, second)

    def _operand(self, name: str, view: View) -> float:
        """Note an operand, which has to be the same wherever it is read. Return what it is scaled by here."""
        source = source_of(view, self._scores.constants, ungroups=self._ungroups and name in ("k", "v"))
        if not self._found.operands.setdefault(name, source).is_of(source):
            raise Obstacle(f"its matmuls do not read the same {name}")
        return source.scale

    def _read_logits(self, logits: Polynomial, scale: float) -> None:
        """Take the logits apart into the scores, perhaps capped, and masks."""
        terms, scored = self._without_factors(logits).linear_terms(), 0
        for atom, coefficient in terms.items():
            factor = scale * coefficient
            scored += atom.kind != "outside"
            if atom.kind == "outside":
                self._penalties += self._reader.bias(atom.parts[0], atom.parts[1], factor)
            elif atom == SCORES:
                self._found.scale *= factor
            elif (
                atom.kind == "tanh"
                and factor > 0
                and (inner := atom.parts[0].ratio_to(Polynomial.of(SCORES)))
            ):
                self._found.scale, self._found.cap = self._found.scale * inner * factor, factor
                self._slope -= Polynomial.of(atom) * Polynomial.of(atom)
            elif (
                atom.kind == "masked" and factor > 0 and factor * atom.parts[2] <= self._reader.least_penalty
            ):
                self._selects.append(atom.parts[0])
                self._penalties.append((self._reader.mask(atom.parts[0]), factor * atom.parts[2]))
                self._read_logits(atom.parts[1], factor)
            else:
                raise Obstacle("its logits are not a sum of scores and masks")
        if scored != 1 or not math.isfinite(self._found.scale) or abs(logits.terms.get(frozenset(), 0)) > 1:
            raise Obstacle("its logits are not a sum of scores and masks")

    def _without_factors(self, logits: Polynomial) -> Polynomial:
        """Note a run-time scalar by which the scores are multiplied, and leave it out."""
        scaled = [each for each in logits.terms if (SCORES, 1) in each and len(each) > 1]
        if len(scaled) != 1 or len(scaled[0]) > 2 or not any(_is_scalar(atom) for atom, _ in scaled[0]):
            return logits
        factors = scaled[0] - {(SCORES, 1)}
        [self._found.factor] = [(atom.parts[0], power) for atom, power in factors]
        self._slope *= Polynomial([(factors, 1.0)])
        return Polynomial(
            (each - factors if each == scaled[0] else each, value) for each, value in logits.terms.items()
        )

    def _read_exit(self, use: Use, polynomial: Polynomial, weights: Polynomial) -> bool | None:
        """Name a matmul that reads the scores' values. For a gradient, return whether the masks gate it."""
        other, result, sums_keys = self._other_and_result(use)
        if (ratio := polynomial.ratio_to(weights)) is not None:
            is_gated = None
            operand, name = ("v", OUTPUT) if sums_keys else ("do", VALUE_GRADIENT)
        else:
            ratio, is_gated = self._gradient_ratio(polynomial, weights)
            operand, name = ("k", QUERY_GRADIENT) if sums_keys else ("q", KEY_GRADIENT)
        ratio *= self._operand(operand, other)
        summed = destination_of(result, self._scores.constants, () if sums_keys else self._groups)
        self._found.results.append((name, summed._replace(scale=summed.scale * ratio)))
        return is_gated

    def _gradient_ratio(self, polynomial: Polynomial, weights: Polynomial) -> tuple[float, bool]:
        outside = [atom for atom in polynomial.atoms if atom.kind == "outside" and not _is_scalar(atom)]
        dot = outside[0].parts[0].produced_by("stablehlo.dot_general") if len(outside) == 1 else None
        if dot is None:
            cause = ", as by dropout" if _is_random(polynomial) else ""
            raise Obstacle(f"its weights are masked or changed after the softmax{cause}")
        gradient, values = self._queries_and_keys(dot, outside[0].parts[1])
        scale, pulled = self._operand("do", gradient) * self._operand("v", values), Polynomial.of(outside[0])
        expected = weights * (pulled - (weights * pulled).summed_over_keys()) * self._slope
        gates = [atom for atom in polynomial.atoms if atom.kind == "indicator"]
        if gates and {self._reader.mask(atom.parts[0]) for atom in gates} != set(
            map(self._reader.mask, self._selects)
        ):
            raise Obstacle("its backward pass has another mask")
        for gate in gates:
            expected *= Polynomial.of(gate)
        if (ratio := polynomial.ratio_to(expected)) is None:
            raise Obstacle("its backward pass is not the gradient of its softmax")
        return ratio * scale, bool(gates)

    def _other_and_result(self, use: Use) -> tuple[View, View, bool]:
        """Return a matmul's other operand and its result, and whether it sums over the keys."""
        self._note_matmul(use.op)
        sides = Side.both(use.op)
        own, other = sides[use.position], sides[1 - use.position]
        dims = by_dimension(self._scores.layouts[own.value], own.value.shape)
        batch, summed, free = ([dims[dim] for dim in each] for each in (own.batch, own.summed, own.free))
        features, sums_keys = other.features(other.free), joined(summed) == (self._keys,)
        if other.value in self._scores.layouts or not (sums_keys or joined(free) == (self._keys,)):
            raise Obstacle(f"its scores are used elsewhere, by the matmul at {use.op.location}")
        layout = joined([*batch, *((*features, *free) if use.position else (*free, *features))])
        return (
            View(other.value, other.layout(batch, summed, features)),
            View(use.op.result, layout),
            sums_keys,
        )

    def _empty_rows(self, *, is_safe: bool, is_gated: bool) -> EmptyRows:
        mask = self._found.mask
        if mask.lowest > min(0, mask.highest) or mask.highest < self._queries.size - self._keys.size:
            raise Obstacle("its mask leaves some query no key at all")
        if len(mask.segments) > 1:
            raise Obstacle("its mask compares more than one kind of segment")
        if not mask.tests and not mask.segments:
            return EmptyRows.IMPOSSIBLE
        penalties = [penalty for each, penalty in self._penalties if each != Mask()]
        is_selected = len(self._selects) == len(self._penalties)
        if set(penalties) == {-math.inf}:
            if is_safe or not (self._selects and is_gated and "do" in self._found.operands):
                return EmptyRows.ZERO if is_safe else EmptyRows.NAN
            if is_selected:
                return EmptyRows.GATED_NAN
        if len(penalties) == 1 and (is_selected or penalties[0] <= _SWALLOWING):
            return EmptyRows.MEAN if is_selected and is_gated else EmptyRows.MEAN_WITH_GRADIENT
        raise Obstacle("a row that is all padding would depend on how its masks add up")


def _is_scalar(atom: Atom) -> bool:
    return atom.kind == "outside" and not atom.parts[0].shape


def _is_random(polynomial: Polynomial) -> bool:
    """Whether a mask or a factor in it comes from random bits, which JAX's generator makes with shifts."""
    parts = (atom.parts[0] for atom in polynomial.atoms if atom.kind in ("indicator", "outside"))
    values = {each.value if isinstance(each, Test) else each for each in parts}
    for _ in range(_DEEPEST_DROPOUT):
        ops = set(filter(None, (each.producer for each in values)))
        if any(op.name.startswith(("stablehlo.rng", "stablehlo.shift_right")) for op in ops):
            return True
        values = {each for op in ops if op.name != "stablehlo.dot_general" for each in op.operands}
    return False


def _unshifted(exponential: Atom) -> Polynomial:
    """A softmax is the same whatever is taken off each row."""
    shifted: Polynomial = exponential.parts[0]
    shifts = {monomial for monomial in shifted.terms if any(atom.kind == "maximum" for atom, _ in monomial)}
    logits = Polynomial(term for term in shifted.terms.items() if term[0] not in shifts)
    if shifts and shifted != logits - Polynomial.of(Atom("maximum", (logits,), is_per_row=True)):
        raise Obstacle("its logits are shifted by something other than their maximum")
    return logits
