"""The canonical form: a Merkle graph of what a function computes.

A node's digest covers its label and its inputs' digests, so names, the order of independent ops, dead code
and sharing leave no trace. Effects are threaded through as an input, which keeps their number and order.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import Any

from hlopass.hashing._labels import Crossings, Label, Labels, text_field
from hlopass.hashing._steps import Body, Listing, Step
from hlopass.ir import Function

FUNCTION, REGION, ARGUMENT, PROJECTION, START = "function", "region", "argument", "result", "start"


class Node:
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
        data = b"".join([label.digest, *[each.digest for each in inputs]])
        self.digest: bytes = sha256(data + depth.to_bytes(4, "little") if depth else data).digest()


@lru_cache(maxsize=4096)
def _marker(name: str, **numbers: int | str) -> Label:
    return Label(name, {key: text_field(number) for key, number in numbers.items()})


@dataclass
class _Scope:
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


class GraphBuilder:
    def __init__(self, functions: Iterable[Function], labels: Labels) -> None:
        self.inlines_calls = False
        self._functions = {function.symbol: function for function in functions}
        self._labels = labels
        self._listings: dict[str, Listing] = {}
        self._nodes: dict[str, Node] = {}

    def function(self, symbol: str) -> Node:
        node: Node = _run(self._function(symbol))
        return node

    def listing(self, symbol: str) -> Listing:
        if symbol not in self._listings:
            self._listings[symbol] = Listing(self._functions[symbol], self._labels)
        return self._listings[symbol]

    def is_plain_call(self, step: Step) -> bool:
        label = step.label
        return (
            label.name == "func.call" and len(label.fields) == 1 and self.listing(label.symbols[0]).is_plain
        )

    def _function(self, symbol: str) -> Task:
        if symbol not in self._nodes:
            listing = self.listing(symbol)
            function = listing.function
            parts = [Node(label, (), port) for label, port in zip(listing.ports, function.ports)]
            if listing.body is None:  # Only its name says what a declaration does.
                parts.append(Node(_marker("declaration", symbol=symbol), (), function, has_effect=True))
            else:
                parts.append((yield self._region(listing.body, [None] * listing.value_count, 0)))
            fields = {**listing.label.fields, "arguments": text_field(len(function.type.inputs))}
            self._nodes[symbol] = Node(Label(FUNCTION, fields), parts, function, parts[-1].has_effect)
        return self._nodes[symbol]

    def _region(self, body: Body, values: list[Any], depth: int) -> Task:
        # The depth tells a region's own arguments from those that it captures.
        arguments = [
            Node(_marker(ARGUMENT, depth=depth, index=index, type=str(type)), ())
            for index, type in enumerate(body.argument_types)
        ]
        start = Node(_marker(START, depth=depth), ())
        scope = _Scope(depth, start)
        returned = yield self._steps(body, values, arguments, scope)
        terminator = body.steps[-1]
        anchors = sorted({anchor.digest: anchor for anchor in scope.anchors}.items())
        parts = [
            Node(terminator.label, returned, terminator.op),
            scope.last_effect,
            *(node for _, node in anchors),
        ]
        label = _marker(REGION, depth=depth, arguments=",".join(map(str, body.argument_types)))
        return Node(
            label, parts, terminator.op, scope.last_effect is not start or terminator.label.has_effect
        )

    def _manual_region(
        self, step: Step, crossings: Crossings, values: list[Any], inputs: Sequence[Node], scope: _Scope
    ) -> Task:
        """GSPMD marks each value by itself, so the order of a region's inputs and results must not count."""

        def crossed(labels: Sequence[Label], nodes: Sequence[Node]) -> list[Node]:
            return [Node(label, [node], step.op, depth=scope.depth) for label, node in zip(labels, nodes)]

        inner = _Scope(scope.depth + 1, scope.last_effect, scope.anchors)
        returned = yield self._steps(step.regions[0], values, crossed(crossings.inputs, inputs), inner)
        if inner.last_effect is not scope.last_effect:
            [scope.last_effect] = crossed([crossings.effects], [inner.last_effect])
        return crossed(crossings.outputs, returned)

    def _steps(self, body: Body, values: list[Any], arguments: Sequence[Node], scope: _Scope) -> Task:
        values[body.first_argument : body.first_argument + len(arguments)] = arguments
        for step in body.steps[:-1]:
            label = step.label
            inputs = [values[number] for number in step.operands]
            has_effect = label.has_effect and not step.is_anchor
            if label.symbols and self.inlines_calls and self.is_plain_call(step):
                callee = self.listing(label.symbols[0])
                assert callee.body is not None
                results = yield self._steps(callee.body, [None] * callee.value_count, inputs, scope)
                values[step.first_result : step.first_result + len(results)] = results
                continue
            if label.symbols or step.regions:
                if label.crossings:
                    results = yield self._manual_region(step, label.crossings, values, inputs, scope)
                    values[step.first_result : step.first_result + len(results)] = results
                    continue
                for symbol in label.symbols:
                    inputs.append((yield self._function(symbol)))
                for region in step.regions:
                    inputs.append((yield self._region(region, values, scope.depth + 1)))
                has_effect |= any(part.has_effect for part in inputs[len(step.operands) :])
            if has_effect:
                inputs.append(scope.last_effect)
            # A constant is the same wherever it stands: exporters hoist them and sink them freely.
            depth = scope.depth if inputs else 0
            node = _unpacked(label, inputs) or Node(label, inputs, step.op, False, depth)
            if has_effect:
                scope.last_effect = node
            elif step.is_anchor:
                scope.anchors.append(node)
            if len(label.types) == 1:
                values[step.first_result] = node
            else:
                for index in range(len(label.types)):
                    values[step.first_result + index] = Node(
                        _marker(PROJECTION, index=index), [node], step.op
                    )
        return [values[number] for number in body.steps[-1].operands]


def _unpacked(label: Label, inputs: Sequence[Node]) -> Node | None:
    """An element of a tuple that was just made, as torch_xla's functions return their results."""
    if label.name != "stablehlo.get_tuple_element" or len(label.fields) != 1:
        return None
    [source] = inputs
    if source.label.name != "stablehlo.tuple" or source.label.fields:
        return None
    return source.inputs[int(label.fields["@index"].value.value)]
