"""Says which dimensions of which values are the same one.

Shardy has a *rule* for each op, such as `([i, k], [k, j]) -> ([i, j])` for a matmul, whose letters are
*factors*. Two ops that share a value share its factors too, and each class of factors is one `Dimension`.

A rule only says how an op can be sharded. Whether it can run in chunks is for `_cuts` to say.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxlib.mlir.dialects import sdy

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._cuts import Cut, cuts_of
from hlopass.analysis._dataflow import ValueId
from hlopass.analysis._traits import Trait, ops_with
from hlopass.analysis._value_graph import CALLS, Site, ValueGraph
from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, Value, is_static, is_tensor
from hlopass.sharding import is_constraint

_BARRIER = "stablehlo.optimization_barrier"


class Dimension:
    """A run of `size` positions that values have in common, such as the batch. Compare them with `is`."""

    __slots__ = ("_parts", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self._parts: tuple[Dimension, ...] = ()
        """What it has turned out to be: one other dimension, or several that a reshape joins."""

    def __repr__(self) -> str:
        return f"<Dimension of {self.size} at {id(self):#x}>"


class Treatment(enum.Enum):
    """What an op does along a dimension. It is `ABSENT` if none of the op's values has the dimension."""

    ABSENT = enum.auto()
    KEPT = enum.auto()
    """It computes each position by itself."""
    REDUCED = enum.auto()
    """It combines all positions into one, as a sum or a maximum does."""
    MIXED = enum.auto()
    """It moves values along the dimension, relates two of its positions, or is not known."""


class _Rule(NamedTuple):
    sizes: list[int]
    mappings: list[list[list[int]]]
    """For each operand and then each result, and each of its dimensions, the factors there, slowest first."""

    @classmethod
    def read(cls, attribute: ir.Attribute) -> _Rule:
        rule = sdy.OpShardingRuleAttr(attribute)
        tensors = map(sdy.TensorMappingAttr, (*rule.operand_mappings, *rule.result_mappings))
        return cls(
            list(rule.factor_sizes),
            [
                [list(sdy.DimMappingAttr(dim).factor_indices) for dim in tensor.dim_mappings]
                for tensor in tensors
            ],
        )


class _Position(NamedTuple):
    """Where a value holds a `Dimension`."""

    place: int
    """The number of the value's dimension that joins it."""
    slower: int
    """The product of the sizes that are joined before it there."""


class Dimensions(Analysis):
    """`dimensions[value]` gives the `Dimension`s that each dimension of a value joins, slowest first.

    It sees through reshapes, loops and calls. A dimension of size 1 joins none. A constant that repeats one
    element shares none, since unrelated ops may share the constant. Shapes must be static.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._graph = graph = ValueGraph.of(module)
        self._dims: dict[ValueId, list[list[Dimension]]] = {}
        self._splats: set[ValueId] = set()
        self._keeping: dict[tuple[Function, Dimension], bool] = {}
        for frame, body in graph.bodies:
            for node in body.nodes[:-1]:
                self._add(Site(frame, node))
            if frame.calls and body is frame.flow.body:
                # A composite's operands share its cuts even if its decomposition does not read them.
                self._add_cuts(frame.calls[-1], frame.numbers(body.arguments))
        for source, target in graph.passed_on:
            if source not in self._splats:
                for own, other in zip(self._of(source), self._of(target)):
                    _identify(own, other)

    def __getitem__(self, value: Value) -> list[tuple[Dimension, ...]]:
        number = self._graph.number_of(value)
        return [tuple(_leaves(parts)) for parts in (self._of(number) if number >= 0 else _fresh(value))]

    def parts(self, value: Value) -> list[Dimension]:
        """Return the `Dimension`s of all the value's dimensions in one list, slowest first."""
        return [part for parts in self[value] for part in parts]

    def places(self, dimension: Dimension, value: Value) -> list[int]:
        """Return the numbers of the value's dimensions that hold this one. Attention's scores have two."""
        return [index for index, parts in enumerate(self[value]) if dimension in parts]

    def treatment(self, op: Op, dimension: Dimension) -> Treatment:
        """Say what an op does to a dimension. It mixes it unless known not to. A call does as its ops do."""
        held = self._held(op, dimension)
        if not any(held):
            return Treatment.ABSENT
        if any(len(positions) > 1 for positions in held):
            return Treatment.MIXED
        if op.name == _BARRIER:
            is_kept = True
        elif op.name == "stablehlo.reshape":
            is_kept = _is_reshaped_alike(op, *held)
        elif op.name == "func.call":
            is_kept = self._is_kept_within(op, dimension)
        elif (cut := self._cut(op, held)) and cut.results[0] is None:
            return Treatment.REDUCED
        else:
            is_kept = cut is not None and (op.name not in CALLS or self._is_kept_within(op, dimension))
        return Treatment.KEPT if is_kept else Treatment.MIXED

    def operand_places(self, op: Op, dimension: Dimension, position: int) -> list[int]:
        """Do as `places` does for an operand as this op reads it, which also serves for a constant."""
        value = (*op.operands, *op.results)[position]
        if not self._is_splat_value(value):
            return self.places(dimension, value)
        if op.name == _BARRIER:
            return self.places(dimension, op.results[position])
        held = self._held(op, dimension)
        if not any(held):
            return []
        if callee := self._callee(op):
            return self.places(dimension, callee.body.arguments[position])
        cut = self._cut(op, held)
        return [] if cut is None or (place := cut.operands[position]) is None else [place]

    def _held(self, op: Op, dimension: Dimension) -> list[list[_Position]]:
        """Return where each operand, and then each result, holds a dimension."""
        values = (*op.operands, *op.results)
        return [[] if self._is_splat_value(value) else self._positions(dimension, value) for value in values]

    def _positions(self, dimension: Dimension, value: Value) -> list[_Position]:
        return [
            _Position(place, math.prod(part.size for part in parts[:index]))
            for place, parts in enumerate(self[value])
            for index, part in enumerate(parts)
            if part is dimension
        ]

    def _cut(self, op: Op, held: Sequence[Sequence[_Position]]) -> Cut | None:
        """Return the op's cut that lies just where its operands and results hold a dimension."""
        if len({position.slower for positions in held for position in positions}) != 1:
            return None
        places = {
            index: positions[0].place if positions else None
            for index, (value, positions) in enumerate(zip((*op.operands, *op.results), held))
            if not self._is_splat_value(value)
        }
        for cut in cuts_of(op):
            wanted = (*cut.operands, *cut.results)
            if all(wanted[index] == place for index, place in places.items()):
                return cut
        return None

    def _is_splat_value(self, value: Value) -> bool:
        return self._graph.number_of(value) in self._splats

    def _callee(self, op: Op) -> Function | None:
        callee = op.callee
        return callee if callee and callee.has_body else None

    def _is_kept_within(self, op: Op, dimension: Dimension) -> bool:
        if not (callee := self._callee(op)):
            return False
        # A function's values are known for its first call, so this one must be like that.
        pairs = zip((*op.operands, *callee.body.returned), (*callee.body.arguments, *op.results))
        for source, target in pairs:
            inside = self._positions(dimension, target)
            if len(inside) > 1 or not (
                self._is_splat_value(source) or self._positions(dimension, source) == inside
            ):
                return False
        if (key := (callee, dimension)) not in self._keeping:
            self._keeping[key] = False  # This is the answer if the function calls itself.
            self._keeping[key] = all(self._is_positionwise(inner, dimension) for inner in callee.ops[:-1])
        return self._keeping[key]

    def _is_positionwise(self, op: Op, dimension: Dimension) -> bool:
        is_captured = any(self.places(dimension, capture) for capture in op.captures)
        return not is_captured and self.treatment(op, dimension) in (Treatment.ABSENT, Treatment.KEPT)

    def _add(self, site: Site) -> None:
        operands, results = site.operands, site.results
        if self._is_splat(site):
            self._splats.update(results)
        elif rule := self._rule(site):
            factors = list(map(Dimension, rule.sizes))
            for number, mapping in zip((*operands, *results), rule.mappings):
                if number not in self._splats:
                    for own, indices in zip(self._of(number), mapping):
                        _identify(own, [factors[index] for index in indices])
        elif site.name not in CALLS:
            self._add_cuts(site.op, [*operands, *results])

    def _add_cuts(self, op: Op, numbers: Sequence[ValueId]) -> None:
        """Identify the dimensions along each of the op's cuts. `numbers` are its operands and results."""
        for cut in cuts_of(op):
            places = zip(numbers, (*cut.operands, *cut.results))
            dims = [self._of(held)[at] for held, at in places if at is not None and held not in self._splats]
            for first, second in itertools.pairwise(dims):
                _identify(first, second)

    def _is_splat(self, site: Site) -> bool:
        if site.name == "stablehlo.constant":
            value = site.op.attributes.raw("value")
            return isinstance(value, ir.DenseElementsAttr) and bool(value.is_splat)
        is_simple = site.name in ops_with(Trait.REARRANGING | Trait.ELEMENTWISE) or is_constraint(site.op)
        return is_simple and all(value in self._splats or not self._of(value) for value in site.operands)

    def _rule(self, site: Site) -> _Rule | None:
        op = site.op
        if site.name in ops_with(Trait.ELEMENTWISE) or site.name == "stablehlo.iota" or is_constraint(op):
            shape = op.result.shape
            whole = [[dim] for dim in range(len(shape))]
            return _Rule(list(shape), [whole if value.shape else [] for value in (*op.operands, op.result)])
        return self._written.get(op)

    @cached_property
    def _written(self) -> dict[Op, _Rule]:
        """Have Shardy write its rules on a copy."""
        ops, copy = self.module.find(), self.module.copy()
        for op in ops:
            if any(is_tensor(result_type) and not is_static(result_type) for result_type in op.result_types):
                raise op.error("dimensions can be followed only in static shapes", "--arg-types gives them")
        copy.run_native_passes("func.func(sdy-populate-op-sharding-rules)")
        attributes = {op: twin.attributes.raw("sdy.sharding_rule") for op, twin in zip(ops, copy.find())}
        rules = {rule: _Rule.read(rule) for rule in set(attributes.values()) if rule is not None}
        return {op: rules[attribute] for op, attribute in attributes.items() if attribute is not None}

    def _of(self, number: ValueId) -> list[list[Dimension]]:
        if number not in self._dims:
            self._dims[number] = _fresh(self._graph.value(number))
        return self._dims[number]


def _is_reshaped_alike(op: Op, before: Sequence[_Position], after: Sequence[_Position]) -> bool:
    """Whether a dimension has the same stride on both sides of a reshape, so that none cuts across it."""
    if not before or not after:
        return False
    sides = ((op.operands[0], before[0]), (op.result, after[0]))
    return len({math.prod(value.shape[: at.place]) * at.slower for value, at in sides}) == 1


def _fresh(value: Value) -> list[list[Dimension]]:
    return [[Dimension(size)] for size in value.shape] if is_tensor(value.type) else []


def _leaves(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """Return the dimensions that these have turned out to be, without those of size 1."""
    leaves = []
    for dimension in map(_end_of_chain, dimensions):
        if dimension._parts:
            leaves += _leaves(dimension._parts)
        elif dimension.size != 1:
            leaves.append(dimension)
    return leaves


def _end_of_chain(dimension: Dimension) -> Dimension:
    """Follow dimensions that are each one other. All then point at the last, so the next search is short."""
    chain = []
    while len(dimension._parts) == 1:
        chain.append(dimension)
        [dimension] = dimension._parts
    for link in chain[:-1]:
        link._parts = (dimension,)
    return dimension


def _identify(first: Sequence[Dimension], second: Sequence[Dimension]) -> None:
    """Make two runs of dimensions the same, as far as their sizes nest. A slice's two sides stay apart."""
    left, right = _leaves(first), _leaves(second)
    if math.prod(dimension.size for dimension in left) != math.prod(dimension.size for dimension in right):
        return
    while left and right:
        small, large = sorted((right[0], left[0]), key=lambda dimension: dimension.size)
        if not small.size or large.size % small.size:
            return
        if large.size != small.size:
            large._parts = (Dimension(small.size), Dimension(large.size // small.size))
            left, right = _leaves(left), _leaves(right)
        else:
            small._parts = () if small is large else (large,)
            left, right = _leaves(left[1:]), _leaves(right[1:])
