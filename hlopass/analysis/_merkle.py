"""The canonical form: a Merkle graph of what a function computes.

A node's digest covers its label and its inputs' digests, so names, the order of independent ops, dead code
and sharing leave no trace. Effects are threaded through as an input, which keeps their number and order.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter
from typing import Any, NamedTuple

from hlopass.analysis._analysis import OpIndex
from hlopass.analysis._dataflow import Body, Dataflow, NodeId
from hlopass.analysis._labels import CONSTRAINT, Crossings, Label, Labels, text_field
from hlopass.analysis._partial_sums import PartialSums
from hlopass.ir import Function, Value, is_used

FUNCTION, REGION, ARGUMENT, PROJECTION, START = "function", "region", "argument", "result", "start"
_DIGEST = attrgetter("digest")


class Node:
    """A value or a part of a program, with the `digest` of its `label` and its `inputs`."""

    __slots__ = ("depth", "digest", "has_effect", "inputs", "label", "origin")

    def __init__(
        self,
        label: Label,
        inputs: Sequence[Node],
        origin: Any = None,
        has_effect: bool = False,
        depth: int = 0,
    ) -> None:
        self.label = label
        self.inputs = inputs
        self.origin = origin
        """The MLIR op, `Port` or `Function` that it stands for, if any."""
        self.has_effect = has_effect
        self.depth = depth
        """How many regions enclose it. It tells a value that a region captures from one that it computes."""
        data = label.digest + b"".join(map(_DIGEST, inputs))
        self.digest: bytes = sha256(data + depth.to_bytes(4, "little") if depth else data).digest()


@lru_cache(maxsize=4096)
def _marker(name: str, **numbers: int | str) -> Label:
    return Label(name, {key: text_field(number) for key, number in numbers.items()})


@dataclass
class _Gathered:
    """What a region has gathered besides the values that it returns."""

    depth: int
    last_effect: Node
    anchors: list[Node] = field(default_factory=list)


# A computation that yields the computations whose results it needs, so that deep call chains use no stack.
Task = Generator["Task", Any, Any]


def _run(task: Task) -> Any:
    stack, result = [task], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result


class Listing:
    """A function's dataflow graph with a label for each op, read once however often it is inlined."""

    def __init__(
        self, function: Function, labels: Labels, index: OpIndex | None, disputed: Mapping[Value, str]
    ) -> None:
        self.function = function
        self.label = labels.of_op(function.raw)
        with function.batch():  # So that each port's attributes are fetched once.
            self.ports = [labels.of_port(port) for port in function.ports]
        self.flow = Dataflow(function, index) if function.has_body else None
        self.labels = list(map(labels.of_op, self.flow._ops)) if self.flow else []
        # The graph does not show which readers share a value, and for a partial sum that matters.
        for value, wishes in disputed.items():
            if self.flow and value.producer and (number := self.flow.number_of(value)) is not None:
                label = self.labels[node := self.flow.producers[number]]
                fields = {**label.fields, f"readers of partial sum {value.index}": text_field(wishes)}
                self.labels[node] = replace(label, fields=fields)

    @property
    def is_plain(self) -> bool:
        """Whether a call to the function means no more than its body does."""
        return self.flow is not None and not any(label.fields for label in (self.label, *self.ports))


class _Evaluation(NamedTuple):
    """One evaluation of a function, with the graph's node for each of its values so far."""

    flow: Dataflow
    labels: list[Label]
    values: list[Any]

    @classmethod
    def of(cls, listing: Listing) -> _Evaluation:
        assert listing.flow is not None
        return cls(listing.flow, listing.labels, [None] * len(listing.flow._numbers))


class GraphBuilder:
    """Makes the node of each function once. With `inlines_calls`, a plain call counts as its body."""

    def __init__(
        self,
        functions: Iterable[Function],
        labels: Labels,
        partial_sums: PartialSums,
        index: OpIndex | None = None,
    ) -> None:
        self._disputed = partial_sums._disputed()
        self.inlines_calls = False
        self._index = index
        self._functions = {function.symbol: function for function in functions}
        self._labels = labels
        self._listings: dict[str, Listing] = {}
        self._nodes: dict[str, Node] = {}

    def function(self, symbol: str) -> Node:
        node: Node = _run(self._function(symbol))
        return node

    def listing(self, symbol: str) -> Listing:
        if symbol not in self._listings:
            function = self._functions[symbol]
            self._listings[symbol] = Listing(function, self._labels, self._index, self._disputed)
        return self._listings[symbol]

    def is_plain_call(self, label: Label) -> bool:
        is_bare_call = label.name == "func.call" and len(label.fields) == 1
        return is_bare_call and self.listing(label.symbols[0]).is_plain

    def _function(self, symbol: str) -> Task:
        if symbol not in self._nodes:
            listing = self.listing(symbol)
            function = listing.function
            parts = [Node(label, (), port) for label, port in zip(listing.ports, function.ports)]
            if listing.flow is None:  # Only its name says what a declaration does.
                parts.append(Node(_marker("declaration", symbol=symbol), (), function, has_effect=True))
            else:
                parts.append((yield self._region(_Evaluation.of(listing), listing.flow.body, 0)))
            fields = {**listing.label.fields, "arguments": text_field(len(function.type.inputs))}
            self._nodes[symbol] = Node(Label(FUNCTION, fields), parts, function, parts[-1].has_effect)
        return self._nodes[symbol]

    def _region(self, frame: _Evaluation, body: Body, depth: int) -> Task:
        terminator, label = frame.flow._ops[body.nodes[-1]], frame.labels[body.nodes[-1]]
        types = list(map(str, terminator.block.arguments.types))
        # The depth tells a region's own arguments from those that it captures.
        arguments = [
            Node(_marker(ARGUMENT, depth=depth, index=index, type=type), ())
            for index, type in enumerate(types)
        ]
        start = Node(_marker(START, depth=depth), ())
        scope = _Gathered(depth, start)
        returned = yield self._steps(frame, body, arguments, scope)
        anchors = sorted({anchor.digest: anchor for anchor in scope.anchors}.items())
        parts = [Node(label, returned, terminator), scope.last_effect, *(node for _, node in anchors)]
        has_effect = scope.last_effect is not start or label.has_effect
        return Node(_marker(REGION, depth=depth, arguments=",".join(types)), parts, terminator, has_effect)

    def _manual_region(
        self, frame: _Evaluation, step: NodeId, crossings: Crossings, inputs: Sequence[Node], scope: _Gathered
    ) -> Task:
        """Add a manual region. The order of its values must not count, since GSPMD marks each by itself."""
        op, [body] = frame.flow._ops[step], frame.flow.regions[step]

        def crossed(labels: Sequence[Label], nodes: Sequence[Node]) -> list[Node]:
            return [Node(label, [node], op, depth=scope.depth) for label, node in zip(labels, nodes)]

        inner = _Gathered(scope.depth + 1, scope.last_effect, scope.anchors)
        returned = yield self._steps(frame, body, crossed(crossings.inputs, inputs), inner)
        if inner.last_effect is not scope.last_effect:
            [scope.last_effect] = crossed([crossings.effects], [inner.last_effect])
        return crossed(crossings.outputs, returned)

    def _steps(self, frame: _Evaluation, body: Body, arguments: Sequence[Node], scope: _Gathered) -> Task:
        flow, labels, values = frame
        value_of = values.__getitem__
        values[body.arguments.start : body.arguments.stop] = arguments
        for step in body.nodes[:-1]:
            label, op = labels[step], flow._ops[step]
            results, regions = flow.results[step], flow.regions[step]
            inputs = list(map(value_of, flow.operands[step]))
            if label.is_ordinary and not regions:
                values[results.start] = Node(label, inputs, op, False, scope.depth if inputs else 0)
                continue
            # An anchor has no users, and yet tells the partitioner something.
            is_anchor = label.name == "sdy.sharding_group" or (
                label.name is CONSTRAINT and not is_used(op.result)
            )
            has_effect = label.has_effect and not is_anchor
            if label.symbols and self.inlines_calls and self.is_plain_call(label):
                callee = _Evaluation.of(self.listing(label.symbols[0]))
                returned = yield self._steps(callee, callee.flow.body, inputs, scope)
                values[results.start : results.stop] = returned
                continue
            if label.symbols or regions:
                if label.crossings:
                    crossed = yield self._manual_region(frame, step, label.crossings, inputs, scope)
                    values[results.start : results.stop] = crossed
                    continue
                for symbol in label.symbols:
                    inputs.append((yield self._function(symbol)))
                for region in regions:
                    inputs.append((yield self._region(frame, region, scope.depth + 1)))
                has_effect |= any(part.has_effect for part in inputs[len(flow.operands[step]) :])
            if has_effect:
                inputs.append(scope.last_effect)
            # A constant is the same wherever it stands: exporters hoist them and sink them freely.
            node = _unpacked(label, inputs) or Node(label, inputs, op, False, scope.depth if inputs else 0)
            if has_effect:
                scope.last_effect = node
            elif is_anchor:
                scope.anchors.append(node)
            if len(results) == 1:
                values[results.start] = node
            else:
                for index, number in enumerate(results):
                    values[number] = Node(_marker(PROJECTION, index=index), [node], op)
        return [values[number] for number in flow.operands[body.nodes[-1]]]


def _unpacked(label: Label, inputs: Sequence[Node]) -> Node | None:
    """Return the element of a tuple that was just made, as torch_xla's functions return their results."""
    if label.name != "stablehlo.get_tuple_element" or len(label.fields) != 1:
        return None
    [source] = inputs
    if source.label.name != "stablehlo.tuple" or source.label.fields:
        return None
    return source.inputs[int(label.fields["@index"].value.value)]
