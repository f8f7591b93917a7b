"""Puts the composites in the place of an attention, with the ops that bring its values into their order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hlopass.analysis import reachable
from hlopass.composites import Attention
from hlopass.ir import Function, Module, Op, Region, Value, move_ops, parse_attribute
from hlopass.jax import emit
from hlopass.passes.raise_attention._finding import (
    KEY_GRADIENT,
    OUTPUT,
    QUERY_GRADIENT,
    VALUE_GRADIENT,
    AttentionFinding,
    Order,
)
from hlopass.passes.raise_attention._layouts import FEATURES, Factor, Layout, Test, View, covers, cut
from hlopass.rewrite import in_order

_RunTimeScale = tuple[Array, int] | None


class Replacer:
    """Replaces the attentions of one module. Equal composites share their decomposition."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._decompositions: dict[Hashable, Function] = {}

    def replace(self, finding: AttentionFinding, order: Order) -> list[Value]:
        """Insert one forward composite, and a backward one that reads its results if there are gradients.

        Return the values that may now be unread.
        """
        inputs, attention = _Inputs.of(finding), _attributes(finding, order)
        outputs = [view for name, view in finding.results if name == OUTPUT]
        gradients = [view for view in finding.given if view not in outputs]
        read = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, Value)]
        with (place := _place_after(read, outputs or gradients)).building():
            saved = self.insert(attention, emit(_operands, order, inputs), place)
            values = [emit(_output, order, inputs.sink, _Wanted.of(view), *saved) for view in outputs]
        found, pulled = list[Value](), finding.operands.get("do")
        if pulled and gradients:
            with (place := _place_after([*saved, pulled.value], gradients)).building():
                operands = emit(_operands, order, inputs)
                output, gradient, *of_sink = emit(_pulled, order, inputs.sink, pulled, *saved)
                operands = [*operands[:5], output, saved[1], gradient, *operands[5:]]
                found = self.insert(_backward(attention, finding, order), operands, place)
                values += _gradients(finding, order, found, of_sink)
        replaced = [view.value for view in (*outputs, *gradients)]
        for old, new in zip(replaced, values, strict=True):
            old.replace_uses_with(new)
        for value in values:
            _move_up(values[0].region, value)
        return [*replaced, *saved, *found]

    def insert(self, attention: Attention, operands: Sequence[Value], before: Op) -> list[Value]:
        """Insert one composite, and return its results."""
        types = [operand.type for operand in operands]
        if (function := self._decompositions.get(key := (attention, *types))) is None:
            function = self._module.add_function(attention.name.replace(".", "_"), types, before)
            with function.terminator.building():
                function.set_outputs(emit(Attention.decompose, attention, *function.body.arguments))
            self._decompositions[key] = function
        attributes = {
            "name": attention.name,
            "composite_attributes": attention.attributes(),
            "decomposition": parse_attribute(f"@{function.symbol}", self._module.context),
        }
        op = before.insert_before("stablehlo.composite", operands, function.type.results, attributes)
        return op.results


def _attributes(finding: AttentionFinding, order: Order) -> Attention:
    bounds = finding.mask.highest, -finding.mask.lowest
    behind, ahead = (None if math.isinf(bound) else int(bound) for bound in bounds)
    precision = "highest" if order.is_precise else None
    terms, fills = tuple(term.kind for term in finding.terms), tuple(term.fill for term in finding.terms)
    return Attention(behind, ahead, finding.cap, finding.empty_rows, precision, terms, fills)


def _backward(forward: Attention, finding: AttentionFinding, order: Order) -> Attention:
    if not finding.bias_gradient:
        return dataclasses.replace(forward, is_backward=True)
    number, view = finding.bias_gradient
    summed = tuple(dim for dim, factor in enumerate(order.scores) if not covers(view.layout, factor))
    return dataclasses.replace(forward, is_backward=True, gradient_of=number, summed=summed)


def _gradients(
    finding: AttentionFinding, order: Order, found: list[Value], of_sink: list[Value]
) -> list[Value]:
    """Emit the value for each gradient of `finding.given`, from the backward composite's results."""
    by_name = dict(zip((QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT), found))
    wanted = [(name, _Wanted.of(view), by_name[name]) for name, view in finding.results if name != OUTPUT]
    shaped = emit(_all_shaped, order, wanted, finding.factor) if wanted else ()
    extras = zip(finding.given[len(finding.results) :], [*found[3:], *of_sink])
    return [
        *(shaped if isinstance(shaped, tuple) else [shaped]),
        *(emit(_shaped_as_scores, order, _Wanted.of(view), array) for view, array in extras),
    ]


def _place_after(inputs: Sequence[Value], results: Sequence[View]) -> Op:
    """Return the first of the ops to be replaced that all inputs reach, or else the end of their region."""
    region = results[0].value.region
    producers = [value.producer for value in inputs if value.producer and value.region == region]
    places = in_order(filter(None, (view.value.producer for view in results)))
    return next(
        (op for op in places if all(producer.is_before(op) for producer in producers)), region.terminator
    )


def _move_up(region: Region, value: Value) -> None:
    """Move the value, with the ops that it needs, to before its first reader.

    One composite now gives gradients that the program computed far apart, and the first may be read early.
    """
    if not (readers := in_order(filter(None, map(region.op_around, value.users)))):
        return

    def late_producers(values: Sequence[Value]) -> list[Op]:
        producers = filter(None, (own.producer for own in values))
        return [op for op in producers if op.region == region and not op.is_before(readers[0])]

    late = reachable(late_producers([value]), lambda op: late_producers(op.reads))
    if readers[0] in late:
        raise readers[0].error("an attention's gradient is computed from another of its own gradients")
    move_ops(in_order(late), readers[0])


# From here on the functions are JAX's. `emit` gives them an array in the place of each view's value, and
# traces each once for all equal attentions.


class _Inputs(NamedTuple):
    """All that the forward composite's operands and the output are made of."""

    qkv: list[View]
    tests: tuple[Test, ...]
    ids: list[View]
    terms: list[View | Test]
    factor: _RunTimeScale
    sink: View | None

    @classmethod
    def of(cls, finding: AttentionFinding) -> _Inputs:
        qkv = [finding.operands[name]._replace(scale=1.0) for name in "qkv"]
        return cls(qkv, finding.mask.tests, finding.ids, finding.term_operands, finding.factor, finding.sink)


class _Wanted(NamedTuple):
    """The value that a result of a composite stands in for."""

    layout: Layout
    shape: tuple[int, ...]
    dtype: str
    scale: float

    @classmethod
    def of(cls, view: View) -> _Wanted:
        return cls(view.layout, view.value.shape, view.value.dtype.name, view.scale)


def _operands(order: Order, inputs: _Inputs) -> tuple[Array, ...]:
    """Return the forward composite's operands."""
    wanted = map(order.factors_of, (OUTPUT, KEY_GRADIENT, VALUE_GRADIENT))
    q, k, v = (_arranged(order, view, factors) for view, factors in zip(inputs.qkv, wanted))
    is_narrow = q.dtype == k.dtype == v.dtype and q.dtype.name in order.narrow_dtypes and not order.is_precise
    dtype = q.dtype if is_narrow else jnp.float32
    is_real = {
        axis: jnp.ones([factor.size for factor in (*order.batch, axis)], bool)
        for axis in (order.queries, order.keys)
    }
    for test in inputs.tests:
        axis = order.queries if covers(test.layout, order.queries) else order.keys
        is_real[axis] &= (_arranged(order, test, (*order.batch, axis)) != 0) == test.holds
    return (
        _times(q.astype(jnp.float32) * order.scale, inputs.factor).astype(dtype),
        k.astype(dtype),
        v.astype(dtype),
        *(_segment_ids(order, inputs.ids, is_real) if inputs.ids else is_real.values()),
        *(_term_operand(order, operand) for operand in inputs.terms),
    )


def _segment_ids(order: Order, given: Sequence[View], is_real: Mapping[Factor, Array]) -> list[Array]:
    """Number each id by the first key that has it, which fits in 32 bits and leaves room for padding."""
    own = tuple(factor for factor in order.batch if any(covers(view.layout, factor) for view in given))
    queries, keys = (_arranged(order, view, (*own, axis)) for view, axis in zip(given, is_real))

    def first_keys(ids: Array, axis: Factor) -> Array:
        places = jax.lax.broadcasted_iota(jnp.int32, (*ids.shape, keys.shape[-1]), ids.ndim)
        first = jnp.where(ids[..., None] == keys[..., None, :], places, keys.shape[-1]).min(-1)
        return _arranged(order, View(first, (*own, axis)), (*order.batch, axis))

    return [
        jnp.where(flags, first_keys(ids, axis), padding)
        for ids, (axis, flags), padding in zip((queries, keys), is_real.items(), (-1, -2))
    ]


def _term_operand(order: Order, operand: View | Test) -> Array:
    """Return a mask or a bias with the scores' dimensions, which have the size 1 where it does not vary."""
    own = cut(operand.layout, order.edges)
    array = _arranged(order, operand, tuple(factor for factor in order.scores if factor in own))
    if isinstance(operand, Test):
        array = (array != 0) == operand.holds
    elif operand.scale != 1:
        array = array.astype(jnp.float32) * operand.scale
    return array.reshape([factor.size if factor in own else 1 for factor in order.scores])


def _output(order: Order, sink: View | None, wanted: _Wanted, output: Array, normalizer: Array) -> Array:
    if sink:
        output = _scaled_by_row(output, jax.nn.sigmoid(_lead(order, sink, normalizer)))
    return _shaped(order, OUTPUT, wanted, output)


def _pulled(
    order: Order, sink: View | None, pulled: View, output: Array, normalizer: Array
) -> tuple[Array, ...]:
    """Return the output and its gradient for the backward composite, and then the sink's gradient if any.

    Beside a sink, the keys keep the share `c` of each row. The logits' gradient `c P (G - dO·O)` is then the
    composite's own `P (G - dO·O)`, for a gradient that is scaled by `c` and the program's own output.
    """
    gradient = _arranged(order, pulled, order.factors_of(OUTPUT)).astype(output.dtype)
    if not sink:
        return output, gradient
    lead = _lead(order, sink, normalizer)
    output, scaled = (_scaled_by_row(array, jax.nn.sigmoid(lead)) for array in (output, gradient))
    return output, scaled, -jax.nn.sigmoid(-lead) * (gradient.astype(jnp.float32) * output).sum(-1)


def _lead(order: Order, sink: View, normalizer: Array) -> Array:
    """Return how far each row's log-sum-exp exceeds its sink."""
    return normalizer - _arranged(order, sink, order.factors_of(OUTPUT)).astype(jnp.float32)


def _scaled_by_row(array: Array, shares: Array) -> Array:
    return (array * shares[..., None]).astype(array.dtype)


def _times(array: Array, factor: _RunTimeScale) -> Array:
    return array if factor is None else array.astype(jnp.float32) * factor[0].astype(jnp.float32) ** factor[1]


def _arranged(order: Order, view: View | Test, wanted: Layout) -> Array:
    """Give the view's array one dimension for each factor of `wanted`, and one for its features if any."""
    factors = cut(view.layout, order.edges)
    whole = (*wanted, *(factor for factor in factors if factor.stride >= FEATURES))
    places = list(map(whole.index, factors))
    array = jnp.reshape(view.value, [factor.size for factor in factors]).transpose(np.argsort(places))
    return jax.lax.broadcast_in_dim(array, [factor.size for factor in whole], sorted(places))


def _shaped(order: Order, name: str, wanted: _Wanted, array: Array, factor: _RunTimeScale = None) -> Array:
    """Return a result of the composite as the program's own matmul gave it."""
    own, factors = order.factors_of(name), cut(wanted.layout, order.edges)
    # A single query is no factor of a layout, so its dimension is left over.
    dims = [own.index(piece) if piece.stride < FEATURES else len(own) for piece in factors]
    array = array.transpose([*dims, *(dim for dim in range(array.ndim) if dim not in dims)])
    # The kernel is given queries that are already scaled, so the keys' gradient has the scale in it.
    scale = wanted.scale / order.scale if name == KEY_GRADIENT else wanted.scale
    if not math.isclose(scale, 1):
        array = array.astype(jnp.float32) * scale
    if name == QUERY_GRADIENT:
        array = _times(array, factor)
    return array.astype(wanted.dtype).reshape(wanted.shape)


def _all_shaped(
    order: Order, gradients: list[tuple[str, _Wanted, Array]], factor: _RunTimeScale
) -> list[Array]:
    """Shape the gradients in one function, since each function that is emitted costs a trace."""
    return [_shaped(order, *gradient, factor) for gradient in gradients]


def _shaped_as_scores(order: Order, wanted: _Wanted, array: Array) -> Array:
    """Return the gradient of a bias or of a sink as the program gave it."""
    own = cut(wanted.layout, order.edges)
    present = [factor for factor in order.scores if factor in own]
    array = array.reshape([factor.size for factor in present]).transpose(list(map(present.index, own)))
    return (array * wanted.scale).astype(wanted.dtype).reshape(wanted.shape)
