"""Finds the reshapes, slices and transposes that turn a tensor into one of its views.

Views are made in C++, where nothing records them. So an operand is known only by its shape, strides and
offset in a storage, and the way there is worked out again from those. It is the shortest one: a chain of
views that cancel leaves no op.

    base [8, 12], strides (12, 1)        view [3, 8, 2], strides (4, 12, 1), offset 2
    reshape [8, 3, 4]  ──►  narrow dimension 2 to 2:4  ──►  permute (1, 0, 2)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from hlopass.torch.state import Geometry


class WayStage(NamedTuple):
    """One op on the way. A `narrow` takes a dimension and a length, and `every` a dimension and a step."""

    kind: Literal["permute", "reshape", "narrow", "every", "expand"]
    numbers: tuple[int, ...]


class Way(NamedTuple):
    """The ops that lead from a tensor to one of its views."""

    stages: tuple[WayStage, ...]
    starts: tuple[int, ...]
    """Where each `narrow` begins. Views that differ only in these can share a program."""


class _StridedRun(NamedTuple):
    """Some elements at equal distances."""

    size: int
    stride: int


@lru_cache(maxsize=8192)
def way_between(base: Geometry, view: Geometry) -> Way | None:
    """Return the way from a tensor to a view of the same dtype, or None if that takes a gather."""
    if base == view:
        return Way((), ())
    if not (view.count and base.is_nested):
        return None
    base_order, view_order = storage_order(base), storage_order(view)
    runs = _joined(
        [_StridedRun(view.shape[dim], view.strides[dim]) for dim in view_order if view.strides[dim]]
    )
    for axes in _coarsenings([_StridedRun(base.shape[dim], base.strides[dim]) for dim in base_order]):
        builder = _Builder(base.shape)
        builder.permute(base_order)
        if (parts := _parts_of_axes(axes, runs, view.offset - base.offset)) and builder.cut(axes, parts):
            builder.reshape([view.shape[dim] if view.strides[dim] else 1 for dim in view_order])
            builder.permute([view_order.index(dim) for dim in range(len(view_order))])
            builder.expand(view.shape)
            return Way(tuple(builder.stages), tuple(builder.starts))
    return None


def storage_order(geometry: Geometry) -> list[int]:
    """Return the dimensions from the slowest to the fastest. One whose stride says nothing stays in place."""
    pairs = enumerate(zip(geometry.shape, geometry.strides))
    moving = [dim for dim, (size, stride) in pairs if size > 1 and stride]
    sources = dict(zip(moving, sorted(moving, key=lambda dim: -geometry.strides[dim])))
    return [sources.get(dim, dim) for dim in range(len(geometry.shape))]


def _joined(runs: Sequence[_StridedRun]) -> list[_StridedRun]:
    """Make one run of neighbours that continue each other, and drop those of one element."""
    joined: list[_StridedRun] = []
    for run in (run for run in runs if run.size > 1):
        if joined and joined[-1].stride == run.size * run.stride:
            run = _StridedRun(joined.pop().size * run.size, run.stride)
        joined.append(run)
    return joined


def _coarsenings(axes: list[_StridedRun]) -> Iterator[list[_StridedRun]]:
    """Yield the axes, and then every way to merge neighbours, fewest first. Merging would hide shardings."""
    yield axes
    wide = [axis for axis in axes if axis.size > 1]
    seams = [at for at in range(1, len(wide)) if len(_joined(wide[at - 1 : at + 1])) == 1]
    for count in range(1, len(seams) + 1):
        for merged in itertools.combinations(seams, count):
            cuts = [at for at in range(len(wide) + 1) if at not in merged]
            yield [_joined(wide[first:last])[0] for first, last in itertools.pairwise(cuts)]


def _parts_of_axes(
    axes: Sequence[_StridedRun], runs: Sequence[_StridedRun], offset: int
) -> list[tuple[int, list[_StridedRun]]]:
    """Return, for each axis, where the view starts on it and its runs along it. It is empty on failure."""
    parts: list[tuple[int, list[_StridedRun]]] = []
    for axis in axes:
        start, offset = divmod(offset, axis.stride) if axis.size > 1 else (0, offset)
        parts.append((start, []))
    pending = list(runs)
    while pending:
        size, stride = pending.pop()
        at = next((at for at, axis in enumerate(axes) if axis.size > 1 and axis.stride <= stride), None)
        if at is None or stride % axes[at].stride:
            return []
        step = stride // axes[at].stride
        if (size - 1) * step >= axes[at].size:  # It goes on along the next axis.
            inner, left_over = divmod(axes[at].size, step)
            if left_over or inner < 2 or size % inner:
                return []
            pending.append(_StridedRun(size // inner, stride * inner))
            size = inner
        parts[at][1].insert(0, _StridedRun(size, step))
    fits = all(start >= 0 and start + _span(own) <= axis.size for axis, (start, own) in zip(axes, parts))
    return parts if fits and not offset else []


def _span(runs: Sequence[_StridedRun]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in runs)


class _Builder:
    """Lists the stages, and leaves out those that change nothing."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.stages: list[WayStage] = []
        self.starts: list[int] = []
        self._shape = list(shape)

    def cut(self, axes: Sequence[_StridedRun], parts: Sequence[tuple[int, list[_StridedRun]]]) -> bool:
        """Cut each axis down to the view's elements, and return whether that was possible."""
        shape, dim = [axis.size for axis in axes], 0
        for start, runs in parts:
            *outer, last = runs or [_StridedRun(1, 1)]
            for number, (size, stride) in enumerate(outer):
                # The run's elements are the rows of a window, and the faster runs must lie within a row.
                inner = _span(runs[number + 1 :])
                first = min(max(start - start % stride, start + inner - stride), shape[dim] - size * stride)
                if not 0 <= first <= start <= first + stride - inner:
                    return False
                self._slice(shape, dim, first, _StridedRun(size * stride, 1))
                shape[dim : dim + 1], dim, start = [size, stride], dim + 1, start - first
            self._slice(shape, dim, start, last)
            dim += 1
        return True

    def _slice(self, shape: list[int], dim: int, start: int, run: _StridedRun) -> None:
        if run.size < shape[dim]:
            self.reshape(shape)
            self.stages.append(WayStage("narrow", (dim, _span([run]))))
            self.starts.append(start)
            if run.stride > 1:
                self.stages.append(WayStage("every", (dim, run.stride)))
            shape[dim] = self._shape[dim] = run.size

    def reshape(self, shape: Sequence[int]) -> None:
        assert math.prod(shape) == math.prod(self._shape)
        self._change(WayStage("reshape", tuple(shape)), shape)

    def expand(self, shape: Sequence[int]) -> None:
        self._change(WayStage("expand", tuple(shape)), shape)

    def permute(self, order: Sequence[int]) -> None:
        if list(order) != sorted(order):
            self.stages.append(WayStage("permute", tuple(order)))
            self._shape = [self._shape[dim] for dim in order]

    def _change(self, stage: WayStage, shape: Sequence[int]) -> None:
        if list(shape) != self._shape:
            self.stages.append(stage)
            self._shape = list(shape)
