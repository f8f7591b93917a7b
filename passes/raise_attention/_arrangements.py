"""The static arguments of the functions in `_arranging`. Equal attentions have equal ones, and so are traced
once.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.passes.raise_attention._layouts import Factor, Layout


@dataclass(frozen=True)
class Order:
    """The order in which the composite takes the factors of the scores."""

    batch: Layout
    """The factors that queries and keys share: the batch itself, and the heads of the keys."""
    groups: Layout
    """The factors that only queries have."""
    queries: Factor
    keys: Factor
    edges: frozenset[int]
    """The strides at which any layout is cut to give those factors."""
    scale: float
    is_precise: bool
    narrow_dtypes: tuple[str, ...]
    """Those that the target's kernels take. Operands of any other type are widened to float32."""

    @property
    def scores(self) -> Layout:
        return (*self.batch, *self.groups, self.queries, self.keys)


@dataclass(frozen=True)
class Form:
    """The layouts of q, k and v, and the layout and the sense of each of the mask's tests."""

    operands: tuple[Layout, ...]
    tests: tuple[tuple[Layout, bool], ...]
    ids: tuple[Layout, ...]
    """Those of the segment ids of the queries and of the keys, if there are any."""


@dataclass(frozen=True)
class Placed:
    """The layout of a sink, of the output's gradient, or of a term's operand."""

    layout: Layout
    scale: float = 1.0
    holds: bool | None = None
    """The sense of a mask."""


@dataclass(frozen=True)
class Wanted:
    """The value that a result of the kernels stands in for."""

    layout: Layout
    shape: tuple[int, ...]
    dtype: str
    scale: float
