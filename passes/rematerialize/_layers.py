"""Tells a step's backward pass from its forward pass, and finds the layers.

No result depends on being right.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

from hlopass.analysis import Dataflow, PartialSums, Role, Roles
from hlopass.ir import Module, Value, byte_size, has_dtype

_DOT = "stablehlo.dot_general"
_COSTLY = (_DOT, "stablehlo.convolution", "stablehlo.custom_call", "sdy.manual_computation")
_PASSING_ON = (
    "stablehlo.convert",
    "stablehlo.optimization_barrier",
    "stablehlo.transpose",
    "sdy.sharding_constraint",
)


class Step:
    """The entry's own ops, as the nodes and the values of its `Dataflow`."""

    def __init__(self, module: Module) -> None:
        flow = self.flow = Dataflow.of(module.main)
        self.nodes = flow.body.nodes[:-1]
        self.names = flow.names
        self.partial_sums = set(map(flow.number_of, PartialSums.of(module).values))
        roles, ports = Roles.of(module), module.main.inputs
        self.after_data = self._dependents(port.index for port in ports if roles[port] is Role.DATA)
        self.after_weights = self._dependents(port.index for port in ports if roles[port] is Role.WEIGHT)
        self.after_arguments = self._dependents(flow.body.arguments)
        forward_dots, backward_dots = self._dots_by_direction()
        self.backward = self._nodes_of(
            self._dependents(value for node in backward_dots for value in flow.results[node])
        )
        self.forward = self._ancestors(node for node in forward_dots if node not in self.backward)
        # The first layer may need no gradient of its input, and then only a weight's gradient comes after it.
        last = self._nodes_of(
            self._dependents(value for node in backward_dots[-1:] for value in flow.results[node])
        )
        self.backward_core = self._ancestors([*backward_dots, *filter(self.is_costly, last)]) & self.backward

    def is_activation(self, value: int) -> bool:
        return value in self.after_data and value in self.after_weights

    def is_costly(self, node: int) -> bool:
        return self.names[node] in _COSTLY

    def layer_ends(self) -> list[int]:
        """Return the value that each layer gives to the next. The head after the last layer is no layer."""
        nodes = sorted(node for node in self.forward if any(map(self.is_activation, self.flow.results[node])))
        waists, blocks, ends = set(self.waists(nodes)), list[Hashable](), list[int]()
        costly: list[Hashable] = []
        for node in nodes:
            costly += [(self.names[node], *self.flow.ops[node].result_types)] * self.is_costly(node)
            for value in waists.intersection(self.flow.results[node]):
                if costly:
                    blocks.append(frozenset(Counter(costly).items()))
                    ends.append(value)
                    costly = []
                elif ends and self._rank(value) < self._rank(ends[-1]):
                    ends[-1] = value
        ends = ends[: len(ends) - (not costly)]
        periods = range(1, max(2, len(ends) // 2 + 1))
        period = max(periods, key=lambda size: sum(map(operator.eq, blocks, blocks[size:])))
        return [*self._first_waist(nodes, waists), *ends[period - 1 :: period]]

    def waists(self, nodes: Sequence[int]) -> Iterator[int]:
        """Yield, in order, each value that is at some point the only one that these nodes pass among
        themselves."""
        members, live = set(nodes), dict[int, int]()
        for node in nodes:
            for value in set(self.flow.inputs[node]) & live.keys():
                live[value] -= 1
                if not live[value]:
                    del live[value]
            readers = {
                value: len(members.intersection(self.flow.users[value])) for value in self.flow.results[node]
            }
            live |= {value: count for value, count in readers.items() if count}
            if len(live) == 1 and (only := next(iter(live))) in readers and only not in self.partial_sums:
                yield only

    def _first_waist(self, nodes: Sequence[int], waists: Container[int]) -> list[int]:
        """Return the embeddings, if something cheap comes before the first layer."""
        cheap = itertools.takewhile(lambda node: not self.is_costly(node), nodes)
        found = [value for node in cheap for value in self.flow.results[node] if value in waists]
        forked = [value for value in found if self._is_forked(value)]
        return forked[:1] or found[-1:]

    def _rank(self, value: int) -> tuple[int, bool]:
        """Of the waists between two layers, the smallest is saved, and of equal ones, the residual stream."""
        type = self.flow.values[value].type
        return byte_size(type) if has_dtype(type) else 0, not self._is_forked(value)

    def _is_forked(self, value: int) -> bool:
        """The residual stream is read both by a layer and by the sum after it."""
        return len(self.forward.intersection(self.flow.users[value])) > 1

    def _dots_by_direction(self) -> tuple[list[int], list[int]]:
        """A backward matmul sums over another dimension of its weight than the first one to read that
        weight."""
        first_uses: dict[Value, frozenset[int]] = {}
        forward: list[int] = []
        backward: list[int] = []
        for node in (node for node in self.nodes if self.names[node] == _DOT):
            sides = [
                side for side, value in enumerate(self.flow.operands[node]) if value not in self.after_data
            ]
            if len(sides) == 1 and self.flow.operands[node][sides[0]] in self.after_weights:
                op = self.flow.ops[node]
                weight, summed = _as_stored(op.operands[sides[0]], op.dimensions[2 + sides[0]])  # type: ignore[arg-type]
                (forward if first_uses.setdefault(weight, summed) == summed else backward).append(node)
        return forward, backward

    def _dependents(self, values: Iterable[int]) -> set[int]:
        found, flow = set(values), self.flow
        for node in self.nodes:
            if self.names[node] == "stablehlo.optimization_barrier":
                found.update(
                    result for value, result in zip(flow.inputs[node], flow.results[node]) if value in found
                )
            elif not found.isdisjoint(flow.inputs[node]):
                found.update(flow.results[node])
        return found

    def _nodes_of(self, values: Iterable[int]) -> set[int]:
        return {self.flow.producers[value] for value in values}

    def _ancestors(self, nodes: Iterable[int]) -> set[int]:
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(self._nodes_of(self.flow.inputs[node]))
        return found - {Dataflow.ARGUMENT}


def _as_stored(value: Value, dims: Iterable[int]) -> tuple[Value, frozenset[int]]:
    while (op := value.producer) and op.name in _PASSING_ON:
        if op.name == "stablehlo.transpose":
            dims = [op.attributes["permutation"][dim] for dim in dims]
        value = op.operands[value.index]
    return value, frozenset(dims)
