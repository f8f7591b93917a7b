"""The geometry of the pages' charts."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlopass.estimating import Estimate, module_of
from hlopass.planning import Candidate
from hlopass.render._text import format_seconds

CHART_WIDTH, CHART_HEIGHT = 640, 280
_MOST_TILES = 40
_GIBIBYTE = 1 << 30
# A scale reaches this many times beyond its first and its last value.
_MARGIN = 1.15
_MOST_TICKS = 9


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

    @property
    def caption(self) -> str:
        """The last two words of its label, or its category if the label has none."""
        words = [word for word in re.split(r"[./]", self.label) if word and word != "*"]
        return " ".join(words[-2:]) or self.category


class Plot(NamedTuple):
    """Step time against memory."""

    points: list[tuple[float, float]]
    hues: dict[str, int]
    limits: dict[str, float]
    """For each target, where its memory ends."""
    memory_ticks: list[tuple[float, str]]
    time_ticks: list[tuple[float, str]]


class _LogScale:
    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        positive = [value for value in values if value > 0] or [1]
        self._low, self._high = min(positive) / _MARGIN, max(positive) * _MARGIN
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = math.log(max(value, self._low) / self._low) / math.log(self._high / self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        """Return the most round numbers that leave room for their labels."""
        decades = range(math.floor(math.log10(self._low)), math.ceil(math.log10(self._high)))
        for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1,)):
            rounded = (step * 10.0**decade for decade in decades for step in steps)
            if len(found := [tick for tick in rounded if self._low <= tick <= self._high]) <= _MOST_TICKS:
                break
        return found


def plot_of(candidates: Sequence[Candidate]) -> Plot:
    capacities = {candidate.target: candidate.capacity_bytes / _GIBIBYTE for candidate in candidates}
    memories = [candidate.peak_bytes / _GIBIBYTE for candidate in candidates]
    times = [candidate.known_seconds for candidate in candidates]
    x, y = _LogScale([*memories, *capacities.values()], 0, CHART_WIDTH), _LogScale(times, CHART_HEIGHT, 0)
    return Plot(
        list(zip(map(x, memories), map(y, times))),
        {target: (215 + 360 * index // len(capacities)) % 360 for index, target in enumerate(capacities)},
        {target: x(capacity) for target, capacity in capacities.items()},
        [(x(tick), f"{tick:g}") for tick in x.ticks()],
        [(y(tick), format_seconds(tick)) for tick in y.ticks()],
    )


def course_of(estimate: Estimate) -> Course:
    scale = 0.9 * CHART_HEIGHT / max(estimate.peak_bytes, estimate.capacity_bytes)
    step = CHART_WIDTH / len(estimate.course)
    heights = [CHART_HEIGHT - size * scale for size in estimate.course]
    stairs = "".join(f"V{height:.1f}H{(index + 1) * step:.1f}" for index, height in enumerate(heights))
    outline = f"M0 {CHART_HEIGHT}{stairs}V{CHART_HEIGHT}Z"
    peak = heights.index(min(heights))
    capacity_y = CHART_HEIGHT - estimate.capacity_bytes * scale
    return Course(outline, capacity_y, (peak + 0.5) * step, heights[peak])


def treemap_of(estimate: Estimate) -> list[Tile]:
    """Return a tile for each category of each module, with the layers taken together."""
    sizes = Counter[tuple[str, str]]()
    for buffer in estimate.buffers:
        sizes[module_of(buffer.scope) or buffer.name, buffer.category] += buffer.bytes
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
