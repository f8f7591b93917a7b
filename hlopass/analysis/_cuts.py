"""The dimensions along which each op may run in chunks. An op or a dimension that is not listed may not.

This is stricter than sharding. A device can hold a part of the array that a scatter writes to, because the
partitioner then shifts the indices. A chunk runs the op as it stands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hlopass.analysis._traits import Trait, ops_with
from hlopass.composites import DEFINITIONS
from hlopass.ir import ConvolutionDimensions, DotSide, GatherDimensions, Op, ScatterDimensions, Value
from hlopass.sharding import is_constraint


class Cut(NamedTuple):
    """One dimension of an op, whose positions it computes apart or, if its results lack it, combines."""

    operands: Sequence[int | None]
    """For each operand, which of its dimensions this is. It is None if each chunk reads the operand whole."""
    results: Sequence[int | None]


def cuts_of(op: Op) -> list[Cut]:
    """Return the op's cuts. Reshapes, barriers and calls have none, since `Dimensions` follows those."""
    rule = _elementwise if is_constraint(op) else RULES.get(rule_name(op))
    return list(rule(op)) if rule else []


def rule_name(op: Op) -> str:
    """Return an op's key in `RULES`: its name or, for a composite or a custom call, its marked target."""
    marks = {"stablehlo.composite": "composite ", "stablehlo.custom_call": "custom_call "}
    return marks[op.name] + str(op.target) if op.name in marks else op.name


def _rank(value: Value) -> int:
    return len(value.shape)


def _dims(op: Op) -> range:
    return range(_rank(op.results[0]))


def _in_place(op: Op, dims: Iterable[int]) -> Iterator[Cut]:
    """Yield cuts along dimensions that have the same number in each operand and result that is no scalar."""
    for dim in dims:
        yield Cut([dim if operand.shape else None for operand in op.operands], [dim] * len(op.results))


def _elementwise(op: Op) -> Iterator[Cut]:
    return _in_place(op, _dims(op))


def _all_but(op: Op, mixed: Iterable[int]) -> Iterator[Cut]:
    """Yield cuts along all dimensions but the `mixed` ones. A negative number counts from the end."""
    numbers = {_dims(op)[axis] for axis in mixed}
    return _in_place(op, (dim for dim in _dims(op) if dim not in numbers))


def _taken_whole(op: Op, whole: Value, part: Value) -> Iterator[Cut]:
    """Yield the cuts that a slice or an update takes whole. It starts at 0 there, as starts are clamped."""
    return _in_place(op, (dim for dim in _dims(op) if whole.shape[dim] == part.shape[dim]))


def _pad(op: Op) -> Iterator[Cut]:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    amounts = zip(*(op.attributes[name] for name in names))
    return _in_place(op, (dim for dim, added in enumerate(amounts) if not any(added)))


def _windows(op: Op) -> Iterator[Cut]:
    """Yield the cuts along which each window is one element, and each element is one window."""
    ones, names = [1] * len(_dims(op)), ("window_dimensions", "window_strides", "base_dilations")
    steps = [op.attributes.get(name, ones) for name in names]
    for dim, (*own, padding) in enumerate(zip(*steps, op.attributes.get("padding", [(0, 0)] * len(ones)))):
        if own == [1, 1, 1] and not any(padding):
            yield from _in_place(op, [dim])


def _broadcast(op: Op) -> Iterator[Cut]:
    sources = {dim: source for source, dim in enumerate(op.attributes["broadcast_dimensions"])}
    for dim in _dims(op):
        is_repeated = dim not in sources or op.operands[0].shape[sources[dim]] == 1
        yield Cut([None if is_repeated else sources[dim]], [dim])


def _transpose(op: Op) -> Iterator[Cut]:
    return (Cut([source], [dim]) for dim, source in enumerate(op.attributes["permutation"]))


def _reduce(op: Op) -> Iterator[Cut]:
    count, reduced, kept = len(op.results), op.attributes["dimensions"], iter(_dims(op))
    for dim in range(_rank(op.operands[0])):
        yield Cut([dim] * count + [None] * count, [None if dim in reduced else next(kept)] * count)


def _product(left: DotSide, right: DotSide) -> Iterator[Cut]:
    kept = [
        *zip(left.batch, right.batch),
        *((dim, None) for dim in left.free),
        *((None, dim) for dim in right.free),
    ]
    yield from (Cut(pair, [dim]) for dim, pair in enumerate(kept))
    yield from (Cut(pair, [None]) for pair in zip(left.summed, right.summed))


def _dot(op: Op) -> Iterator[Cut]:
    left, right = op.operands
    return _product(DotSide(left, (), (_rank(left) - 1,)), DotSide(right, (), (0,)))


def _convolution(op: Op) -> Iterator[Cut]:
    """Yield a convolution's cuts. A grouped dimension has none, since the number of groups would stay."""
    numbers = op.dimensions
    assert isinstance(numbers, ConvolutionDimensions)
    is_one_batch, is_dense = (op.attributes[f"{name}_group_count"] == 1 for name in ("batch", "feature"))
    if is_one_batch:
        yield Cut([numbers.input_batch_dimension, None], [numbers.output_batch_dimension])
    if is_dense:
        yield Cut([numbers.input_feature_dimension, numbers.kernel_input_feature_dimension], [None])
    if is_one_batch and is_dense:
        yield Cut([None, numbers.kernel_output_feature_dimension], [numbers.output_feature_dimension])


def _lookup(op: Op, table: Value, indices: Value, slices: Value) -> Iterator[tuple[int | None, ...]]:
    """Yield each cut of a gather or a scatter, as a dimension of the table, the indices and the slices.

    The slices are the gather's result, or the scatter's updates.
    """
    assert isinstance(op.dimensions, GatherDimensions | ScatterDimensions)
    window, collapsed, of_table, of_indices, indexed, vector = op.dimensions
    # First come the dimensions that list slices.
    batched = dict(zip(of_indices, of_table))
    listing = (dim for dim in range(_rank(indices)) if dim != vector)
    for dim, place in zip(listing, (dim for dim in range(_rank(slices)) if dim not in window)):
        yield batched.get(dim), dim, place
    # Then come those that a slice takes whole, and that no index moves it along.
    spanned = (dim for dim in range(_rank(table)) if dim not in (*collapsed, *of_table))
    for dim, place in zip(spanned, window):
        if dim not in indexed and table.shape[dim] == slices.shape[place]:
            yield dim, None, place


def _gather(op: Op) -> Iterator[Cut]:
    for table, indices, slices in _lookup(op, op.operands[0], op.operands[1], op.result):
        yield Cut([table, indices], [slices])


def _scatter(op: Op) -> Iterator[Cut]:
    count = len(op.results)
    for table, indices, slices in _lookup(op, op.operands[0], op.operands[count], op.operands[-1]):
        yield Cut([*[table] * count, indices, *[slices] * count], [table] * count)


def _composite(op: Op) -> Iterator[Cut]:
    composite, shapes = DEFINITIONS[str(op.target)].of(op), [operand.shape for operand in op.operands]
    sides = composite.dimensions(shapes)
    for dim in composite.batch(shapes):
        yield Cut(*([dims.index(dim) if dim in dims else None for dims in side] for side in sides))


RULES: dict[str, Callable[[Op], Iterable[Cut]]] = {
    **dict.fromkeys(ops_with(Trait.ELEMENTWISE), _elementwise),
    "chlo.top_k": lambda op: _all_but(op, [-1]),
    **{f"composite {name}": _composite for name in DEFINITIONS},
    "custom_call mhlo.erf": _elementwise,
    "custom_call mhlo.tan": _elementwise,
    "custom_call mhlo.topk": lambda op: _all_but(op, [-1]),
    "stablehlo.bitcast_convert": lambda op: _in_place(op, range(min(map(_rank, (*op.operands, op.result))))),
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.cholesky": lambda op: _all_but(op, [-2, -1]),
    "stablehlo.concatenate": lambda op: _all_but(op, [op.attributes["dimension"]]),
    "stablehlo.convolution": _convolution,
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": lambda op: _product(*DotSide.both(op)),
    "stablehlo.dynamic_slice": lambda op: _taken_whole(op, op.operands[0], op.result),
    "stablehlo.dynamic_update_slice": lambda op: _taken_whole(op, *op.operands[:2]),
    "stablehlo.fft": lambda op: _all_but(op, range(-len(op.attributes["fft_length"]), 0)),
    "stablehlo.gather": _gather,
    "stablehlo.iota": lambda op: _all_but(op, [op.attributes["iota_dimension"]]),
    "stablehlo.pad": _pad,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _windows,
    "stablehlo.reverse": lambda op: _all_but(op, op.attributes["dimensions"]),
    "stablehlo.scatter": _scatter,
    "stablehlo.select_and_scatter": _windows,
    "stablehlo.slice": lambda op: _taken_whole(op, op.operands[0], op.result),
    "stablehlo.sort": lambda op: _all_but(op, [op.attributes.get("dimension", -1)]),
    "stablehlo.transpose": _transpose,
    "stablehlo.triangular_solve": lambda op: _all_but(op, [-2, -1]),
}
"""The tests run each of these both whole and in chunks, and fail if they have no sample of one."""
