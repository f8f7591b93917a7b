"""Says which dimensions of which values are the same one.

Shardy has a *rule* for each op, such as `([i, k], [k, j]) -> ([i, j])` for a matmul, whose letters are
*factors*. Two ops that share a value share its factors too, and each class of factors is one `Dimension`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxlib.mlir.dialects import sdy

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._traits import Trait, ops_with
from hlopass.analysis._value_graph import CALLEES, Site, ValueGraph
from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, Value, is_static, is_tensor
from hlopass.sharding import is_constraint

Mapping = list[list[int]]
"""For each dimension of a tensor, the numbers of its factors, slowest first."""
_BARRIER = "stablehlo.optimization_barrier"
# A rule only says how an op can be sharded. A random draw can be, and yet its positions are not alike.
_DESCRIBED_BY_THEIR_RULES = {
    *ops_with(Trait.ELEMENTWISE | Trait.REARRANGING | Trait.SUMMARIZING),
    "chlo.top_k",
    *(
        f"stablehlo.{name}"
        for name in """
            bitcast_convert cholesky concatenate dynamic_slice dynamic_update_slice fft gather iota pad
            reduce_window reverse select_and_scatter slice sort triangular_solve
        """.split()  # noqa: SIM905
    ),
}


class Dimension:
    """A run of positions that values have in common, such as the batch. Compare them with `is`."""

    __slots__ = ("_parts", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self._parts: tuple[Dimension, ...] = ()
        """What it has turned out to be: one other dimension, or several that a reshape joins."""

    def __repr__(self) -> str:
        return f"<Dimension of {self.size} at {id(self):#x}>"


class Treatment(enum.Enum):
    """What an op does along a dimension."""

    ABSENT = enum.auto()
    KEPT = enum.auto()
    """It computes each position by itself."""
    REDUCED = enum.auto()
    """It combines all positions into one, as a sum or a maximum does."""
    MIXED = enum.auto()
    """It moves values along the dimension, relates two of its positions, or is not known."""


class _Rule(NamedTuple):
    sizes: list[int]
    mappings: list[Mapping]
    """Those of the operands, and then those of the results."""
    reduced: frozenset[int] = frozenset()
    mixed: frozenset[int] = frozenset()

    @classmethod
    def read(cls, attribute: ir.Attribute) -> _Rule:
        rule = sdy.OpShardingRuleAttr(attribute)
        tensors = map(sdy.TensorMappingAttr, (*rule.operand_mappings, *rule.result_mappings))
        return cls(
            list(rule.factor_sizes),
            [[list(sdy.DimMappingAttr(dim).factor_indices) for dim in each.dim_mappings] for each in tensors],
            frozenset(rule.reduction_factors),
            frozenset([*rule.permutation_factors, *rule.need_replication_factors]),
        )


class Dimensions(Analysis):
    """`dimensions[value]` gives the `Dimension`s that each dimension of a value joins, slowest first.

    It sees through reshapes, loops and calls. A dimension of size 1 joins none. A constant that repeats one
    element shares none, since unrelated ops may share the constant. Shapes must be static.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._graph = graph = ValueGraph.of(module)
        self._dims: dict[int, list[list[Dimension]]] = {}
        self._factors: dict[Op, tuple[_Rule, list[Dimension]]] = {}
        self._splats: set[int] = set()
        self._keeping: dict[tuple[Function, Dimension], bool] = {}
        for frame, body in graph.bodies:
            for node in body.nodes[:-1]:
                self._add(Site(frame, node))
        for source, target in graph.passed_on:
            for own, other in zip(self._of(source), self._of(target)) if source not in self._splats else ():
                _identify(own, other)

    def __getitem__(self, value: Value) -> list[tuple[Dimension, ...]]:
        number = self._graph.number_of(value)
        return [tuple(_leaves(each)) for each in (self._of(number) if number >= 0 else _fresh(value))]

    def places(self, dimension: Dimension, value: Value) -> list[int]:
        """Return the numbers of the value's dimensions that hold this one. Attention's scores have two."""
        return [index for index, parts in enumerate(self[value]) if dimension in parts]

    def treatment(self, op: Op, dimension: Dimension) -> Treatment:
        """A call or a composite keeps a dimension if each op of its function does."""
        if op.name == _BARRIER or self._callee(op):
            return self._treatment_within(op, dimension)
        rule, factors = self._factors.get(op, (_Rule([], []), []))
        found = [index for index, each in enumerate(factors) if dimension in _leaves([each])]
        expected = [
            self.operand_places(op, dimension, position)
            for position in range(len(op.operands) + len(op.results))
        ]
        held = [self.places(dimension, each) for each in (*op.operands, *op.results)]
        if not found and not any(held):
            return Treatment.ABSENT
        is_splat = [self._graph.number_of(each) in self._splats for each in (*op.operands, *op.results)]
        agrees = all(free or own == wanted for own, wanted, free in zip(held, expected, is_splat))
        is_described = op.name in _DESCRIBED_BY_THEIR_RULES or is_constraint(op) or _is_op_as_call(op)
        if len(found) != 1 or not agrees or not is_described or found[0] in rule.mixed:
            return Treatment.MIXED
        return Treatment.REDUCED if found[0] in rule.reduced else Treatment.KEPT

    def operand_places(self, op: Op, dimension: Dimension, position: int) -> list[int]:
        """Do as `places` does for an operand as this op reads it, which also serves for a constant."""
        if op.name == _BARRIER:
            return self.places(dimension, op.results[position % len(op.results)])
        if callee := self._callee(op):
            return self.places(dimension, [*callee.body.arguments, *op.results][position])
        if op not in self._factors:
            return []
        rule, factors = self._factors[op]
        dims = enumerate(rule.mappings[position])
        return [index for index, own in dims if dimension in _leaves(factors[each] for each in own)]

    def _callee(self, op: Op) -> Function | None:
        callee = self.module.function(op.attributes[CALLEES[op.name]]) if op.name in CALLEES else None
        return callee if callee and callee.has_body else None

    def _treatment_within(self, op: Op, dimension: Dimension) -> Treatment:
        if not any(self.places(dimension, each) for each in (*op.operands, *op.results)):
            return Treatment.ABSENT
        if not (callee := self._callee(op)):
            return Treatment.KEPT

        def pattern(value: Value) -> list[list[tuple[int, bool]]]:
            return [[(each.size, each is dimension) for each in parts] for parts in self[value]]

        # A function's values are known for its first call, so this one must be like that.
        is_alike = all(
            pattern(source) == pattern(target) or self._graph.number_of(source) in self._splats
            for source, target in zip(
                (*op.operands, *callee.body.returned), (*callee.body.arguments, *op.results)
            )
        )
        if (key := (callee, dimension)) not in self._keeping:
            self._keeping[key] = all(
                self._is_same_at_each_position(each, dimension) for each in callee.ops[:-1]
            )
        return Treatment.KEPT if is_alike and self._keeping[key] else Treatment.MIXED

    def _is_same_at_each_position(self, op: Op, dimension: Dimension) -> bool:
        if op.name == "stablehlo.iota" and op.attributes["iota_dimension"] in self.places(
            dimension, op.result
        ):
            return False
        is_captured = any(self.places(dimension, each) for each in op.captures)
        return not is_captured and self.treatment(op, dimension) in (Treatment.ABSENT, Treatment.KEPT)

    def _add(self, site: Site) -> None:
        operands, results = site.operands, site.results
        if self._is_splat(site):
            self._splats.update(results)
        elif rule := self._rule(site):
            factors = list(map(Dimension, rule.sizes))
            self._factors.setdefault(site.op, (rule, factors))
            for number, mapping in zip((*operands, *results), rule.mappings):
                for own, indices in zip(self._of(number), mapping) if number not in self._splats else ():
                    _identify(own, [factors[each] for each in indices])

    def _is_splat(self, site: Site) -> bool:
        if site.name == "stablehlo.constant":
            value = site.op.attributes.raw("value")
            return isinstance(value, ir.DenseElementsAttr) and bool(value.is_splat)
        is_simple = site.name in ops_with(Trait.REARRANGING | Trait.ELEMENTWISE) or is_constraint(site.op)
        return is_simple and all(each in self._splats or not self._of(each) for each in site.operands)

    def _rule(self, site: Site) -> _Rule | None:
        op = site.op
        if site.name in ops_with(Trait.ELEMENTWISE) or site.name == "stablehlo.iota" or is_constraint(op):
            shape = op.result.shape
            whole = [[dim] for dim in range(len(shape))]
            return _Rule(list(shape), [whole if each.shape else [] for each in (*op.operands, op.result)])
        rule = self._written.get(op)
        if rule and site.name == "stablehlo.pad":  # Shardy overlooks padding that leaves the size as it is.
            amounts = zip(
                rule.mappings[0], op.attributes["edge_padding_low"], op.attributes["interior_padding"]
            )
            return rule._replace(mixed=rule.mixed.union(*(own for own, *added in amounts if any(added))))
        return rule

    @cached_property
    def _written(self) -> dict[Op, _Rule]:
        """Have Shardy write its rules on a copy."""
        ops, copy = self.module.find(), self.module.copy()
        for op in ops:
            if any(is_tensor(each) and not is_static(each) for each in op.result_types):
                raise op.error("dimensions can be followed only in static shapes", "--arg-types gives them")
        copy.run_native_passes("func.func(sdy-populate-op-sharding-rules)")
        attributes = {op: twin.attributes.raw("sdy.sharding_rule") for op, twin in zip(ops, copy.find())}
        rules = {each: _Rule.read(each) for each in set(attributes.values()) if each is not None}
        return {op: rules[each] for op, each in attributes.items() if each is not None}

    def _of(self, number: int) -> list[list[Dimension]]:
        if number not in self._dims:
            self._dims[number] = _fresh(self._graph.value(number))
        return self._dims[number]


def _is_op_as_call(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and op.target in ("mhlo.erf", "mhlo.tan", "mhlo.topk")


def _fresh(value: Value) -> list[list[Dimension]]:
    return [[Dimension(size)] for size in value.shape] if is_tensor(value.type) else []


def _leaves(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """Return the dimensions that these have turned out to be, without those of size 1."""
    leaves = []
    for each in map(_end_of_chain, dimensions):
        if each._parts:
            leaves += _leaves(each._parts)
        elif each.size != 1:
            leaves.append(each)
    return leaves


def _end_of_chain(dimension: Dimension) -> Dimension:
    """Follow dimensions that are each one other. All then point at the last, so the next search is short."""
    chain = []
    while len(dimension._parts) == 1:
        chain.append(dimension)
        [dimension] = dimension._parts
    for each in chain[:-1]:
        each._parts = (dimension,)
    return dimension


def _identify(first: Sequence[Dimension], second: Sequence[Dimension]) -> None:
    """Make two runs of dimensions the same, as far as their sizes nest. A slice's two sides stay apart."""
    left, right = _leaves(first), _leaves(second)
    if math.prod(each.size for each in left) != math.prod(each.size for each in right):
        return
    while left and right:
        small, large = sorted((right[0], left[0]), key=lambda each: each.size)
        if not small.size or large.size % small.size:
            return
        if large.size != small.size:
            large._parts = (Dimension(small.size), Dimension(large.size // small.size))
            left, right = _leaves(left), _leaves(right)
        else:
            small._parts = () if small is large else (large,)
            left, right = _leaves(left[1:]), _leaves(right[1:])
