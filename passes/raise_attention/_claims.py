"""What a mask is proved to be."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hlopass.ir import Value
from hlopass.passes.raise_attention._layouts import Layout, is_rearranging, operand_layout


class Test(NamedTuple):
    """The claim that a value is non-zero, or with `holds` off, that it is zero."""

    value: Value
    layout: Layout
    holds: bool

    @classmethod
    def of(cls, value: Value, layout: Layout, holds: bool) -> Test:
        """Return the same claim about the earliest value that it can be made of."""
        while op := value.producer:
            is_widened = op.name == "stablehlo.convert" and op.operands[0].dtype == np.bool_
            is_negated = op.name == "stablehlo.not" and value.dtype == np.bool_
            if not (is_rearranging(op) or is_widened or is_negated):
                break
            value, layout, holds = op.operands[0], operand_layout(op, layout), holds != is_negated
        return cls(value, layout, holds)


class Segments(NamedTuple):
    """The claim that a query's id equals a key's, as it does within one of several packed sequences."""

    queries: tuple[Value, Layout]
    keys: tuple[Value, Layout]


class Mask(NamedTuple):
    """A query sees a key if `lowest <= query - key <= highest`, and each test passes."""

    lowest: float = -math.inf
    highest: float = math.inf
    tests: tuple[Test, ...] = ()
    """Each is the same for all queries, or the same for all keys."""
    segments: tuple[Segments, ...] = ()
    positions: tuple[Segments, ...] = ()
    """Run-time positions that were taken for the tokens' places.

    That holds only if they restart with the segments.
    """

    def __and__(self, other: Mask) -> Mask:
        tests = tuple(dict.fromkeys(self.tests + other.tests))
        segments = tuple(dict.fromkeys(self.segments + other.segments))
        return Mask(
            max(self.lowest, other.lowest),
            min(self.highest, other.highest),
            tests,
            segments,
            tuple(dict.fromkeys(self.positions + other.positions)),
        )


NOTHING_SEEN = Mask(math.inf, -math.inf)
