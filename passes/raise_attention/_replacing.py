"""Puts the composites in an attention's place."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from hlopass.ir import Op, Region, Value, move_ops
from hlopass.passes.lower_attention import (
    BACKWARD,
    BIASED_BACKWARD,
    BIASED_FORWARD,
    FORWARD,
    Composites,
    EmptyRows,
    Structure,
    Terms,
)
from hlopass.passes.raise_attention._arrangements import Form, Order, Placed, Wanted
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
    operands, results = attention.operands, attention.given
    masking: list[View | Test] = [*attention.mask.tests, *_ids(attention)]
    data = [*_term_operands(attention), *filter(None, [attention.sink]), *results[len(attention.results) :]]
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
    return Order(batch, groups, queries, keys, frozenset(edges), attention.scale, attention.is_precise)


def _attributes(attention: Attention, order: Order, *, is_backward: bool) -> Structure | Terms:
    precision = "highest" if attention.is_precise else None
    if not attention.terms:
        bounds = attention.mask.highest, -attention.mask.lowest
        behind, ahead = (None if math.isinf(each) else int(each) for each in bounds)
        return Structure(behind, ahead, attention.cap, attention.empty_rows, precision)
    kinds, fills = zip(*((each.kind, each.fill) for each in attention.terms))
    terms = Terms(kinds, fills, attention.cap, attention.empty_rows is EmptyRows.ZERO, precision)
    if not (is_backward and attention.bias_gradient):
        return terms
    number, view = attention.bias_gradient
    summed = tuple(dim for dim, each in enumerate(order.scores) if not covers(view.layout, each))
    return dataclasses.replace(terms, gradient_of=number, summed=summed)


def _term_operands(attention: Attention) -> list[View | Test]:
    return [each for term in attention.terms for each in (term.mask, term.bias) if each]


def _ids(attention: Attention) -> list[View]:
    """Return the segment ids of the queries and of the keys, if the sequences are packed."""
    return [View(*side) for each in attention.mask.segments for side in each]


def _width(view: View) -> int:
    return next(each.size for each in view.layout if each.stride >= FEATURES)


def replace_attention(attention: Attention, order: Order, composites: Composites) -> list[Value]:
    """Insert one forward composite, and a backward one that reads its results if there are gradients.

    Return the values that may now be unread.
    """
    emitter = _Emitter(attention, order, composites)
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


class _Emitter:
    """Each half returns its composite's results, and the new value for each view."""

    def __init__(self, attention: Attention, order: Order, composites: Composites) -> None:
        self._attention, self._order, self._composites = attention, order, composites
        main, tests, ids = [attention.operands[name] for name in "qkv"], attention.mask.tests, _ids(attention)
        self._form = Form(
            tuple(each.layout for each in main),
            tuple((each.layout, each.holds) for each in tests),
            tuple(each.layout for each in ids),
        )
        self._operands = [
            *(each.value for each in main),
            *(each.value for each in tests),
            *(each.value for each in ids),
        ]
        self.inputs = [*self._operands, *(each.value for each in _term_operands(attention))]
        self.inputs += [each[0] for each in (attention.factor, attention.sink) if each]

    def forward(self, outputs: Sequence[View], place: Op) -> tuple[list[Value], list[tuple[View, Value]]]:
        residuals = self._composite([], place)
        output = residuals[0]
        if sink := self._attention.sink:
            output = self._emit("with_sink", Placed(sink.layout), sink.value, *residuals)
        return residuals, [(view, self._emit("shaped", OUTPUT, _wanted(view), output)) for view in outputs]

    def backward(self, residuals: Sequence[Value], place: Op) -> tuple[list[Value], list[tuple[View, Value]]]:
        attention, (output, normalizer), pulled = self._attention, residuals, self._attention.operands["do"]
        gradient, extras = self._emit("output_gradient", Placed(pulled.layout), pulled.value, output), []
        if sink := attention.sink:
            output, gradient, of_sink = self._emit(
                "through_sink", Placed(sink.layout), sink.value, *residuals, gradient
            )
            extras += [(view, of_sink) for view in [attention.sink_gradient] if view]
        found = self._composite([output, normalizer, gradient], place)
        if attention.bias_gradient:
            extras.append((attention.bias_gradient[1], found[-1]))
        by_name = dict(zip((QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT), found))
        return found, [
            *(
                (view, self._emit("shaped", name, _wanted(view), by_name[name], attention.factor))
                for name, view in attention.results
                if name != OUTPUT
            ),
            *((view, self._emit("shaped_as_scores", _wanted(view), value)) for view, value in extras),
        ]

    def _composite(self, for_backward: Sequence[Value], place: Op) -> list[Value]:
        attention = self._attention
        q, k, v, *real = self._emit("operands", self._form, self._operands, attention.factor)
        terms = [self._emit("term_operand", _placed(each), each.value) for each in _term_operands(attention)]
        names = (BIASED_FORWARD, BIASED_BACKWARD) if terms else (FORWARD, BACKWARD)
        operands = [q, k, v, *for_backward, *terms] if terms else [q, k, v, *real, *for_backward]
        attributes = _attributes(attention, self._order, is_backward=bool(for_backward))
        return self._composites.insert(names[bool(for_backward)], attributes, operands, place)

    def _emit(self, name: str, *arguments: Any) -> Any:
        """Emit a function of `_arranging`, which is named because importing it imports JAX."""
        from hlopass.jax import emit
        from hlopass.passes.raise_attention import _arranging

        return emit(getattr(_arranging, name), self._order, *arguments)


def _placed(operand: View | Test) -> Placed:
    return (
        Placed(operand.layout, operand.scale)
        if isinstance(operand, View)
        else Placed(operand.layout, holds=operand.holds)
    )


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
