"""An attention that was found, and the one order of dimensions that all of its values can be brought into."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlopass.composites import EmptyRows
from hlopass.ir import Value
from hlopass.passes.raise_attention._layouts import (
    FEATURES,
    Factor,
    Layout,
    Obstacle,
    Test,
    View,
    covers,
    cut,
    edges_of,
)
from hlopass.passes.raise_attention._logits import GivenTerm
from hlopass.passes.raise_attention._masks import Mask

OUTPUT, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT = "output", "dq", "dk", "dv"


@dataclass
class AttentionFinding:
    """An attention that was found in the program, by its parts."""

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
    terms: list[GivenTerm] = field(default_factory=list)
    """The masks and biases that were not proved to be `mask`, and then the dropout."""
    bias_gradient: tuple[int, View] | None = None
    """The number of a term, and its bias's gradient."""
    sink: View | None = None
    sink_gradient: View | None = None

    @property
    def ids(self) -> list[View]:
        """The segment ids of the queries and of the keys, if the sequences are packed."""
        return [side for segments in self.mask.segments for side in segments]

    @property
    def term_operands(self) -> list[View | Test]:
        return [operand for term in self.terms for operand in term.operands]

    @property
    def given(self) -> list[View]:
        """All that the composites' results take the place of."""
        extras = (self.bias_gradient and self.bias_gradient[1], self.sink_gradient)
        return [*(view for _, view in self.results), *filter(None, extras)]


@dataclass(frozen=True)
class Order:
    """The order in which the composite takes the factors of the scores."""

    batch: Layout
    """The factors that queries and keys share: the batch itself, and the heads of the keys."""
    groups: Layout
    """The factors that only queries have."""
    queries: Factor
    keys: Factor
    edges: frozenset[int]
    """The strides at which any layout is cut to give those factors."""
    scale: float
    is_precise: bool
    narrow_dtypes: tuple[str, ...]
    """Those that the target's kernels take. Operands of any other type are widened to float32."""

    @property
    def scores(self) -> Layout:
        return (*self.batch, *self.groups, self.queries, self.keys)

    def factors_of(self, result: str) -> Layout:
        """Return the factors of the output or of a gradient, without its features."""
        return self.scores[:-1] if result in (OUTPUT, QUERY_GRADIENT) else (*self.batch, self.keys)


def order_for(finding: AttentionFinding, platform: str) -> Order:
    """Cut every layout into the same factors, and check that each value has the ones that it should."""
    operands, results, queries, keys = finding.operands, finding.given, finding.queries, finding.keys
    masking: list[View | Test] = [*finding.mask.tests, *finding.ids]
    data = [*finding.term_operands, *filter(None, [finding.sink]), *results[len(finding.results) :]]
    views: list[View | Test] = [*operands.values(), *results, *masking, *data]
    layouts = [*(view.layout for view in views), *operands["q"].dims, *operands["k"].dims, (queries, keys)]
    edges = {edge for layout in layouts for edge in edges_of(layout) if edge < FEATURES}
    edges = {edge for edge in edges if not any(axis.stride < edge < axis.end for axis in (queries, keys))}

    def batch_of(view: View | Test, *others: Factor) -> set[Factor]:
        factors = cut(view.layout, edges)
        rest = {factor for factor in factors if factor.stride < FEATURES} - set(others)
        lacks_an_axis = any(axis not in factors for axis in others if axis.size > 1)
        if lacks_an_axis or covers(tuple(rest), queries) or covers(tuple(rest), keys):
            raise Obstacle("its operands do not have the axes of queries, keys and values")
        return rest

    everything, shared = batch_of(operands["q"], queries), batch_of(operands["k"], keys)
    for name, view in (*operands.items(), *finding.results):
        is_by_key = name in ("k", "v", KEY_GRADIENT, VALUE_GRADIENT)
        axis, wanted = (keys, shared) if is_by_key else (queries, everything)
        features = [factor.stride for factor in view.layout if factor.stride >= FEATURES]
        if batch_of(view, axis) != wanted or features != [FEATURES] or not shared <= everything:
            raise Obstacle("its keys and its values are not grouped alike")
    if "do" in operands and len({_width(operands["do"]), _width(operands["v"])}) > 1:
        raise Obstacle("its weights are also applied transposed, to values of another width")
    for operand in (*masking, *data):
        varying = batch_of(operand, *(axis for axis in (queries, keys) if covers(operand.layout, axis)))
        if operand in masking and not varying <= shared:
            raise Obstacle("its mask differs between the heads of a group")
    batch, groups = (tuple(sorted(factors, reverse=True)) for factors in (shared, everything - shared))
    narrow = ("bfloat16", "float16") if platform == "cuda" else ("bfloat16",)
    return Order(batch, groups, queries, keys, frozenset(edges), finding.scale, finding.is_precise, narrow)


def _width(view: View) -> int:
    return next(factor.size for factor in view.layout if factor.stride >= FEATURES)
