"""Says where a computation can be cut into layers. `docs/step.md` has a picture.

The *spine* is the longest dataflow path, which goes through every layer whatever the order of the ops. A
*waist* is a place on it that the fewest values pass, as only the residual stream does between two layers.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlopass.analysis._dataflow import Dataflow, NodeId, ValueId
from hlopass.analysis._traits import Trait, ops_with

_LONGEST_PERIOD = 2048
# Layers that look alike on the path may alternate off it, so a few multiples of a period are tried too.
_PERIODS_PER_STRETCH = 4
_WORKING = ops_with(Trait.COSTLY) | {"func.call", "stablehlo.while"}


class Repeat(NamedTuple):
    """The items of a sequence from `start` up to `end` have this period."""

    start: int
    end: int
    period: int


def stretches(items: Iterable[Hashable], fewest: int) -> list[list[Repeat]]:
    """Return, in order, each stretch that has at least `fewest` periods. Its longest repeat comes first."""
    numbers: dict[Hashable, int] = {}
    labels = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    repeats = []
    for period in range(1, min(len(labels) // fewest, _LONGEST_PERIOD) + 1):
        is_repeated = labels[period:] == labels[:-period]
        if np.count_nonzero(is_repeated) >= (fewest - 1) * period:
            spans = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2)
            long_enough = spans[spans[:, 1] - spans[:, 0] >= (fewest - 1) * period]
            repeats += [Repeat(start, end + period, period) for start, end in long_enough.tolist()]
    found: list[list[Repeat]] = []
    stretch_at = np.full(len(labels), -1)
    for repeat in sorted(repeats, key=lambda repeat: (repeat.start - repeat.end, repeat.period)):
        if (index := stretch_at[(repeat.start + repeat.end) // 2]) < 0:
            stretch_at[repeat.start : repeat.end] = index = len(found)
            found.append([])
        found[index].append(repeat)
    return sorted(found)


class Spine:
    """The spine of some nodes of one region. By default they are those directly in the function."""

    def __init__(self, flow: Dataflow, nodes: Iterable[NodeId] | None = None) -> None:
        self._flow, ordered = flow, flow.body.nodes if nodes is None else sorted(nodes)
        self._depths = _depths(flow, ordered)
        self.path = _longest_path(flow, self._depths)
        """The nodes on it, in order. A *position* is an index into this list."""
        self.stages = stages = [len(self.path)] * len(self._depths)
        """For each node, the first position that depends on it. If none does, it is `len(path)`."""
        for position, node in enumerate(self.path):
            stages[node] = position
        self._by_stage: list[list[NodeId]] = [[] for _ in range(len(self.path) + 1)]
        for node in reversed(ordered):
            self._by_stage[stage := stages[node]].append(node)
            for producer in flow.predecessors[node]:
                if stage < stages[producer]:
                    stages[producer] = stage

    def layer_ends(self, labels: Sequence[Hashable], fewest: int) -> Iterator[range]:
        """Yield the positions at which layers end, for each way to cut out at least `fewest` in a row.

        `labels` has an entry for each node, and ops with equal ones are alike. Earlier layers come first.
        """
        if fewest < 2:
            raise ValueError("it takes at least two layers to repeat")
        for stretch in stretches(map(labels.__getitem__, self.path), fewest):
            for start, end, period in stretch[:_PERIODS_PER_STRETCH]:
                choices = (range(first, end, period) for first in self._narrowest(start, end, period))
                # The ops before the first end are a layer too, if they are a whole period.
                yield max(choices, key=lambda ends: (len(ends) + (ends[0] == start + period - 1), ends[0]))

    def waists(self) -> list[int]:
        """Return the positions that only one value passes or, where ops repeat, that the fewest do."""
        positions = range(len(self.path) - 1)
        widths = self._widths(positions, len(positions))
        found = {position for position, width in enumerate(widths) if width == 1}
        names = [self._flow.names[node] for node in self.path]
        for (start, end, period), *_ in stretches(names, 2):
            # Cheap ops also repeat, as a norm's two reductions do, but they make no layers.
            if _WORKING.isdisjoint(names[start:end]):
                continue
            for first in self._narrowest(start, end, period):
                found.update(at for at in range(first - period, end, period) if at >= start - 1)
        return sorted(found.intersection(positions))

    def _narrowest(self, start: int, end: int, period: int) -> list[int]:
        """Return the positions in a repeat's first period that the fewest values pass, judged in its middle.

        A read from more than a period away does not count. That leaves out what every layer reads, such as an
        encoder's output, and what is saved for the backward pass.
        """
        middle = start + (end - start) // period // 2 * period
        widths = self._widths(range(middle, middle + period), period)
        fewest = min(widths)
        return [start + offset for offset, width in enumerate(widths) if width == fewest]

    def _widths(self, positions: range, reach: int) -> list[int]:
        """Count the values that pass each position, on their way to a read at most `reach` positions on."""
        flow, stages, spans = self._flow, self.stages, dict[ValueId, tuple[int, int]]()
        for stage in range(positions.start + 1, min(positions.stop + reach, len(self.path))):
            for value in (read for node in self._by_stage[stage] for read in flow.inputs[node]):
                node = flow.producers[value]
                # Arguments, constants and what comes from other nodes than ours are at hand everywhere.
                if self._depths[node] and flow.inputs[node] and stage - reach <= stages[node]:
                    spans[value] = stages[node], stage
        changes = Counter[int]()
        for first, last in spans.values():
            changes[max(first, positions.start)] += 1
            changes[last] -= 1
        return list(itertools.accumulate(map(changes.__getitem__, positions)))


def _depths(flow: Dataflow, nodes: Iterable[NodeId]) -> list[int]:
    """Return the length of the longest path to each of the nodes, and 0 for all others.

    There is one entry more than there are nodes, so that `Dataflow.ARGUMENT`, which is -1, has one too.
    """
    depths = [0] * (len(flow.inputs) + 1)
    for node in nodes:
        deepest = 0
        for producer in flow.predecessors[node]:
            if depths[producer] > deepest:
                deepest = depths[producer]
        depths[node] = deepest + 1
    return depths


def _longest_path(flow: Dataflow, depths: list[int]) -> list[NodeId]:
    path, node = [], NodeId(depths.index(max(depths)))
    while depths[node]:
        path.append(node)
        node = max(flow.predecessors[node], key=depths.__getitem__, default=Dataflow.ARGUMENT)
    return path[::-1]
