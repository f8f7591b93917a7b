"""One operand of a matmul, with its dimensions sorted by their parts in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

from hlopass.ir._op import Op
from hlopass.ir._value import Value


class DotSide(NamedTuple):
    """The result has the batch dimensions, then the left side's free ones, and then the right side's."""

    value: Value
    batch: Sequence[int]
    summed: Sequence[int]

    @classmethod
    def both(cls, dot: Op) -> list[Self]:
        """Return the left and the right side of a `dot_general`."""
        return list(map(cls, dot.operands, dot.dimensions[:2], dot.dimensions[2:]))

    @property
    def free(self) -> list[int]:
        return [dim for dim in range(len(self.value.shape)) if dim not in (*self.batch, *self.summed)]
