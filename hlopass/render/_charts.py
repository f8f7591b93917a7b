"""The geometry of the page's two charts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlopass.estimating import Estimate, module_of

CHART_WIDTH, CHART_HEIGHT = 640, 280
_MOST_TILES = 40


class Course(NamedTuple):
    """Memory over the schedule."""

    outline: str
    capacity_y: float
    peak_x: float
    peak_y: float


class Tile(NamedTuple):
    """One rectangle of the treemap. Its place and size are percentages."""

    label: str
    category: str
    bytes: int
    x: float
    y: float
    width: float
    height: float


def course_of(estimate: Estimate) -> Course:
    scale = 0.9 * CHART_HEIGHT / max(estimate.peak_bytes, estimate.capacity_bytes)
    step = CHART_WIDTH / len(estimate.course)
    heights = [CHART_HEIGHT - size * scale for size in estimate.course]
    outline = "".join(f"V{height:.1f}H{(index + 1) * step:.1f}" for index, height in enumerate(heights))
    peak = heights.index(min(heights))
    capacity_y = CHART_HEIGHT - estimate.capacity_bytes * scale
    return Course(
        f"M0 {CHART_HEIGHT}{outline}V{CHART_HEIGHT}Z", capacity_y, (peak + 0.5) * step, heights[peak]
    )


def treemap_of(estimate: Estimate) -> list[Tile]:
    """There is a tile for each category of each module, with the layers taken together."""
    sizes = Counter[tuple[str, str]]()
    for each in estimate.buffers:
        sizes[module_of(each.scope) or each.name, each.category] += each.bytes
    ranked = [(*key, size) for key, size in sizes.most_common() if size]
    if rest := sum(size for *_, size in ranked[_MOST_TILES:]):
        ranked[_MOST_TILES:] = [("the rest", "other", rest)]
    return list(_tiles(ranked, 0, 0, 100, 100)) if ranked else []


def _tiles(
    items: Sequence[tuple[str, str, int]], x: float, y: float, width: float, height: float
) -> Iterator[Tile]:
    """Cut the rectangle across its longer side, where that best halves the bytes."""
    if len(items) == 1:
        yield Tile(*items[0], x, y, width, height)
        return
    *sums, total = itertools.accumulate(size for *_, size in items)
    cut = min(range(len(sums)), key=lambda index: abs(2 * sums[index] - total))
    first, second, share = items[: cut + 1], items[cut + 1 :], sums[cut] / total
    if width * CHART_WIDTH >= height * CHART_HEIGHT:
        yield from _tiles(first, x, y, width * share, height)
        yield from _tiles(second, x + width * share, y, width * (1 - share), height)
    else:
        yield from _tiles(first, x, y, width, height * share)
        yield from _tiles(second, x, y + height * share, width, height * (1 - share))
