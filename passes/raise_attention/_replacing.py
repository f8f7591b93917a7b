"""Puts the composites in an attention's place."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlopass.ir import Op, Region, Value, move_ops
from hlopass.passes.lower_attention import BACKWARD, FORWARD, Composites, Structure
from hlopass.passes.raise_attention._arrangements import Form, Order, Pulled, Wanted
from hlopass.passes.raise_attention._claims import Test
from hlopass.passes.raise_attention._layouts import FEATURES, Factor, Obstacle, by_dimension, covers, cut
from hlopass.passes.raise_attention._matching import (
    KEY_GRADIENT,
    OUTPUT,
    QUERY_GRADIENT,
    VALUE_GRADIENT,
    Attention,
)
from hlopass.passes.raise_attention._views import View
from hlopass.rewrite import in_order


def order_for(attention: Attention) -> Order:
    """Cut every layout into the same factors, and check that each value has the ones that it should."""
    operands, results = attention.operands, [view for _, view in attention.results]
    masking: list[View | Test] = [*attention.mask.tests, *_ids(attention)]
    views: list[View | Test] = [*operands.values(), *results, *masking]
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
    for test in masking:
        if not batch_of(test, *(axis for axis in (queries, keys) if covers(test.layout, axis))) <= shared:
            raise Obstacle("its mask differs between the heads of a group")
    batch, groups = (tuple(sorted(each, reverse=True)) for each in (shared, everything - shared))
    return Order(batch, groups, queries, keys, frozenset(edges), attention.scale, attention.is_precise)


def structure_of(attention: Attention) -> Structure:
    behind, ahead = (
        None if math.isinf(each) else int(each) for each in (attention.mask.highest, -attention.mask.lowest)
    )
    return Structure(
        behind, ahead, attention.cap, attention.empty_rows, "highest" if attention.is_precise else None
    )


def _ids(attention: Attention) -> list[View]:
    """Return the segment ids of the queries and of the keys, if the sequences are packed."""
    return [View(*side) for each in attention.mask.segments for side in each]


def _width(view: View) -> int:
    return next(each.size for each in view.layout if each.stride >= FEATURES)


def replace_attention(attention: Attention, order: Order, composites: Composites) -> list[Value]:
    """Insert one forward composite, and a backward one that reads its results if there are gradients.

    Return the values that may now be unread.
    """
    from hlopass.jax import emit
    from hlopass.passes.raise_attention import _arranging

    structure = structure_of(attention)
    names, tests = ("q", "k", "v"), attention.mask.tests
    forward = [attention.operands[name] for name in names]
    ids = _ids(attention)
    inputs = [
        *(view.value for view in forward),
        *(test.value for test in tests),
        *(each.value for each in ids),
    ]
    form = Form(
        tuple(view.layout for view in forward),
        tuple((each.layout, each.holds) for each in tests),
        tuple(each.layout for each in ids),
    )
    factor = [attention.factor[0]] if attention.factor else []
    outputs = [view for name, view in attention.results if name == OUTPUT]
    gradients = [(name, view) for name, view in attention.results if name != OUTPUT]
    with (place := _place_after([*inputs, *factor], outputs or [view for _, view in gradients])).building():
        residuals = composites.insert(
            FORWARD, structure, emit(_arranging.operands, order, form, inputs, attention.factor), place
        )
        made = [emit(_arranging.shaped, order, OUTPUT, _wanted(view), residuals[0]) for view in outputs]
    replaced, found = list(zip(outputs, made)), list[Value]()
    if gradients:
        pulled = attention.operands["do"]
        with (place := _place_after([*residuals, pulled.value], [view for _, view in gradients])).building():
            operands = emit(_arranging.operands, order, form, inputs, attention.factor)
            gradient = emit(
                _arranging.output_gradient, order, Pulled(pulled.layout), pulled.value, operands[0]
            )
            found = composites.insert(BACKWARD, structure, [*operands, *residuals, gradient], place)
            by_name = dict(zip((QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT), found))
            replaced += [
                (view, emit(_arranging.shaped, order, name, _wanted(view), by_name[name], attention.factor))
                for name, view in gradients
            ]
    for view, value in replaced:
        view.value.replace_uses_with(value)
    _move_up(replaced[0][1].region, [value for _, value in replaced])
    return [*(view.value for view, _ in replaced), *residuals, *found]


def _wanted(view: View) -> Wanted:
    return Wanted(view.layout, view.value.shape, view.value.dtype.name, view.scale)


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
