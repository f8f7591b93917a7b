"""Puts the composites in an attention's place."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.ir import Op, Region, Value, move_ops
from hlopass.passes.lower_attention import (
    Composites,
)
from hlopass.passes.raise_attention._arrangements import Order
from hlopass.passes.raise_attention._claims import Test
from hlopass.passes.raise_attention._layouts import FEATURES, Factor, Obstacle, by_dimension, covers, cut
from hlopass.passes.raise_attention._matching import (
    KEY_GRADIENT,
    OUTPUT,
    VALUE_GRADIENT,
    Attention,
)
from hlopass.passes.raise_attention._views import View
from hlopass.rewrite import in_order


def order_for(attention: Attention, platform: str) -> Order:
    """Cut every layout into the same factors, and check that each value has the ones that it should."""
    operands, results = attention.operands, attention.given
    masking: list[View | Test] = [*attention.mask.tests, *attention.ids]
    data = [*attention.term_operands, *filter(None, [attention.sink]), *results[len(attention.results) :]]
    views: list[View | Test] = [*operands.values(), *results, *masking, *data]
    pieces = [each for view in views for each in view.layout]
    pieces += [
        each
        for name in "qk"
        for dim in by_dimension(operands[name].layout, operands[name].value.shape)
        for each in dim
    ]
    queries, keys = attention.queries, attention.keys
    edges = {edge for each in (*pieces, queries, keys) for edge in (each.stride, each.end) if edge < FEATURES}
    edges = {edge for edge in edges if not any(axis.stride < edge < axis.end for axis in (queries, keys))}

    def batch_of(view: View | Test, *others: Factor) -> set[Factor]:
        factors = cut(view.layout, edges)
        rest = {each for each in factors if each.stride < FEATURES} - set(others)
        if (
            any(each not in factors for each in others)
            or covers(tuple(rest), queries)
            or covers(tuple(rest), keys)
        ):
            raise Obstacle("its operands do not have the axes of queries, keys and values")
        return rest

    everything, shared = batch_of(operands["q"], queries), batch_of(operands["k"], keys)
    for name, view in (*operands.items(), *attention.results):
        axis, wanted = (
            (keys, shared) if name in ("k", "v", KEY_GRADIENT, VALUE_GRADIENT) else (queries, everything)
        )
        features = [each for each in view.layout if each.stride >= FEATURES]
        if (
            batch_of(view, axis) != wanted
            or len(features) != 1
            or features[0].stride != FEATURES
            or not shared <= everything
        ):
            raise Obstacle("its keys and its values are not grouped alike")
    if "do" in operands and len({_width(operands["do"]), _width(operands["v"])}) > 1:
        raise Obstacle("its weights are also applied transposed, to values of another width")
    for each in (*masking, *data):
        varying = batch_of(each, *(axis for axis in (queries, keys) if covers(each.layout, axis)))
        if each in masking and not varying <= shared:
            raise Obstacle("its mask differs between the heads of a group")
    batch, groups = (tuple(sorted(each, reverse=True)) for each in (shared, everything - shared))
    narrow = ("bfloat16", "float16") if platform == "cuda" else ("bfloat16",)
    return Order(
        batch, groups, queries, keys, frozenset(edges), attention.scale, attention.is_precise, narrow
    )


def _width(view: View) -> int:
    return next(each.size for each in view.layout if each.stride >= FEATURES)


def replace_attention(attention: Attention, order: Order, composites: Composites) -> list[Value]:
    """Insert one forward composite, and a backward one that reads its results if there are gradients.

    Return the values that may now be unread.
    """
    from hlopass.passes.raise_attention._emitting import Emitter

    emitter = Emitter(attention, order, composites)
    outputs = [view for name, view in attention.results if name == OUTPUT]
    gradients = [view for view in attention.given if view not in outputs]
    with (place := _place_after(emitter.inputs, outputs or gradients)).building():
        residuals, replaced = emitter.forward(outputs, place)
    found = list[Value]()
    if gradients:
        with (place := _place_after([*residuals, attention.operands["do"].value], gradients)).building():
            found, more = emitter.backward(residuals, place)
        replaced += more
    for view, value in replaced:
        view.value.replace_uses_with(value)
    _move_up(replaced[0][1].region, [value for _, value in replaced])
    return [*(view.value for view, _ in replaced), *residuals, *found]


def _place_after(inputs: Sequence[Value], results: Sequence[View]) -> Op:
    """Return the first of the ops to be replaced that all inputs reach, or else the end of their region."""
    region = results[0].value.region
    producers = [each.producer for each in inputs if each.producer and each.region == region]
    places = in_order(filter(None, (view.value.producer for view in results)))
    return next((op for op in places if all(each.is_before(op) for each in producers)), region.terminator)


def _move_up(region: Region, values: Sequence[Value]) -> None:
    """Move each value, with the ops that it needs, to before its first reader.

    One composite now gives gradients that the program computed far apart, and the first may be read early.
    """
    for value in values:
        first = next(iter(in_order(filter(None, map(region.op_around, value.users)))), None)
        late, pending = set[Op](), [value]
        while first and pending:
            op = pending.pop().producer
            if op == first:
                raise first.error("an attention's gradient is computed from another of its own gradients")
            if op and op not in late and op.region == region and first.is_before(op):
                late.add(op)
                pending += op.reads
        if first:
            move_ops(in_order(late), first)
