"""A *sink* is one more logit in each row, which takes a share of the softmax and has no value.

A value that has it is *wide*. It gets the layout that it would have without it, so that the proof of a
softmax and its gradient is the usual one.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.ir import Op, Value
from hlopass.passes.raise_attention._layouts import Layout, by_dimension, joined


@dataclass(frozen=True)
class Sink:
    joining: Op
    """The concatenation of the logits and the sink."""
    position: int
    """The number of the sink among its operands."""
    layout: Layout
    """That of the logits."""

    @classmethod
    def of(cls, op: Op, logits: Value, layout: Layout) -> Sink | None:
        if op.name != "stablehlo.concatenate" or len(op.operands) != 2:
            return None
        sink = cls(op, 1 - op.operands.index(logits), layout)
        return sink if sink.value.shape[sink.dim] == 1 < logits.shape[sink.dim] else None

    @property
    def value(self) -> Value:
        return self.joining.operands[self.position]

    @property
    def logits(self) -> Value:
        return self.joining.operands[1 - self.position]

    @property
    def dim(self) -> int:
        return int(self.joining.attributes["dimension"])

    @property
    def rows(self) -> Layout:
        """The layout of the sink, and of its gradient."""
        return joined(each for dim, each in enumerate(self.dims) if dim != self.dim)

    @property
    def dims(self) -> list[Layout]:
        return by_dimension(self.layout, self.logits.shape)

    def is_wide(self, value: Value) -> bool:
        return value.shape == self.joining.result.shape

    def is_dropped_by(self, op: Op) -> bool:
        return self._slices(op, self.logits, 1 - self.position)

    def is_picked_by(self, op: Op) -> bool:
        return self._slices(op, self.value, self.position * self.logits.shape[self.dim])

    def is_added_by(self, op: Op) -> bool:
        """Whether the op pads a value that is shaped as the logits at the sink's place."""
        return (
            op.name == "stablehlo.pad"
            and op.operands[0].shape == self.logits.shape
            and [list(op.attributes[each]) for each in ("edge_padding_low", "edge_padding_high")]
            == [self._along(1 - self.position), self._along(self.position)]
            and self.is_wide(op.result)
        )

    def _slices(self, op: Op, like: Value, start: int) -> bool:
        return (
            op.name == "stablehlo.slice"
            and self.is_wide(op.operands[0])
            and op.result.shape == like.shape
            and list(op.attributes["start_indices"]) == self._along(start)
            and set(op.attributes["strides"]) == {1}
        )

    def _along(self, amount: int) -> list[int]:
        return [amount * (dim == self.dim) for dim in range(len(self.logits.shape))]
