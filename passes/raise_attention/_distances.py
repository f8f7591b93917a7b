"""Shrinks a bias or a mask that depends only on how far a key is from its query, as T5's bias does.

Such a value is the same all along each diagonal, so one number for each *distance* holds it. The ops that
make it are copied to work on those numbers. Its gradient shrinks too where it ends in a scatter by distance,
which is how a table's gradient is made: that scatter would add up each diagonal anyway.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlopass.analysis import Constants, OpIndex, Trait, ops_with
from hlopass.composites import Attention
from hlopass.ir import GatherDimensions, Module, Op, ScatterDimensions, Value, with_shape
from hlopass.passes.raise_attention._layouts import Obstacle, combiner_of, is_rounding, wide_places
from hlopass.rewrite import erase_dead_ops, erase_unused_functions

# A smaller bias takes little memory, and is quicker to read than to spread over the diagonals.
_MOST_LEFT_WHOLE = 1024 * 1024
Insert = Callable[[Attention, Sequence[Value], Op], list[Value]]


class _Square(NamedTuple):
    """A value, with its dimensions for the queries and for the keys."""

    value: Value
    queries: int
    keys: int

    @property
    def shrunk_shape(self) -> list[int]:
        shape = list(self.value.shape)
        shape[self.queries], shape[self.keys] = 1, shape[self.queries] + shape[self.keys] - 1
        return shape


def shrink_to_distances(module: Module, insert: Insert) -> None:
    """Give the attentions such operands by distance. `insert` makes a composite before an op."""
    sites = [op for op in OpIndex.of(module).find("stablehlo.composite") if _squares_of(op)]
    if not sites:
        return
    shrinker, replaced = _Shrinker(module, insert), list[Op]()
    sides = {square.value.shape[-2:] for site in sites for square in _squares_of(site).values()}
    for scatter in OpIndex.of(module).find("stablehlo.scatter"):
        shape = scatter.operands[-1].shape
        for dims in itertools.permutations(range(len(shape)), 2):
            if tuple(shape[dim] for dim in dims) in sides:
                with contextlib.suppress(Obstacle):
                    replaced += shrinker.shrink_scatter(scatter, *dims)
                    break
    for site in (site for site in sites if site not in replaced):
        if (operands := shrinker.operands(site, keeps_the_bias=True)) != site.operands:
            site.replace_with(*insert(Attention.of(site), operands, site))
    erase_dead_ops(module)  # Those are the whole values, and the copies of attempts that failed.
    erase_unused_functions(module)


def _squares_of(site: Op) -> dict[int, _Square]:
    """Return the large operands of an attention's terms that vary by query and by key, by their numbers."""
    if site.target not in Attention.names:
        return {}
    last = len(site.operands[0].shape) - 1
    dims, _ = Attention.of(site).dimensions([operand.shape for operand in site.operands])
    return {
        number: _Square(operand, last - 1, last)
        for number, operand in enumerate(site.operands)
        if dims[number][-2:] == (last - 1, last) and np.prod(operand.shape[-2:]) > _MOST_LEFT_WHOLE
    }


class _Shrinker:
    """Makes the shrunk copy of a square, or raises an `Obstacle`. A failed attempt changes no op."""

    def __init__(self, module: Module, insert: Insert) -> None:
        self._constants, self._insert = Constants(module, largest=_MOST_LEFT_WHOLE), insert
        self._elements = functools.cache(self._make_elements)
        self._sums = functools.cache(self._make_sums)
        self._copies: dict[Op, list[Value]] = {}
        """The results of the copy of each backward composite that gives its bias's gradient by distance."""

    def operands(self, site: Op, *, keeps_the_bias: bool) -> list[Value]:
        """Return the composite's operands, shrunk where possible, but perhaps not a bias with a gradient."""
        operands = site.operands
        for number, square in _squares_of(site).items():
            if not (keeps_the_bias and number == Attention.of(site).bias_number):
                with contextlib.suppress(Obstacle):
                    operands[number] = self._elements(square)
        return operands

    def shrink_scatter(self, scatter: Op, queries: int, keys: int) -> list[Op]:
        """Make a scatter add the sums of diagonals. Return the composites that now give those."""
        promises = (scatter.attributes.get(name) for name in ("unique_indices", "indices_are_sorted"))
        if len(scatter.results) > 1 or combiner_of(scatter) != "add" or any(promises):
            raise Obstacle
        self._sums.cache_clear()
        self._copies.clear()
        updates = _Square(scatter.operands[2], queries, keys)
        shrunk = self._elements(_indices_of(scatter, updates)), self._sums(updates)
        for number, value in enumerate(shrunk, start=1):
            scatter.set_operand(number, value)
        for site, results in self._copies.items():
            for old, new in zip(site.results[:3], results):
                old.replace_uses_with(new)
        return list(self._copies)

    def _make_elements(self, square: _Square) -> Value:
        """Return the one element of each diagonal."""
        if (op := square.value.producer) is None:
            raise Obstacle
        if (element := self._constants.element(square.value)) is not None:
            return _constant(op, square, element)
        if op.name == "stablehlo.broadcast_in_dim" and {*square[1:]}.isdisjoint(wide_places(op).values()):
            return _copy(op, square, op.operands)
        if op.name in ops_with(Trait.REARRANGING):
            return _copy(op, square, [self._elements(_before_rearranging(op, square))])
        if op.name == "stablehlo.gather":
            return _copy(op, square, [op.operands[0], self._elements(_indices_of(op, square))])
        if op.name not in ops_with(Trait.ELEMENTWISE):
            raise Obstacle
        operands = [square._replace(value=operand) for operand in op.operands]
        if op.name in ("stablehlo.compare", "stablehlo.subtract"):
            ramps = dict(filter(None, map(self._ramp, operands)))
            if len(ramps) == 2:
                # Take the last query for all. Each distance is then that of one key, or of one past the last.
                count, last = square.shrunk_shape[square.keys], square.value.shape[square.queries] - 1
                places = {square.queries: np.array(last), square.keys: np.arange(count)}
                lists = (places[dim] + start for dim, start in ramps.items())
                return _copy(op, square, [_constant(op, *pair) for pair in zip(operands, lists)])
        return _copy(op, square, [self._elements(own) if own.value.shape else own.value for own in operands])

    def _make_sums(self, square: _Square) -> Value:
        """Return the sum of each diagonal, of a value that is linear in the gradients of biases."""
        if (op := square.value.producer) is None:
            raise Obstacle
        if self._constants.element(square.value) == 0:
            return self._elements(square)
        if op.name == "stablehlo.composite":
            return self._of_composite(op, square)
        if op.name in ops_with(Trait.REARRANGING):
            return _copy(op, square, [self._sums(_before_rearranging(op, square))])
        ways = {
            "stablehlo.add": [self._sums, self._sums],
            "stablehlo.multiply": [self._sums, self._elements],
            "stablehlo.select": [self._elements, self._sums, self._sums],
        }.get(op.name, [self._sums] if is_rounding(op) else None)
        if ways is None or not all(operand.shape for operand in op.operands):
            raise Obstacle
        return _copy(op, square, [way(square._replace(value=own)) for way, own in zip(ways, op.operands)])

    def _of_composite(self, site: Op, gradient: _Square) -> Value:
        squares = _squares_of(site)
        bias = squares.get(Attention.of(site).bias_number or 0) if squares else None
        if not bias or gradient != bias._replace(value=site.results[-1]):
            raise Obstacle
        self._elements(bias)  # Without a bias by distance, the composite gives no gradient by distance.
        operands = self.operands(site, keeps_the_bias=False)
        self._copies[site] = self._insert(Attention.of(site), operands, site)
        return self._copies[site][-1]

    def _ramp(self, square: _Square) -> tuple[int, int] | None:
        """Return a dimension and a start, if the value only counts up from that along the queries or keys."""
        if square.value.dtype.name not in ("int32", "int64"):
            return None
        for dim in (square.queries, square.keys):
            value, own = square.value, dim
            while (op := value.producer) and op.name in ops_with(Trait.REARRANGING):
                sources = {place: source for source, place in wide_places(op).items()}
                if own not in sources:
                    break
                value, own = op.operands[0], sources[own]
            if op and op.name == "stablehlo.iota" and op.attributes["iota_dimension"] == own:
                return dim, 0
            size = square.value.shape[dim]
            array = self._constants[value] if np.prod(value.shape) == value.shape[own] == size else None
            if array is not None and 0 <= array.flat[0] < size and (np.diff(array.ravel()) == 1).all():
                return dim, int(array.flat[0])
        return None


def _before_rearranging(op: Op, square: _Square) -> _Square:
    sources = {place: source for source, place in wide_places(op).items()}
    dims = square.queries, square.keys
    if any(dim not in sources or op.operands[0].shape[sources[dim]] != op.result.shape[dim] for dim in dims):
        raise Obstacle
    return _Square(op.operands[0], *(sources[dim] for dim in dims))


def _indices_of(lookup: Op, slices: _Square) -> _Square:
    """Return the indices of a gather or a scatter, given its result or its updates."""
    assert isinstance(lookup.dimensions, GatherDimensions | ScatterDimensions)
    window, _, batched, _, _, vector = lookup.dimensions
    indices = lookup.operands[1]
    listed = (dim for dim in range(len(slices.value.shape)) if dim not in window)
    dims = dict(zip(listed, (dim for dim in range(len(indices.shape)) if dim != vector)))
    if batched or not {slices.queries, slices.keys} <= dims.keys():
        raise Obstacle
    return _Square(indices, dims[slices.queries], dims[slices.keys])


def _copy(op: Op, square: _Square, operands: Sequence[Value]) -> Value:
    attributes = {name: op.attributes.raw(name) for name in op.attributes if "sharding" not in name}
    type = with_shape(op.result.type, square.shrunk_shape)
    return op.insert_before(op.name, operands, [type], attributes).result


def _constant(before: Op, square: _Square, array: Any) -> Value:
    """Insert a shrunk value that is one element, or one for each distance."""
    small = before.insert_constant(array.astype(square.value.dtype))
    dims = {"broadcast_dimensions": [square.keys][: array.ndim]}
    wide = with_shape(square.value.type, square.shrunk_shape)
    return before.insert_before("stablehlo.broadcast_in_dim", [small], [wide], dims).result
