"""Writes the composites of an attention that has been matched, with the ops around them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from hlopass.ir import Op, Value
from hlopass.jax import emit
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
from hlopass.passes.raise_attention import _arranging
from hlopass.passes.raise_attention._arrangements import Form, Order, Placed, Wanted
from hlopass.passes.raise_attention._claims import Test
from hlopass.passes.raise_attention._layouts import covers
from hlopass.passes.raise_attention._matching import (
    KEY_GRADIENT,
    OUTPUT,
    QUERY_GRADIENT,
    VALUE_GRADIENT,
    Attention,
)
from hlopass.passes.raise_attention._views import View


class Emitter:
    """Each half returns its composite's results, and the new value for each view."""

    def __init__(self, attention: Attention, order: Order, composites: Composites) -> None:
        self._attention, self._order, self._composites = attention, order, composites
        main, tests, ids = [attention.operands[name] for name in "qkv"], attention.mask.tests, attention.ids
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
        self.inputs = [*self._operands, *(each.value for each in attention.term_operands)]
        self.inputs += [each[0] for each in (attention.factor, attention.sink) if each]

    def forward(self, outputs: Sequence[View], place: Op) -> tuple[list[Value], list[tuple[View, Value]]]:
        residuals = self._composite([], place)
        output = residuals[0]
        if sink := self._attention.sink:
            output = emit(_arranging.with_sink, self._order, Placed(sink.layout), sink.value, *residuals)
        return residuals, [
            (view, emit(_arranging.shaped, self._order, OUTPUT, _wanted(view), output)) for view in outputs
        ]

    def backward(self, residuals: Sequence[Value], place: Op) -> tuple[list[Value], list[tuple[View, Value]]]:
        attention, order, (output, normalizer) = self._attention, self._order, residuals
        pulled, extras = attention.operands["do"], list[tuple[View, Value]]()
        gradient = emit(_arranging.output_gradient, order, Placed(pulled.layout), pulled.value, output)
        if sink := attention.sink:
            given = Placed(sink.layout), sink.value, *residuals, gradient
            output, gradient, of_sink = emit(_arranging.through_sink, order, *given)
            if attention.sink_gradient:
                extras.append((attention.sink_gradient, of_sink))
        found = self._composite([output, normalizer, gradient], place)
        if attention.bias_gradient:
            extras.append((attention.bias_gradient[1], found[-1]))
        by_name = dict(zip((QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT), found))
        views = [view for name, view in attention.results if name != OUTPUT]
        wanted = [(name, _wanted(view)) for name, view in attention.results if name != OUTPUT]
        shaped = emit(_arranging.gradients, order, wanted, by_name, attention.factor) if wanted else ()
        replaced = list(zip(views, shaped if isinstance(shaped, tuple) else [shaped]))
        replaced += [
            (view, emit(_arranging.shaped_as_scores, order, _wanted(view), each)) for view, each in extras
        ]
        return found, replaced

    def _composite(self, for_backward: Sequence[Value], place: Op) -> list[Value]:
        attention = self._attention
        q, k, v, *real = emit(_arranging.operands, self._order, self._form, self._operands, attention.factor)
        terms = [
            emit(_arranging.term_operand, self._order, _placed(each), each.value)
            for each in attention.term_operands
        ]
        names = (BIASED_FORWARD, BIASED_BACKWARD) if terms else (FORWARD, BACKWARD)
        operands = [q, k, v, *for_backward, *terms] if terms else [q, k, v, *real, *for_backward]
        attributes = _attributes(attention, self._order, is_backward=bool(for_backward))
        return self._composites.insert(names[bool(for_backward)], attributes, operands, place)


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


def _placed(operand: View | Test) -> Placed:
    if isinstance(operand, View):
        return Placed(operand.layout, operand.scale)
    return Placed(operand.layout, holds=operand.holds)


def _wanted(view: View) -> Wanted:
    return Wanted(view.layout, view.value.shape, view.value.dtype.name, view.scale)
