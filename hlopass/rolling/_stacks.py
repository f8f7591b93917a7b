"""Tensors that hold one value for each layer along dimension 0, and which values are their layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxlib.mlir import ir

from hlopass.dialects import stablehlo
from hlopass.ir import Module, Op
from hlopass.ir._types import shape_of, with_shape
from hlopass.sharding._attributes import ShardingReader
from hlopass.sharding._model import Dim, Sharding


class Span(NamedTuple):
    stack: ir.Value
    start: int
    stop: int


def stack_type(layer: ir.Type, count: int) -> ir.Type:
    return with_shape(layer, [count, *shape_of(layer)])


def stacked_sharding(layer: Sharding | None) -> Sharding | None:
    if layer is None or layer.fully_manual or layer.unknown or layer.mesh.is_maximal:
        return None
    return replace(layer, dims=(Dim(), *layer.dims), group=None)


def cut(span: Span) -> ir.Value:
    count, *shape = span.stack.type.shape
    if span.stop - span.start == count:
        return span.stack
    return stablehlo.slice(
        span.stack, [span.start, *[0] * len(shape)], [span.stop, *shape], [1] * (len(shape) + 1)
    )


class Stacks:
    """Its methods build ops at the current insertion point."""

    def __init__(self, module: Module) -> None:
        self.spans: dict[ir.Value, Span] = {}
        self.layers: dict[ir.Value, dict[int, ir.Value]] = {}
        """For each stack, those of its layers that exist as values."""
        self.taken_out: set[ir.Value] = set()
        self.glue: set[ir.Value] = set()
        """The values that were made here, which must stay as they are."""
        self._module = module
        self.reader = ShardingReader(module)

    def take_out(self, stack: ir.Value, index: int) -> ir.Value:
        type = with_shape(stack.type, stack.type.shape[1:])
        layer = stablehlo.reshape(type, cut(Span(stack, index, index + 1)))
        self.taken_out.add(layer)
        self.glue.add(layer)
        self._note(layer, stack, index)
        return layer

    def descends(self, values: Sequence[ir.Value]) -> bool:
        """Whether the values walk a stack backwards."""
        first, second = (
            self.spans.get(value) for value in values[len(values) // 2 - 1 : len(values) // 2 + 1]
        )
        return bool(first and second and first.stack == second.stack and first.start == second.stop)

    def stack(self, values: Sequence[ir.Value], before: Op) -> Span:
        """The values as a span of a stack. Those that already lie side by side in one are not taken apart."""
        pieces: list[Span | ir.Value] = []
        for value in values:
            span, last = self.spans.get(value), pieces[-1] if pieces else None
            if span and isinstance(last, Span) and last.stack == span.stack and last.stop == span.start:
                pieces[-1] = last._replace(stop=span.stop)
            else:
                pieces.append(span or value)
        if len(pieces) == 1 and isinstance(pieces[0], Span):
            return pieces[0]
        one = stack_type(values[0].type, 1)
        stack = stablehlo.concatenate(
            [cut(each) if isinstance(each, Span) else stablehlo.reshape(one, each) for each in pieces], 0
        )
        stated, *others = {self.reader.of_value(self._module.value(value)) for value in values}
        if not others and (sharding := stacked_sharding(stated)):
            stack = self.reader.constrain(stack, sharding, before)
        self.glue.add(stack)
        # Only a stack that depends on nothing can be reused wherever one of its layers could.
        producers = (self._module.value(value).producer for value in values)
        if all(op is None or not op.operands for op in producers) and not any(map(self.spans.get, values)):
            for index, value in enumerate(values):
                self._note(value, stack, index)
        return Span(stack, 0, len(values))

    def forget_erased(self) -> None:
        for stack in [each for each in self.layers if Op(each.owner.operation, self._module).is_erased]:
            for layer in self.layers.pop(stack).values():
                self.spans.pop(layer, None)

    def _note(self, layer: ir.Value, stack: ir.Value, index: int) -> None:
        self.spans[layer] = Span(stack, index, index + 1)
        self.layers.setdefault(stack, {})[index] = layer
