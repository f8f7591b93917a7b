"""Proves that some scores are those of softmax attention, and names the parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlopass.composites import EmptyRows
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Op, Use, Value
from hlopass.passes.raise_attention._finding import (
    KEY_GRADIENT,
    OUTPUT,
    QUERY_GRADIENT,
    VALUE_GRADIENT,
    AttentionFinding,
)
from hlopass.passes.raise_attention._layouts import (
    FLOATS,
    Factor,
    Layout,
    MatmulSide,
    Obstacle,
    Test,
    View,
    covers,
    cut,
    edges_of,
    is_rearranging,
    is_rounding,
    joined,
    product_layouts,
)
from hlopass.passes.raise_attention._logits import Given, GivenTerm, Proved, dropout_term, is_scalar
from hlopass.passes.raise_attention._masks import MaskReader
from hlopass.passes.raise_attention._polynomials import WITH_SINK, Atom, Polynomial, Polynomials
from hlopass.passes.raise_attention._scores import Scores, used_elsewhere

SHORTEST = 128


class TooShort(Obstacle):
    """The attention has too few queries or keys to be worth raising."""


class Prover:
    """Proves one attention, or raises an `Obstacle`. Without `readers`, all masks are taken as data."""

    def __init__(
        self,
        polynomials: Polynomials,
        readers: Callable[..., MaskReader] | None,
        *,
        ungroups: bool,
        takes_few_queries: bool,
    ) -> None:
        scores = polynomials.scores
        self._scores, self._keys, self._ungroups = scores, scores.keys, ungroups
        self._polynomials, self._is_precise = polynomials, False
        self._dropout = Polynomial.of(1.0)
        """What the weights are multiplied by before they are applied to the values."""
        product, whole = scores.product, scores.layouts[scores.product.result]
        queries, keys = self._queries_and_keys(product, whole)
        side = next(side for side in MatmulSide.both(product) if side.value == queries.value)
        free = [factor for dim in side.free for factor in queries.dims[dim]]
        rows = max(free, key=lambda factor: factor.size, default=Factor(1, 1))
        self._logits = (
            Proved(readers(rows, self._keys, product.result.dtype), has_sink=bool(scores.sink))
            if readers
            else Given(scores.constants)
        )
        self._found = AttentionFinding(rows, self._keys, {})
        self._found.scale = self._operand("q", queries) * self._operand("k", keys)
        of_keys = self._found.operands["k"].layout
        factors = cut(whole, edges_of([*of_keys, rows, self._keys]))
        self._groups = tuple(factor for factor in factors if not covers(of_keys, factor) and factor != rows)
        # With few queries, as in decoding, all that a kernel can save is the copies of keys that heads share.
        has_few_queries = rows.size < SHORTEST and not (takes_few_queries and self._groups)
        if has_few_queries or self._keys.size < SHORTEST:
            raise TooShort(
                f"{rows.size} queries and {self._keys.size} keys are too few for the kernel to pay"
            )

    def finding(self) -> AttentionFinding:
        scores = self._scores
        exits = [
            (use, self._polynomials.of(value := use.op.operands[use.position], scores.layouts[value]))
            for use in scores.exits
        ]
        exponentials = {atom for _, read in exits for atom in read.atoms if atom.kind == "exponential"}
        if len(exponentials) != 1:
            raise Obstacle("its scores do not pass through one softmax")
        logits = _unshifted(exponential := exponentials.pop())
        self._read_logits(logits)
        gate = self._gate_of_the_weights(exits)
        gated_exponential = Polynomial.of(exponential) * Polynomial.of(gate or 1.0)
        weights = gated_exponential * gated_exponential.summed_over_keys().reciprocal()
        has_keys = Atom("has keys", (logits,), is_per_row=True)
        is_safe = any(has_keys in read.atoms for _, read in exits)
        weights *= Polynomial.of(has_keys if is_safe else 1.0)
        dropout_terms = self._read_dropout(exits, weights)
        gated = {self._read_exit(use, read, weights) for use, read in exits} - {None}
        if "v" not in self._found.operands or len(gated) > 1:
            raise Obstacle("its weights are not applied to values")
        self._read_leaks(weights)
        found, is_safe = self._found, is_safe or gate is not None
        found.is_precise = self._is_precise and not (dropout_terms and self._is_only_widened())
        if isinstance(self._logits, Proved):
            found.mask = self._logits.mask()
            found.empty_rows = self._logits.empty_rows(
                is_safe=is_safe,
                is_gated=False not in gated,
                has_gradient=bool(gated),
            )
        elif self._logits.terms:
            found.terms = list(map(self._logits.narrowed, self._logits.terms))
            found.empty_rows = EmptyRows.ZERO if is_safe or found.sink else EmptyRows.IMPOSSIBLE
        found.terms += dropout_terms
        return found

    def _read_dropout(self, exits: Sequence[tuple[Use, Polynomial]], weights: Polynomial) -> list[GivenTerm]:
        """Note what multiplies the weights where a matmul applies them, and return its terms."""
        applied = next((read for _, read in exits if len(read.terms) == 1), weights)
        factors = [atom for atom in applied.atoms - weights.atoms if atom.kind in ("indicator", "outside")]
        if len(factors) > 1:
            raise Obstacle("its weights are masked or changed more than once after the softmax")
        self._dropout = Polynomial.of(factors[0] if factors else 1.0)
        return [dropout_term(factor, self._scores.constants) for factor in factors]

    def _is_only_widened(self) -> bool:
        """Whether it takes and gives 16 bits. PyTorch widens those for dropout, for want of a kernel."""
        operands, results = self._found.operands.values(), (view for _, view in self._found.results)
        is_narrow = all(view.value.dtype.itemsize == 2 for view in operands)
        return is_narrow and all(view.is_rounded_off(self._scores.constants) for view in results)

    def _read_logits(self, logits: Polynomial) -> None:
        found, read = self._found, self._logits
        if sink := self._scores.sink:
            joined_logits = next((atom for atom in logits.atoms if atom.kind == WITH_SINK), None)
            if not joined_logits or logits != Polynomial.of(joined_logits):
                raise Obstacle("its logits are changed after they get their sink")
            logits, found.sink = joined_logits.parts[0], View(sink.value, sink.rows)
        read.read(logits)
        found.scale, found.factor, found.cap = found.scale * read.scale, read.factor, read.cap

    def _gate_of_the_weights(self, exits: Sequence[tuple[Use, Polynomial]]) -> Atom | None:
        """Return the mask that zeroes weights whose logits it made infinite, as `softmax(where=...)` has."""
        shared = set.intersection(*(read.atoms for _, read in exits))
        gates = (atom for atom in shared if atom.kind == "indicator")
        return next((atom for atom in gates if self._logits.is_only(atom.parts[0])), None)

    def _read_leaks(self, weights: Polynomial) -> None:
        """Note the gradients of a sink and of one bias. Nothing else may leave but through a matmul."""
        scores, found = self._scores, self._found
        for op, position in self._polynomials.leaks():
            value = op.operands[position]
            if value not in scores.layouts or "do" not in found.operands:
                raise used_elsewhere(op)
            if scores.sink and scores.sink.is_wide(value):
                ratio, gates = self._logits_ratio(value, weights, op)
                if gates or found.sink_gradient or not scores.sink.is_picked_by(op):
                    raise used_elsewhere(op)
                found.sink_gradient = View(op.result, scores.sink.rows, ratio)
                continue
            if found.bias_gradient or not isinstance(self._logits, Given):
                raise used_elsewhere(op)
            value, readers = _past_gates(value, op, scores)
            ratio, gates = self._logits_ratio(value, weights, op)
            view = View(value, scores.layouts[value], ratio).last_sum(readers, scores.constants)
            found.bias_gradient = self._logits.term_behind(gates), view

    def _logits_ratio(self, value: Value, weights: Polynomial, reader: Op) -> tuple[float, list[Test]]:
        polynomial = self._polynomials.of(value, self._scores.layouts[value])
        try:
            return self._gradient_ratio(polynomial, weights, Polynomial.of(1.0))
        except Obstacle:
            raise used_elsewhere(reader) from None

    def _note_matmul(self, dot: Op) -> None:
        if "algorithm" in dot.attributes and not _multiplies_as_kernels_do(dot):
            raise Obstacle("a matmul in it names its algorithm, and the kernel has another")
        for value in (*dot.operands, dot.result):
            if value.dtype.name not in FLOATS:
                raise Obstacle(f"the kernel has no {value.dtype}")
        is_wide = any(operand.dtype.name == "float32" for operand in dot.operands)
        self._is_precise |= is_wide and any(
            precision != "DEFAULT" for precision in dot.attributes.get("precision_config", ())
        )

    def _queries_and_keys(self, dot: Op, layout: Layout) -> tuple[View, View]:
        self._note_matmul(dot)
        first, second = map(View, dot.operands, product_layouts(dot, layout))
        if covers(first.layout, self._keys) == covers(second.layout, self._keys):
            raise Obstacle("its softmax is over a batch")
        return (second, first) if covers(first.layout, self._keys) else (first, second)

    def _operand(self, name: str, view: View) -> float:
        """Note an operand, which has to be the same wherever it is read. Return what it is scaled by here."""
        source = view.source(self._scores.constants, ungroups=self._ungroups and name in ("k", "v"))
        first = self._found.operands.setdefault(name, source)
        if (first.value, first.layout) != (source.value, source.layout):
            raise Obstacle(f"its matmuls do not read the same {name}")
        return source.scale

    def _read_exit(self, use: Use, polynomial: Polynomial, weights: Polynomial) -> bool | None:
        """Name a matmul that reads the scores' values. For a gradient, return whether the masks gate it."""
        other, result, sums_keys = self._other_and_result(use)
        if (ratio := polynomial.ratio_to(weights * self._dropout)) is not None:
            is_gated = None
            operand, name = ("v", OUTPUT) if sums_keys else ("do", VALUE_GRADIENT)
        else:
            ratio, gates = self._gradient_ratio(polynomial, weights, self._logits.slope)
            if not self._logits.allow(gates):
                raise Obstacle("its backward pass has another mask")
            is_gated = bool(gates)
            operand, name = ("k", QUERY_GRADIENT) if sums_keys else ("q", KEY_GRADIENT)
        ratio *= self._operand(operand, other)
        summed = result.summed_over(() if sums_keys else self._groups, self._scores.constants)
        self._found.results.append((name, summed._replace(scale=summed.scale * ratio)))
        return is_gated

    def _gradient_ratio(
        self, polynomial: Polynomial, weights: Polynomial, slope: Polynomial
    ) -> tuple[float, list[Test]]:
        """Return what the logits' gradient times `slope` is scaled by, and the masks that zero it."""
        atoms = polynomial.atoms - self._dropout.atoms
        outside = [atom for atom in atoms if atom.kind == "outside" and not is_scalar(atom)]
        dot = outside[0].parts[0].produced_by("stablehlo.dot_general") if len(outside) == 1 else None
        if dot is None:
            raise Obstacle("its weights are changed after the softmax")
        gradient, values = self._queries_and_keys(dot, outside[0].parts[1])
        scale = self._operand("do", gradient) * self._operand("v", values)
        pulled = Polynomial.of(outside[0]) * self._dropout
        expected = weights * (pulled - (weights * pulled).summed_over_keys()) * slope
        gates = [atom for atom in atoms if atom.kind == "indicator"]
        for gate in gates:
            expected *= Polynomial.of(gate)
        if (ratio := polynomial.ratio_to(expected)) is None:
            raise Obstacle("its backward pass is not the gradient of its softmax")
        return ratio * scale, [atom.parts[0] for atom in gates]

    def _other_and_result(self, use: Use) -> tuple[View, View, bool]:
        """Return a matmul's other operand and its result, and whether it sums over the keys."""
        self._note_matmul(use.op)
        sides = MatmulSide.both(use.op)
        own, other = sides[use.position], sides[1 - use.position]
        dims = View(own.value, self._scores.layouts[own.value]).dims
        batch, summed, free = ([dims[dim] for dim in part] for part in (own.batch, own.summed, own.free))
        features, sums_keys = other.features(other.free), joined(summed) == (self._keys,)
        if other.value in self._scores.layouts or not (sums_keys or joined(free) == (self._keys,)):
            raise Obstacle(f"its scores are used elsewhere, by the matmul at {use.op.location}")
        layout = joined([*batch, *((*features, *free) if use.position else (*free, *features))])
        operand = View(other.value, other.layout(batch, summed, features))
        return operand, View(use.op.result, layout), sums_keys


def _multiplies_as_kernels_do(dot: Op) -> bool:
    """Whether the matmul's algorithm is one product in an operand's own 16-bit type, summed in float32.

    `jax.nn.dot_product_attention` names that one.
    """
    algorithm = stablehlo.DotAlgorithm(dot.attributes.raw("algorithm"))
    narrow = [operand.type.element_type for operand in dot.operands if operand.dtype.itemsize == 2]
    return (
        algorithm.lhs_precision_type == algorithm.rhs_precision_type
        and algorithm.lhs_precision_type in narrow
        and isinstance(algorithm.accumulation_type, ir.F32Type)
        and algorithm.num_primitive_operations == 1
    )


def _past_gates(value: Value, reader: Op, scores: Scores) -> tuple[Value, list[Op]]:
    """Follow a value through the selects that zero parts of it. Return the last value, and its readers."""
    readers = [reader]
    while len(readers) == 1 and (op := readers[0]).results and op.results[0] in scores.layouts:
        is_gate = op.name == "stablehlo.select" and any(
            scores.constants.element(branch) == 0 for branch in op.operands[1:]
        )
        if not (is_gate or is_rearranging(op) or is_rounding(op)):
            break
        value, readers = op.result, op.result.users
    return value, readers


def _unshifted(exponential: Atom) -> Polynomial:
    """Return the logits from before each row's maximum was taken off, which leaves a softmax the same."""
    logits: Polynomial = exponential.parts[0]
    while shifts := [atom for atom in logits.atoms if atom.kind == "maximum"]:
        before = (shift.parts[0] for shift in shifts if logits == shift.parts[0] - Polynomial.of(shift))
        if (found := next(before, None)) is None:
            raise Obstacle("its logits are shifted by something other than their maximum")
        logits = found
    return logits
