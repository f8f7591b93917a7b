"""Guesses where layers repeat: they do so along the longest dataflow path, whatever the order of the ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hlopass.passes.roll_layers._graph import LayerGraph

_LONGEST_PERIOD = 2048
# Layers that look alike on the path may alternate off it, so a few multiples of a period are tried too.
_PERIODS_PER_STRETCH = 4


class Repeat(NamedTuple):
    """The labels of the path between `start` and `end` have this period."""

    start: int
    end: int
    period: int


class Spine:
    def __init__(self, graph: LayerGraph) -> None:
        self._graph = graph
        self.path = _longest_path(graph)
        self.stages = stages = [len(self.path)] * len(graph.ops)
        """For each op, the first position on the path that depends on it."""
        for position, node in enumerate(self.path):
            stages[node] = position
        for node in reversed(range(len(graph.ops))):
            for before in graph.predecessors[node]:
                if stages[node] < stages[before]:
                    stages[before] = stages[node]
        self._by_stage: list[list[int]] = [[] for _ in range(len(self.path) + 1)]
        for node, stage in enumerate(stages):
            self._by_stage[stage].append(node)

    def repeats(self, fewest: int) -> Iterator[Repeat]:
        """Give the earlier stretches first, so that a backward pass finds its activations already stacked."""
        labels = np.array([self._graph.labels[node] for node in self.path])
        found = []
        for period in range(1, min(len(labels) // fewest, _LONGEST_PERIOD) + 1):
            is_repeated = labels[period:] == labels[:-period]
            if np.count_nonzero(is_repeated) < (fewest - 1) * period:
                continue
            spans = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2)
            long_enough = spans[spans[:, 1] - spans[:, 0] >= (fewest - 1) * period]
            found += [Repeat(start, end + period, period) for start, end in long_enough.tolist()]
        stretches: list[list[Repeat]] = []
        stretch_at = np.full(len(labels), -1)
        for repeat in sorted(found, key=lambda each: (each.start - each.end, each.period)):
            if (index := stretch_at[(repeat.start + repeat.end) // 2]) < 0:
                stretch_at[repeat.start : repeat.end] = index = len(stretches)
                stretches.append([])
            stretches[index].append(repeat)
        for stretch in sorted(stretches):
            yield from stretch[:_PERIODS_PER_STRETCH]

    def cuts(self, repeat: Repeat) -> range:
        """The positions where layers end: at the phase that the fewest values cross, as a residual does."""
        graph, stages, (start, end, period) = self._graph, self.stages, repeat
        crossing = np.zeros(end - start + period + 1, int)
        middle = (end - start) // period // 2 * period
        for stage in range(start + max(0, middle - period), min(end, start + middle + period)):
            for value in (each for node in self._by_stage[stage] for each in graph.results[node]):
                reach = max(
                    (stages[user] for user in graph.users[value] if stages[user] <= stage + period),
                    default=stage,
                )
                crossing[stage - start] += 1
                crossing[reach - start] -= 1
        live = np.cumsum(crossing)

        def cost(first: int) -> tuple[int, int]:
            whole_layers = (end - first - 1) // period + (first == start + period - 1)
            return int(live[middle + first - start]), -whole_layers

        return range(min(reversed(range(start, start + period)), key=cost), end, period)


def _longest_path(graph: LayerGraph) -> list[int]:
    lengths: list[int] = []
    for before in graph.predecessors:
        lengths.append(1 + max(map(lengths.__getitem__, before)) if before else 1)
    path = [lengths.index(max(lengths))]
    while before := graph.predecessors[path[-1]]:
        path.append(max(before, key=lengths.__getitem__))
    return path[::-1]
