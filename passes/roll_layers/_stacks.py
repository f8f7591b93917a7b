"""Tensors that hold one value for each layer along dimension 0, and which values are their layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hlopass.dialects import ir, stablehlo
from hlopass.ir import Function, Op, Value, is_static, with_shape
from hlopass.sharding import Dim, Sharding, Style, constrain, has_sharding, sharding_of


class Span(NamedTuple):
    stack: Value
    start: int
    stop: int


def stack_type(layer: ir.Type, count: int) -> ir.Type:
    return with_shape(layer, [count, *layer.shape])


def stacked_sharding(layer: Sharding | None) -> Sharding | None:
    if layer is None or layer.fully_manual or layer.unknown or layer.mesh.is_maximal:
        return None
    return replace(layer, dims=(Dim(), *layer.dims), group=None)


def _cut(span: Span, before: Op) -> Value:
    count, *shape = span.stack.shape
    if span.stop - span.start == count:
        return span.stack
    with before.building():
        part = stablehlo.slice(
            span.stack, [span.start, *[0] * len(shape)], [span.stop, *shape], [1] * (len(shape) + 1)
        )
    return before.module.value(part)


def _reshaped(value: Value, type: ir.Type, before: Op) -> Value:
    return before.insert_before("stablehlo.reshape", [value], [type]).result


class Stacks:
    """The stacks of one function, and where each of their layers lies."""

    def __init__(self) -> None:
        self.spans: dict[Value, Span] = {}
        self.layers: dict[Value, dict[int, Value]] = {}
        """For each stack, those of its layers that exist as values."""
        self.taken_out: set[Value] = set()
        self.plumbing: set[Value] = set()
        """The values that were made here, which must stay as they are."""

    def adopt(self, function: Function) -> None:
        """Note the arguments that are stacks already, and whose rows the function takes out one by one."""
        for stack in function.body.arguments:
            rows = [op for op in stack.users if op.name == "stablehlo.slice" and is_static(stack.type)]
            for op in rows if len(rows) > 1 else ():
                reshapes = [each for each in op.result.users if each.name == "stablehlo.reshape"]
                is_row = stack.shape and op.result.shape == (1, *stack.shape[1:]) and not has_sharding(op)
                for layer in (each.result for each in reshapes if is_row and not has_sharding(each)):
                    if layer.shape == stack.shape[1:]:
                        self.plumbing.update((op.result, layer))
                        self._note(layer, stack, op.attributes["start_indices"][0])

    def take_out(self, stack: Value, index: int, before: Op) -> Value:
        part = _cut(Span(stack, index, index + 1), before)
        layer = _reshaped(part, with_shape(stack.type, stack.shape[1:]), before)
        self.taken_out.add(layer)
        self.plumbing.update((part, layer))
        self._note(layer, stack, index)
        return layer

    def descends(self, values: Sequence[Value]) -> bool:
        """Whether the values walk a stack backwards."""
        first, second = (
            self.spans.get(value) for value in values[len(values) // 2 - 1 : len(values) // 2 + 1]
        )
        return bool(first and second and first.stack == second.stack and first.start == second.stop)

    def stack(self, values: Sequence[Value], before: Op) -> Span:
        """Return the values as a span of a stack. Those that already lie side by side in one stay so."""
        pieces: list[Span | Value] = []
        for value in values:
            span, last = self.spans.get(value), pieces[-1] if pieces else None
            if span and isinstance(last, Span) and last.stack == span.stack and last.stop == span.start:
                pieces[-1] = last._replace(stop=span.stop)
            else:
                pieces.append(span or value)
        if len(pieces) == 1 and isinstance(pieces[0], Span):
            return pieces[0]
        one = stack_type(values[0].type, 1)
        parts = [
            _cut(each, before) if isinstance(each, Span) else _reshaped(each, one, before) for each in pieces
        ]
        type = stack_type(values[0].type, len(values))
        stack = before.insert_before("stablehlo.concatenate", parts, [type], {"dimension": 0}).result
        stated, *others = set(map(sharding_of, values))
        if not others and (sharding := stacked_sharding(stated)):
            stack = constrain(stack, sharding, before, Style.SHARDY)
        self.plumbing.update((*parts, stack))
        # Only a stack that depends on nothing can be reused wherever one of its layers could.
        producers = (value.producer for value in values)
        if all(op is None or not op.operands for op in producers) and not any(map(self.spans.get, values)):
            self.know(stack, values)
        return Span(stack, 0, len(values))

    def whole(self, values: Sequence[Value], before: Op) -> Value:
        """Return a stack of just these values."""
        return _cut(self.stack(values, before), before)

    def know(self, stack: Value, layers: Sequence[Value]) -> None:
        """Note that a stack holds just these values."""
        for index, value in enumerate(layers):
            self._note(value, stack, index)

    def forget_erased(self) -> None:
        for stack in [each for each in self.layers if each.is_erased]:
            for layer in self.layers.pop(stack).values():
                self.spans.pop(layer, None)

    def _note(self, layer: Value, stack: Value, index: int) -> None:
        self.spans[layer] = Span(stack, index, index + 1)
        self.layers.setdefault(stack, {})[index] = layer
