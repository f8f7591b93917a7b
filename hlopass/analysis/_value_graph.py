"""The values that a module's entry computes, as one graph that goes on into calls, loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._dataflow import NO_VALUE, Body, Dataflow, NodeId, ValueId
from hlopass.analysis._search import reachable
from hlopass.analysis._traits import Trait, ops_with
from hlopass.ir import PALLAS_TARGET, Module, Op, Value

CALLS = ("func.call", "stablehlo.composite")
_ENCLOSING = ("sdy.manual_computation", "sdy.named_computation", "stablehlo.case", "stablehlo.if")
_STRUCTURAL = frozenset([*CALLS, *_ENCLOSING, "stablehlo.optimization_barrier", "stablehlo.while"])
# A call beyond these limits counts as one op.
_DEEPEST_CALL, _MOST_VALUES = 64, 2_000_000


class Frame(NamedTuple):
    """One call of a function. Its values have the numbers of its `Dataflow`, plus `start`."""

    flow: Dataflow
    start: int
    calls: tuple[Op, ...] = ()
    """The calls that lead to it, outermost first."""

    def numbers(self, values: Iterable[ValueId]) -> list[ValueId]:
        """Return the graph's numbers for values of the frame's `Dataflow`."""
        return [ValueId(self.start + value) for value in values]


class Site(NamedTuple):
    """An op in one call of its function."""

    frame: Frame
    node: NodeId

    @property
    def op(self) -> Op:
        return self.frame.flow.ops[self.node]

    @property
    def name(self) -> str:
        return self.frame.flow.names[self.node]

    @property
    def operands(self) -> list[ValueId]:
        return self.frame.numbers(self.frame.flow.operands[self.node])

    @property
    def results(self) -> list[ValueId]:
        return self.frame.numbers(self.frame.flow.results[self.node])


def results_of(sites: Iterable[Site]) -> list[ValueId]:
    return [result for site in sites for result in site.results]


class Inside(NamedTuple):
    """The body of a call or of a region, in its frame."""

    frame: Frame
    body: Body
    matmuls: list[Site]
    """Those in the body, at any depth."""


class ValueGraph(Analysis):
    """Which values each value comes from. The entry's keep the numbers that they have in its `Dataflow`.

    Each call has values of its own, so a helper that many parts of a model share does not join them.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.sources: list[Sequence[ValueId]] = []
        """For each value, those that it is computed or passed on from."""
        self.passed_on: list[tuple[ValueId, ValueId]] = []
        """Each pair of values that are one, on the two sides of a call, a region or a barrier."""
        self.matmuls: list[Site] = []
        """The matmuls, convolutions and Pallas kernels, in the order in which they first run."""
        self.bodies: list[tuple[Frame, Body]] = []
        self.inside: dict[tuple[int, NodeId], Inside] = {}
        """By the `start` of a frame and a node, the body of a call or a region that holds a matmul."""
        self._frames: dict[Op, Frame] = {}
        self.entry = self._frame(Dataflow.of(module.main), ())
        self._add(self.entry, self.entry.flow.body)

    def number_of(self, value: Value) -> ValueId:
        """Return a value's number in the first call of its function, or `NO_VALUE` if none runs."""
        if (number := self.entry.flow.number_of(value)) is not None:
            return number
        frame = self._frames.get(value.region.op.function)
        number = frame and frame.flow.number_of(value)
        return NO_VALUE if frame is None or number is None else ValueId(frame.start + number)

    def producer(self, number: ValueId) -> Site | None:
        frame = self._frame_of[number]
        node = frame.flow.producers[number - frame.start]
        return None if node == Dataflow.ARGUMENT else Site(frame, node)

    def value(self, number: ValueId) -> Value:
        frame = self._frame_of[number]
        return frame.flow.value_of(ValueId(number - frame.start))

    def after(self, values: Iterable[ValueId], known: set[ValueId] | None = None) -> set[ValueId]:
        """Return these values and all that depend on them. They are added to `known`, if that is given."""
        return reachable(values, self.targets.__getitem__, known)

    def before(self, values: Iterable[ValueId]) -> set[ValueId]:
        """Return these values and all that they depend on."""
        return reachable(values, self.sources.__getitem__)

    @cached_property
    def targets(self) -> list[list[ValueId]]:
        targets: list[list[ValueId]] = [[] for _ in self.sources]
        for value, sources in enumerate(self.sources):
            for source in sources:
                targets[source].append(ValueId(value))
        return targets

    @cached_property
    def origins(self) -> dict[ValueId, ValueId]:
        """For each value that is passed on, the one that it is outside a call, a region or a barrier."""
        return {target: source for source, target in reversed(self.passed_on)}

    @cached_property
    def _frame_of(self) -> list[Frame]:
        frames = {frame.start: frame for frame, _ in self.bodies}
        return [frame for _, frame in sorted(frames.items()) for _ in frame.flow.producers]

    def _frame(self, flow: Dataflow, calls: tuple[Op, ...]) -> Frame:
        frame = Frame(flow, len(self.sources), calls)
        self.sources += [()] * len(flow.producers)
        self._frames.setdefault(flow.function, frame)
        return frame

    def _add(self, frame: Frame, body: Body) -> None:
        flow, start, matmuls = frame.flow, frame.start, ops_with(Trait.MATMUL)
        self.bodies.append((frame, body))
        for node in body.nodes[:-1]:
            name = flow.names[node]
            if name in _STRUCTURAL and self._enter(Site(frame, node)):
                continue
            sources = frame.numbers(flow.inputs[node]) if start else flow.inputs[node]
            for result in flow.results[node]:
                self.sources[start + result] = sources
            if name in matmuls or (
                name == "stablehlo.custom_call" and flow.ops[node].target == PALLAS_TARGET
            ):
                self.matmuls.append(Site(frame, node))

    def _enter(self, site: Site) -> bool:
        """Add the ops inside an op, and return whether that was possible."""
        frame, regions = site.frame, site.frame.flow.regions[site.node]
        if site.name == "stablehlo.optimization_barrier":
            self._pass_on(site.operands, site.results)
            return True
        if site.name in CALLS:
            callee = site.op.callee
            is_too_much = len(frame.calls) >= _DEEPEST_CALL or len(self.sources) > _MOST_VALUES
            if callee is None or not callee.has_body or is_too_much:
                return False
            frame = self._frame(Dataflow.of(callee), (*frame.calls, site.op))
            regions = (frame.flow.body,)
        for body in regions[1:] if site.name == "stablehlo.while" else regions:
            arguments, count = frame.numbers(body.arguments), len(self.matmuls)
            returned = Site(frame, body.nodes[-1]).operands
            self._pass_on(site.operands, arguments)
            self._add(frame, body)
            if site.name == "stablehlo.while":
                self._pass_on(arguments, site.results)
                self._pass_on(returned, arguments)
            else:
                self._pass_on(returned, site.results)
            if len(self.matmuls) > count:
                self.inside[site.frame.start, site.node] = Inside(frame, body, self.matmuls[count:])
        return True

    def _pass_on(self, sources: Iterable[ValueId], targets: Iterable[ValueId]) -> None:
        for source, target in zip(sources, targets):
            self.sources[target] = [*self.sources[target], source]
            self.passed_on.append((source, target))
