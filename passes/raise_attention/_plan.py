"""The static arguments of the kernels. Equal attentions have equal ones, and so are traced once."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.passes.raise_attention._layouts import Factor, Layout
from hlopass.passes.raise_attention._matching import EmptyRows


@dataclass(frozen=True)
class Plan:
    batch: Layout
    """The factors that queries and keys share: the batch itself, and the heads of the keys."""
    groups: Layout
    """The factors that only queries have."""
    queries: Factor
    keys: Factor
    edges: frozenset[int]
    """The strides at which any layout is cut to give those factors."""
    mesh_axes: tuple[tuple[str, ...], ...] | None
    """For each factor of the batch and then of the groups, the axes that split it.

    It is None without a mesh.
    """
    scale: float
    cap: float | None
    lowest: float
    highest: float
    empty_rows: EmptyRows
    is_precise: bool
    interprets: bool


@dataclass(frozen=True)
class Form:
    """The layouts of q, k and v, and the layout and the sense of each of the mask's tests."""

    operands: tuple[Layout, ...]
    tests: tuple[tuple[Layout, bool], ...]


@dataclass(frozen=True)
class Pulled:
    """The layout of the output's gradient."""

    layout: Layout


@dataclass(frozen=True)
class Wanted:
    """The value that a result of the kernels stands in for."""

    layout: Layout
    shape: tuple[int, ...]
    dtype: str
    scale: float
