"""Finds the layers of a model in one body of ops.

An *activation* depends on both data and a weight. A *waist* is an activation that all paths of a pass go
through, as the residual stream is between two layers. A layer is what lies between two waists, and where
blocks of several kinds alternate, as attention and an MLP do, it is one of each. A path of far smaller
values, such as a diffusion model's embedding of the time, may go around a waist.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hlopass.analysis._dataflow import Body
from hlopass.analysis._phases import Phase, Phases
from hlopass.analysis._traits import Trait, ops_with
from hlopass.analysis._value_graph import Frame, ValueGraph
from hlopass.ir import Op, Value, byte_size, has_dtype
from hlopass.sharding import is_constraint

# A value is shared by the layers if it is read at this many places, spread over this share of the model.
_SHARED_READINGS, _SHARED_SPREAD = 3, 0.25
# A value may go around a waist if it is this many times smaller than the waist before.
_FAR_SMALLER = 64


class Layer(NamedTuple):
    ops: list[Op]
    """All that only this layer computes without a gradient, in order. That includes its weights' casts."""
    output: Value
    """What it gives to the next layer."""
    gradient: Value | None
    """The last value that all of the backward pass goes through before it reads one of `ops`."""


class LayerFinder:
    """Nodes and values are numbered as in the frame's `Dataflow`."""

    def __init__(
        self, graph: ValueGraph, phases: Phases, frame: Frame, body: Body, unusable: Container[Value]
    ) -> None:
        self._graph, self._phases, self._frame, self._unusable = graph, phases, frame, unusable
        self._flow, self._nodes = frame.flow, body.nodes[:-1]
        self._backward = self._nodes_with(phases.after_backward)
        self._activations = self._nodes_with(phases.after_data & phases.after_weights)
        self._products = {each for site in phases.forward_matmuls for each in site.results}
        holding = filter(self._holds_forward_matmuls, self._nodes)
        self._forward = (
            self._nodes_with(graph.before(self._products)) | self._ancestors(holding)
        ) - self._backward

    def layers(self) -> list[Layer]:
        """Where one call or loop holds the layers, they are those of its body."""
        holders = list(filter(self._holds_forward_matmuls, sorted(self._forward)))
        loops = [node for node in holders if self._flow.names[node] == "stablehlo.while"]
        if loops or (len(holders) == 1 and sum(map(self._is_costly, self._forward)) == 1):
            return [layer for node in loops or holders for layer in self._layers_inside(node)]
        ends, waists, flow = self._ends(), self._backward_waists(), self._flow
        stages, layers = self._stages(self._backward, waists), list[Layer]()
        for end, nodes in zip(ends, self._members(ends)):
            values = (value for node in nodes for value in flow.results[node] if value != end)
            readers = {user for value in values for user in flow.users[value]}
            stage = min((stages[node] for node in readers & self._backward), default=0)
            gradient = flow.value_of(waists[stage - 1]) if stage else None
            layers += [Layer([flow.ops[node] for node in nodes], flow.value_of(end), gradient)] * bool(nodes)
        return layers

    def _layers_inside(self, node: int) -> list[Layer]:
        frame, body, _ = self._graph.inside[self._frame.start, node]
        inner = LayerFinder(self._graph, self._phases, frame, body, self._unusable)
        if self._flow.names[node] != "stablehlo.while":
            return inner.layers()
        carried = (each for each in frame.flow.operands[body.nodes[-1]] if inner._is_activation(each))
        return [
            Layer([frame.flow.ops[each] for each in inner._nodes], frame.flow.value_of(value), None)
            for value in itertools.islice(carried, 1)
        ]

    def _ends(self) -> list[int]:
        """Return the value that each layer gives to the next. The head after the last layer is no layer."""
        nodes = sorted(self._forward & self._activations)
        waists, blocks, ends = set(self._waists(nodes)), list[Hashable](), list[int]()
        costly: list[Hashable] = []
        for node in nodes:
            if self._is_costly(node):
                costly.append((self._flow.names[node], *self._flow.ops[node].result_types))
            for value in waists.intersection(self._flow.results[node]):
                if costly:
                    blocks.append(frozenset(Counter(costly).items()))
                    ends.append(value)
                    costly = []
                elif ends and self._rank(value) < self._rank(ends[-1]):
                    ends[-1] = value
        ends = ends[: len(ends) - (not costly)]
        periods = range(1, max(2, len(ends) // 2 + 1))
        period = max(periods, key=lambda size: sum(map(operator.eq, blocks, blocks[size:])))
        return [*self._embeddings(nodes, waists), *ends[period - 1 :: period]]

    def _members(self, ends: Sequence[int]) -> list[list[int]]:
        """Return the nodes that only the layer before each end needs. A shared mask is in none."""
        # Each activation is in the layer after the last end that it depends on.
        flow, depths = self._flow, self._stages(self._activations - self._backward, ends)
        # A weight's casts, and a constant's broadcasts, go with the layer that reads them.
        owners, of_weights = dict(depths), self._nodes_with(self._phases.after_weights)
        of_arguments = self._nodes_with(self._graph.after(self._graph.entry.flow.body.arguments))
        for node in sorted(set(self._nodes).difference(depths, self._backward), reverse=True):
            if flow.inputs[node] and (node in of_weights or node not in of_arguments):
                found = {
                    owners[user]
                    for value in flow.results[node]
                    for user in flow.users[value]
                    if user in owners
                }
                owners.update({node: found.pop()} if len(found) == 1 else {})
        self._add_backward_casts(owners, of_weights - self._backward)
        has_embeddings = not any(self._is_costly(node) for node, depth in depths.items() if depth == 0)
        members: list[list[int]] = [[] for _ in ends]
        for node, depth in sorted(owners.items()):
            if has_embeddings <= depth < len(ends):
                members[depth].append(node)
        return members

    def _add_backward_casts(self, owners: dict[int, int], candidates: set[int]) -> None:
        """Give a layer what the backward pass makes of its weights alone, such as their transposes."""
        flow, start = self._flow, self._frame.start
        for node in sorted(candidates - owners.keys()):
            weights = (each for each in flow.inputs[node] if start + each in self._phases.after_weights)
            neighbours = (other for each in weights for other in (flow.producers[each], *flow.users[each]))
            found = {owners[each] for each in neighbours if each in owners}
            if len(found) == 1 and self._phases.of(flow.ops[node]).value is Phase.BACKWARD:
                owners[node] = found.pop()

    def _backward_waists(self) -> list[int]:
        graph, matmuls = self._graph, self._phases.backward_matmuls
        # The first layer may need no gradient of its input, and then only a weight's gradient comes after it.
        last = self._nodes_with(graph.after(each for site in matmuls[-1:] for each in site.results))
        chain = self._nodes_with(graph.before(each for site in matmuls for each in site.results))
        chain |= self._ancestors(filter(self._is_costly, last))
        return list(self._waists(sorted(chain & self._backward)))

    def _stages(self, nodes: Iterable[int], waists: Sequence[int]) -> dict[int, int]:
        """Return the last of the waists that each node depends on. They count from 1, and 0 is for none."""
        flow, stages = self._flow, dict[int, int]()
        of_values = [0] * len(flow.producers)
        for stage, value in enumerate(waists, 1):
            of_values[value] = stage
        for node in sorted(nodes):
            stage = stages[node] = max([0, *map(of_values.__getitem__, flow.inputs[node])])
            for value in flow.results[node]:
                of_values[value] = of_values[value] or stage
        return stages

    def _waists(self, nodes: Sequence[int]) -> Iterator[int]:
        """Yield, in order, each value that is at some point the only large one that these nodes pass on."""
        flow, live, size, least = self._flow, dict[int, int](), functools.cache(self._size), 0
        progress = dict(zip(nodes, itertools.accumulate(map(self._is_costly, nodes))))
        for node in nodes:
            for value in live.keys() & flow.inputs[node]:
                live[value] -= 1
                if not live[value]:
                    del live[value]
            readers = {value: progress.keys() & flow.users[value] for value in flow.results[node]}
            live |= {value: len(users) for value, users in readers.items() if users}
            major = (each for each in live if len(live) == 1 or size(each) >= least)
            match list(itertools.islice(major, 2)):
                case [only] if only in readers and flow.value_of(only) not in self._unusable:
                    least = size(only) // _FAR_SMALLER
                    yield only
            # What every layer reads, such as rotary angles or an encoder's output, must not hide the waists.
            for value, users in readers.items():
                if len(users) >= _SHARED_READINGS and _are_spread(
                    {progress[each] for each in users}, progress[nodes[-1]]
                ):
                    del live[value]

    def _embeddings(self, nodes: Sequence[int], waists: Container[int]) -> list[int]:
        """Return the input of the first layer, if something cheap computes it."""
        cheap = itertools.takewhile(lambda node: not self._is_costly(node), nodes)
        found = [value for node in cheap for value in self._flow.results[node] if value in waists]
        return [value for value in found if self._is_forked(value)][:1] or found[-1:]

    def _rank(self, value: int) -> tuple[int, bool]:
        """Of the waists between two layers, the smallest is the end, and then the residual stream."""
        return self._size(value), not self._is_forked(value)

    def _size(self, value: int) -> int:
        type = self._flow.value_of(value).type
        return byte_size(type) if has_dtype(type) else 0

    def _is_forked(self, value: int) -> bool:
        """The residual stream is read both by a layer and by the sum after it."""
        return len(self._forward.intersection(self._flow.users[value])) > 1

    def _is_activation(self, value: int) -> bool:
        number = self._frame.start + value
        return number in self._phases.after_data and number in self._phases.after_weights

    def _is_costly(self, node: int) -> bool:
        is_listed = self._flow.names[node] in ops_with(Trait.COSTLY) and not is_constraint(
            self._flow.ops[node]
        )
        return is_listed or (self._frame.start, node) in self._graph.inside

    def _holds_forward_matmuls(self, node: int) -> bool:
        inside = self._graph.inside.get((self._frame.start, node))
        return inside is not None and any(site.results[0] in self._products for site in inside.matmuls)

    def _nodes_with(self, numbers: set[int]) -> set[int]:
        """Return the nodes that have a result among these values of the graph."""
        is_among = map(numbers.__contains__, itertools.count(self._frame.start))
        return set(itertools.compress(self._flow.producers, is_among)).intersection(self._nodes)

    def _ancestors(self, nodes: Iterable[int]) -> set[int]:
        found = set(nodes)
        for node in reversed(self._nodes) if found else ():
            if node in found:
                found.update(map(self._flow.producers.__getitem__, self._flow.inputs[node]))
        return found.intersection(self._nodes)


def _are_spread(places: set[int], length: int) -> bool:
    """The queries, keys and values of one layer are next to one another, and so count as one place."""
    apart = sum(place - 1 not in places for place in places)
    return apart >= _SHARED_READINGS and max(places) - min(places) >= _SHARED_SPREAD * length
