"""Says which ops make each layer of a model, and which gradient reaches it.

An *activation* depends on both data and a weight. A *tower* is a row of layers along one `Spine` of the
forward activations; a model that embeds images and text apart has two. A *block* is what lies between two
waists, if that includes a costly op. Where blocks of several kinds alternate, a layer is one of each.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hlopass.analysis._dataflow import NO_VALUE, Body, Dataflow, NodeId, ValueId
from hlopass.analysis._partial_sums import PartialSums
from hlopass.analysis._phases import Phase, Phases
from hlopass.analysis._search import reachable
from hlopass.analysis._spine import Repeat, Spine, stretches
from hlopass.analysis._traits import Trait, ops_with
from hlopass.analysis._value_graph import Frame, Site, ValueGraph, results_of
from hlopass.ir import Op, Value, byte_size, has_dtype
from hlopass.sharding import is_constraint

# This many branches are looked at, and one is a tower if it has its share of the costly ops.
_MOST_TOWERS = 8


class Layer(NamedTuple):
    """One layer of a model, in a step's forward pass."""

    ops: list[Op]
    """All that only this layer computes without a gradient, in order. That includes its weights' casts."""
    output: Value
    """What it gives to the next layer."""
    gradient: Value | None
    """The last value that all of the backward pass goes through before it reads one of `ops`."""


class LayerFinder:
    """Finds the layers of one region. Nodes and values are numbered as in the frame's `Dataflow`."""

    def __init__(
        self, graph: ValueGraph, phases: Phases, given: Mapping[int, str], frame: Frame, body: Body
    ) -> None:
        """`given` has the layer that the front end puts each weight in, by the number of its argument."""
        self._graph, self._phases, self._given, self._frame = graph, phases, given, frame
        self._flow, self._nodes = frame.flow, set(body.nodes[:-1])
        self._backward = self._nodes_with(phases.after_backward)
        self._activations = self._nodes_with(phases.after_data & phases.after_weights)
        listed = (node for node in self._nodes if self._flow.names[node] in ops_with(Trait.COSTLY))
        self._costly = {node for node in listed if not is_constraint(self._flow.ops[node])}
        self._costly.update(node for start, node in graph.inside if start == frame.start)
        self._products = set(results_of(phases.forward_matmuls))
        holding = self._ancestors(filter(self._holds_forward_matmuls, self._nodes))
        self._forward = (self._nodes_with(graph.before(self._products)) | holding) - self._backward

    def layers(self) -> list[Layer]:
        """Return the layers. Where one call or loop holds them, they are those of its body."""
        holders = list(filter(self._holds_forward_matmuls, sorted(self._forward)))
        loops = [node for node in holders if self._flow.names[node] == "stablehlo.while"]
        if loops or (len(holders) == 1 and len(self._forward & self._costly) == 1):
            return [layer for node in loops or holders for layer in self._layers_inside(node)]
        flow, forward = self._flow, self._towers(self._forward & self._activations)
        given = {node: self._given_layers(node) for node in self._costly}
        members = self._members({end: start for tower in forward for start, end in tower.layers(given)})
        gradients = self._gradients(members)
        return [
            Layer([flow.ops[node] for node in nodes], flow.value_of(end), gradients.get(end))
            for end, nodes in members.items()
        ]

    def _given_layers(self, node: NodeId) -> set[str]:
        """Return the layers of the weights that a matmul multiplies by, or that those in a call do."""
        inside = self._graph.inside.get((self._frame.start, node))
        sites = inside.matmuls if inside else [Site(self._frame, node)]
        weights = (self._phases.weights.get(result, NO_VALUE) for result in results_of(sites))
        return {self._given[weight] for weight in weights if weight in self._given}

    def _layers_inside(self, node: NodeId) -> list[Layer]:
        """Return the layers in a call. A loop is one layer, which gives its first carried activation."""
        frame, body, _ = self._graph.inside[self._frame.start, node]
        if self._flow.names[node] != "stablehlo.while":
            return LayerFinder(self._graph, self._phases, self._given, frame, body).layers()
        ops, phases = [frame.flow.ops[inner] for inner in body.nodes[:-1]], self._phases
        for carried in Site(frame, body.nodes[-1]).operands:
            if carried in phases.after_data and carried in phases.after_weights:
                return [Layer(ops, self._graph.value(carried), None)]
        return []

    def _members(self, starts: dict[ValueId, ValueId]) -> dict[ValueId, list[NodeId]]:
        """Return, by each layer's end, the nodes that only it needs. A shared mask is in no layer.

        `starts` gives, by each layer's end, the value that it starts from. A node's *owner* is that end.
        """
        owners = self._owners_of_activations(starts)
        of_weights = self._nodes_with(self._phases.after_weights) - self._backward
        self._add_casts(owners, of_weights)
        self._add_backward_casts(owners, of_weights)
        members: dict[ValueId, list[NodeId]] = {end: [] for end in sorted(starts)}
        for node, end in sorted(owners.items()):
            members.get(end, []).append(node)
        return members

    def _owners_of_activations(self, starts: dict[ValueId, ValueId]) -> dict[NodeId, ValueId]:
        """Return each activation's layer: the one that reads it, or else the last that begins before it."""
        flow, boundaries = self._flow, sorted({*starts, *starts.values()} - {NO_VALUE})
        ends = {start: end for end, start in starts.items()}
        after = _dependence(flow, self._activations - self._backward, boundaries)
        following = [NO_VALUE, *(ends.get(boundary, NO_VALUE) for boundary in boundaries)]
        fixed = {flow.producers[boundary]: NO_VALUE for boundary in boundaries}
        fixed |= {flow.producers[end]: end for end in starts}
        owners = {node: following[bits.bit_length()] for node, bits in after.items()} | fixed
        forward = self._forward & after.keys()
        for node in sorted(forward - fixed.keys(), reverse=True):
            if readers := {owners[user] for user in flow.successors(node) if user in forward} - {NO_VALUE}:
                owners[node] = readers.pop() if len(readers) == 1 else NO_VALUE
        # What is computed only for the backward pass, such as a transpose, goes with what it is made from.
        for node in sorted(after.keys() - forward):
            sources = (producer for producer in flow.predecessors[node] if producer not in fixed)
            alike = (source for source in sources if after.get(source) == after[node])
            owners[node] = max(map(owners.__getitem__, [node, *alike]))
        return owners

    def _add_casts(self, owners: dict[NodeId, ValueId], of_weights: set[NodeId]) -> None:
        """Give a layer the casts of weights, and the broadcasts of constants, that only it reads."""
        of_arguments = self._nodes_with(self._graph.after(self._graph.entry.flow.body.arguments))
        for node in sorted(self._nodes.difference(owners, self._backward), reverse=True):
            if self._flow.inputs[node] and (node in of_weights or node not in of_arguments):
                found = {owners[user] for user in self._flow.successors(node) if user in owners}
                if len(found) == 1:
                    owners[node] = found.pop()

    def _add_backward_casts(self, owners: dict[NodeId, ValueId], candidates: set[NodeId]) -> None:
        """Give a layer what the backward pass makes of its weights alone, such as their transposes."""
        flow, start = self._flow, self._frame.start
        for node in sorted(candidates - owners.keys()):
            weights = (read for read in flow.inputs[node] if start + read in self._phases.after_weights)
            near = (other for weight in weights for other in (flow.producers[weight], *flow.users[weight]))
            found = {owners[neighbour] for neighbour in near if neighbour in owners}
            if len(found) == 1 and self._phases.of(flow.ops[node]) is Phase.BACKWARD:
                owners[node] = found.pop()

    def _gradients(self, members: dict[ValueId, list[NodeId]]) -> dict[ValueId, Value]:
        """Return, by each layer's end, the last backward waist that all the layer's readers depend on."""
        flow, waists, found = self._flow, self._backward_waists(), dict[ValueId, Value]()
        after = _dependence(flow, self._backward, waists)
        for end, nodes in members.items():
            values = (value for node in nodes for value in flow.results[node] if value != end)
            readers = [after[user] for value in values for user in flow.users[value] if user in after]
            if readers and (shared := functools.reduce(operator.and_, readers)):
                found[end] = flow.value_of(waists[shared.bit_length() - 1])
        return found

    def _backward_waists(self) -> list[ValueId]:
        graph, matmuls = self._graph, self._phases.backward_matmuls
        # The first layer may need no gradient of its input, and then only a weight's gradient comes after it.
        last = self._nodes_with(graph.after(results_of(matmuls[-1:])))
        chain = self._nodes_with(graph.before(results_of(matmuls)))
        chain |= self._ancestors(last & self._costly)
        towers = self._towers(chain & self._backward)
        return sorted(waist for tower in towers for waist in tower.waists.values())

    def _towers(self, nodes: set[NodeId]) -> Iterator[Tower]:
        """Yield the towers among these nodes, the longest first."""
        fewest = max(1, len(nodes & self._costly) / _MOST_TOWERS)
        for _ in range(_MOST_TOWERS):
            if len(nodes & self._costly) < fewest:
                return
            tower = Tower(self._flow, nodes, self._costly, PartialSums.of(self._graph.module))
            if len(tower.costly) >= fewest:
                yield tower
            nodes = nodes - tower.nodes

    def _holds_forward_matmuls(self, node: NodeId) -> bool:
        inside = self._graph.inside.get((self._frame.start, node))
        return inside is not None and any(site.results[0] in self._products for site in inside.matmuls)

    def _nodes_with(self, numbers: set[ValueId]) -> set[NodeId]:
        """Return the nodes that have a result among these values of the graph."""
        start, producers = self._frame.start, self._flow.producers
        own = range(start, start + len(producers))
        return self._nodes.intersection([producers[number - start] for number in numbers if number in own])

    def _ancestors(self, nodes: Iterable[NodeId]) -> set[NodeId]:
        own, predecessors = self._nodes.intersection, self._flow.predecessors
        return reachable(own(nodes), lambda node: own(predecessors[node]))


class Tower:
    """A row of layers among some nodes of a `Dataflow`. No layer starts or ends at an `unusable` value."""

    def __init__(
        self, flow: Dataflow, nodes: set[NodeId], costly: set[NodeId], unusable: Container[Value]
    ) -> None:
        self._flow, self._spine = flow, Spine(flow, nodes)
        path, stages = self._spine.path, self._spine.stages
        after = _dependence(flow, nodes, flow.results[path[0]])
        self.nodes = {path[0], *(node for node in nodes if after[node] and stages[node] < len(path))}
        """Those on the way from the spine's first node to its last."""
        self.costly = self.nodes & costly
        passed = {
            at: next(value for value in flow.inputs[path[at + 1]] if value in flow.results[path[at]])
            for at in self._spine.waists()
        }
        if path[-1] not in costly:  # It is a branch with no head of its own, so it ends with a layer.
            passed[len(path) - 1] = flow.results[path[-1]][0]
        self.waists = {at: value for at, value in passed.items() if flow.value_of(value) not in unusable}
        """By position, the value that the spine passes on at each waist."""

    def layers(self, given: Mapping[NodeId, set[str]]) -> Iterator[tuple[ValueId, ValueId]]:
        """Yield the value that each layer starts from, which may be `NO_VALUE`, and the one that it gives.

        `given` has the layers that the front end puts each costly node in.
        """
        blocks, waists = self._blocks()
        names = [{name for node in block for name in given[node]} for block in blocks]
        first, *ends = _corrected(_boundaries(list(map(self._kind, blocks))), names)
        inputs = [waist for waist in waists[first] if self._is_forked(waist)][:1] or waists[first][-1:]
        # No waist comes after the head.
        outputs = [min(waists[boundary], key=self._rank) for boundary in ends if waists[boundary]]
        return itertools.pairwise([*(inputs or [NO_VALUE]), *outputs])

    def _blocks(self) -> tuple[list[list[NodeId]], list[list[ValueId]]]:
        """Return each block's costly nodes, and the waists before and after each block."""
        places, values = list(self.waists), list(self.waists.values())
        by_next_waist = defaultdict[int, list[NodeId]](list)
        for node in self.costly:
            by_next_waist[bisect.bisect_left(places, self._spine.stages[node])].append(node)
        edges = sorted(by_next_waist)
        between = [values[start:stop] for start, stop in itertools.pairwise([0, *edges, len(values)])]
        return [by_next_waist[edge] for edge in edges], between

    def _kind(self, block: list[NodeId]) -> Hashable:
        """Return a key that is equal for blocks with the same costly ops, in any order."""
        flow = self._flow
        return frozenset(Counter((flow.names[node], *flow.ops[node].result_types) for node in block).items())

    def _rank(self, value: ValueId) -> tuple[int, bool]:
        """Sort key for a layer's boundary: fewest bytes first, and on a tie the residual stream."""
        type = self._flow.value_of(value).type
        return byte_size(type) if has_dtype(type) else 0, not self._is_forked(value)

    def _is_forked(self, value: ValueId) -> bool:
        """Whether a value has several readers, as the residual stream has in a layer and the sum after it."""
        return len(self.nodes.intersection(self._flow.users[value])) > 1


def _dependence(flow: Dataflow, nodes: Iterable[NodeId], values: Iterable[ValueId]) -> dict[NodeId, int]:
    """Return, for each node, a bit for each of the values that it depends on. The first has the lowest."""
    found, of_values = dict[NodeId, int](), [0] * len(flow.producers)
    for index, value in enumerate(values):
        of_values[value] = 1 << index
    for node in sorted(nodes):
        bits = 0
        for value in flow.inputs[node]:
            bits |= of_values[value]
        for value in flow.results[node]:
            of_values[value] |= bits
        found[node] = bits
    return found


def _boundaries(kinds: Sequence[Hashable]) -> list[int]:
    """Return how many blocks come before the first layer, and before the end of each layer.

    Blocks that do not repeat are grouped by the period of the next that do, or else of the last. What is left
    over at the model's start is its stem, and at its end it is its head.
    """
    repeats = [longest for longest, *_ in stretches(kinds, 2)] or [Repeat(0, len(kinds), 1)]
    stops = [min(repeat.end, following.start) for repeat, following in itertools.pairwise(repeats)]
    found: list[int] = []
    for (start, end, period), stop in zip(repeats, [*stops, len(kinds)]):
        # A first layer often has more to do than the others, so periods count back from a repeat's end.
        anchor = min(end, stop) if start else 0
        counts = range(found[-1] + 1 if found else 0, stop + 1)
        found += (count for count in counts if (count - anchor) % period == 0)
    return found


def _corrected(guessed: Iterable[int], names: Sequence[set[str]]) -> list[int]:
    """Return boundaries that cut no given layer, and that leave no two of them together.

    `names` has the given layers of each block. Where there are none, the guess stands.
    """
    found, named = set(guessed), [index for index, own in enumerate(names) if own]
    for before, after in itertools.pairwise([-1, *named, len(names)] if named else []):
        between = range(before + 1, after + 1)
        if before >= 0 and after < len(names) and names[before] & names[after]:
            found.difference_update(between)
        elif found.isdisjoint(between):
            found.add(after if after < len(names) else before + 1)
    return sorted(found)
