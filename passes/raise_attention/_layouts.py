"""Follows the axes of the scores through reshapes, transposes and broadcasts.

Number the scores as the first matmul lays them out. A *factor* is then a run of positions at a fixed stride,
such as the heads. A *layout* lists the factors that a value's elements run through, slowest first. It says
nothing of the value's shape, so a reshape leaves it as it is. A *view* is a value with its layout, by which
the proof looks through the scaling, widening and rearranging around the matmuls and the masks.

The shared `Dimensions` cannot serve here: in self-attention the queries and the keys are one `Dimension`, and
the proof rests on telling them apart. Where each op puts a dimension does come from the shared table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlopass.analysis import Constants, Trait, ops_with, result_dimensions
from hlopass.ir import DotSide, Op, Value
from hlopass.sharding import is_constraint

# The features of a query or a value are no axis of the scores, so they get a stride beyond all of those.
FEATURES = 1 << 100
FLOATS = ("bfloat16", "float16", "float32")
_MOVING = ops_with(Trait.REARRANGING) - {"stablehlo.reshape"}


class Obstacle(Exception):
    """Why an attention has to stay as it is."""


class Factor(NamedTuple):
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size

    def overlaps(self, other: Factor) -> bool:
        return self.stride < other.end and other.stride < self.end


Layout = tuple[Factor, ...]


def joined(parts: Iterable[Iterable[Factor]]) -> Layout:
    """Return the factors in their one spelling, in which neighbours that continue one another are merged."""
    factors: list[Factor] = []
    for factor in itertools.chain.from_iterable(parts):
        if factors and factors[-1].stride == factor.end:
            factors[-1] = Factor(factor.stride, factors[-1].size * factor.size)
        elif factor.size != 1:
            factors.append(factor)
    return tuple(factors)


def by_dimension(layout: Layout, shape: Sequence[int]) -> list[Layout]:
    """Deal the factors out to the dimensions of a shape."""
    remaining, dims = list(layout), []
    for size in shape:
        own: list[Factor] = []
        while size > 1:
            first = remaining.pop(0) if remaining else Factor(1, 1)
            taken = min(size, first.size)
            if taken == 1 or size % taken or first.size % taken:
                raise Obstacle("a reshape mixes its axes")
            own.append(Factor(first.end // taken, taken))
            remaining[:0] = [Factor(first.stride, first.size // taken)] * (taken < first.size)
            size //= taken
        dims.append(tuple(own))
    return dims


def edges_of(factors: Iterable[Factor]) -> set[int]:
    """Return the strides at which the factors start and end."""
    return {edge for factor in factors for edge in (factor.stride, factor.end)}


def cut(layout: Layout, strides: Collection[int]) -> Layout:
    """Split the factors at each of the strides."""
    pieces = []
    for factor in layout:
        inside = (stride for stride in strides if factor.stride < stride < factor.end)
        edges = sorted([factor.end, *inside, factor.stride], reverse=True)
        if any(high % low for high, low in itertools.pairwise(edges)):
            raise Obstacle("its operands split the batch in ways that do not nest")
        pieces += [Factor(low, high // low) for high, low in itertools.pairwise(edges)]
    return tuple(pieces)


def covers(layout: Layout, factor: Factor) -> bool:
    return any(map(factor.overlaps, layout))


def is_rearranging(op: Op) -> bool:
    if op.name == "stablehlo.slice":
        return op.result.shape == op.operands[0].shape
    return op.name in ops_with(Trait.REARRANGING) or is_constraint(op)


def is_rounding(op: Op) -> bool:
    """Whether the op only converts between floats of 16 bits or more."""
    return op.name == "stablehlo.convert" and all(
        value.dtype.name in FLOATS for value in (op.operands[0], op.result)
    )


def combiner_of(reduce: Op) -> str | None:
    """Name the op that a reduction applies. torch_xla follows `and` with a select of true and false."""
    [body] = reduce.regions
    [value] = body.returned
    select = value.produced_by("stablehlo.select")
    if select and [branch.constant for branch in select.operands[1:]] == [True, False]:
        value = select.operands[0]
    op = value.producer
    return op.name.removeprefix("stablehlo.") if op and set(op.operands) == set(body.arguments) else None


def operand_layout(op: Op, layout: Layout) -> Layout:
    """Return the layout of a rearranging op's operand, given that of its result."""
    if op.name not in _MOVING:
        return layout
    dims = by_dimension(layout, op.result.shape)
    return joined(dims[place] for place in wide_places(op).values())


def result_layout(op: Op, layout: Layout) -> Layout:
    """Return the layout of the result of an op that repeats and drops no element, given its operand's."""
    if op.name not in _MOVING:
        return layout
    dims, places = by_dimension(layout, op.operands[0].shape), wide_places(op)
    return joined(dims[dim] for dim in sorted(places, key=places.__getitem__))


def wide_places(op: Op) -> dict[int, int]:
    """Return the dimension of the result that each of the operand's becomes, but for those of size 1."""
    places = enumerate(zip(result_dimensions(op) or (), op.operands[0].shape))
    return {dim: place for dim, (place, size) in places if place is not None and size > 1}


class MatmulSide(DotSide):
    """One operand of a matmul, whose dimensions can be given layouts."""

    def layout(self, batch: Sequence[Layout], summed: Sequence[Layout], free: Sequence[Layout]) -> Layout:
        placed = dict(zip((*self.batch, *self.summed, *self.free), (*batch, *summed, *free), strict=True))
        return joined(placed[dim] for dim in sorted(placed))

    def features(self, dims: Sequence[int]) -> list[Layout]:
        sizes = [self.value.shape[dim] for dim in dims]
        return by_dimension((Factor(FEATURES, math.prod(sizes)),), sizes)


def product_layouts(dot: Op, layout: Layout) -> list[Layout]:
    """Return the layouts of the operands of a matmul that sums over features, given that of its result."""
    left, right = MatmulSide.both(dot)
    dims, start = by_dimension(layout, dot.result.shape), len(left.batch)
    batch, middle = dims[:start], start + len(left.free)
    return [
        side.layout(batch, side.features(side.summed), free)
        for side, free in ((left, dims[start:middle]), (right, dims[middle:]))
    ]


class View(NamedTuple):
    """A value that stands for a matmul's operand or result.

    `scale` is the later of the two over the earlier.
    """

    value: Value
    layout: Layout
    scale: float = 1.0

    @property
    def dims(self) -> list[Layout]:
        return by_dimension(self.layout, self.value.shape)

    def behind(self, passes_on: Callable[[Op], bool]) -> View:
        """Go back through the ops that `passes_on` accepts, each to its first operand."""
        value, layout, scale = self
        while (op := value.producer) and passes_on(op):
            value, layout = op.operands[0], operand_layout(op, layout)
        return View(value, layout, scale)

    def source(self, constants: Constants, *, ungroups: bool) -> View:
        """Go back to the earliest view of an operand: with `ungroups`, to before its heads are repeated."""
        view = self
        while op := view.value.producer:
            if scaled := _scaled(op, constants):
                view = View(scaled[0], view.layout, view.scale * scaled[1])
            elif is_rounding(op) and op.operands[0].dtype.itemsize <= op.result.dtype.itemsize:
                view = view._replace(value=op.operands[0])
            elif is_rearranging(op) and not is_constraint(op) and (ungroups or _keeps_size(op)):
                try:
                    view = View(op.operands[0], operand_layout(op, view.layout), view.scale)
                except Obstacle:
                    break
            else:
                break
        return view

    def summed_over(self, groups: Layout, constants: Constants) -> View:
        """Go on to the sum over the groups, which the kernel takes itself."""
        for view in self._onward(self.value.users, constants):
            if not any(covers(view.layout, group) for group in groups):
                return view
        raise Obstacle("the gradient of a shared head is read before it is summed")

    def last_sum(self, users: list[Op], constants: Constants) -> View:
        """Go on through these users to the last of the sums that follow, if any does."""
        _, *later = self._onward(users, constants)
        return next((view for view in reversed(later) if view.value.produced_by("stablehlo.reduce")), self)

    def is_rounded_off(self, constants: Constants) -> bool:
        """Whether the value is rounded to 16 bits before anything but scales, sums and rearranges it."""
        return any(view.value.dtype.itemsize <= 2 for view in self._onward(self.value.users, constants))

    def _onward(self, users: list[Op], constants: Constants) -> Iterator[View]:
        """Yield this view, and then those that follow it for as long as each has one user."""
        view = self
        yield view
        while len(users) == 1 and (after := _after(view, users[0], constants)):
            yield after
            view, users = after, after.value.users


class Test(NamedTuple):
    """The claim that a value is non-zero, or with `holds` off, that it is zero."""

    value: Value
    layout: Layout
    holds: bool

    @classmethod
    def of(cls, value: Value, layout: Layout, holds: bool) -> Test:
        """Return the same claim about the earliest value that it can be made of."""
        while op := value.producer:
            is_widened = op.name == "stablehlo.convert" and op.operands[0].dtype == np.bool_
            is_negated = op.name == "stablehlo.not" and value.dtype == np.bool_
            if not (is_rearranging(op) or is_widened or is_negated):
                break
            value, layout, holds = op.operands[0], operand_layout(op, layout), holds != is_negated
        return cls(value, layout, holds)


def _after(view: View, op: Op, constants: Constants) -> View | None:
    """Return the view of an op's result, if it only scales, rounds, rearranges or sums this view."""
    if op.region != view.value.region:
        return None
    if scaled := _scaled(op, constants):
        return View(op.result, view.layout, view.scale * scaled[1])
    if is_rounding(op) or (is_rearranging(op) and _keeps_size(op)):
        return View(op.result, result_layout(op, view.layout), view.scale)
    is_sum = op.name == "stablehlo.reduce" and len(op.results) == 1 and combiner_of(op) == "add"
    if not is_sum or constants.element(op.operands[1]) != 0:
        return None
    kept = (factors for dim, factors in enumerate(view.dims) if dim not in op.attributes["dimensions"])
    return View(op.result, joined(kept), view.scale)


def _keeps_size(op: Op) -> bool:
    return math.prod(op.operands[0].shape) == math.prod(op.result.shape)


def _scaled(op: Op, constants: Constants) -> tuple[Value, float] | None:
    """Return the operand and the factor, if the op scales floats by one finite constant other than zero."""
    if op.name not in ("stablehlo.multiply", "stablehlo.divide") or op.result.dtype.name not in FLOATS:
        return None
    is_product = op.name == "stablehlo.multiply"
    for value, other in (op.operands, op.operands[::-1])[: 1 + is_product]:
        element = constants.element(other)
        if element is not None and 0 < abs(number := float(element)) < math.inf:
            return value, number if is_product else 1 / number
    return None
