"""Tells a model's weights from its data and its optimizer's state, by how the program uses them."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._dataflow import Dataflow
from hlopass.ir import PALLAS_TARGET, Module, Op, Port, Value, dtype_name_of, has_dtype, is_static, shape_of

_MATMULS = ("stablehlo.convolution", "stablehlo.dot", "stablehlo.dot_general")
_WEIGHT_NAME = re.compile(r"weight|bias|param|kernel", re.IGNORECASE)


class Role(enum.StrEnum):
    DATA = "data"
    WEIGHT = "weight"
    OPTIMIZER_STATE = "optimizer state"
    OTHER = "other"


class Roles(Analysis):
    """`roles[port]` is the role of an argument of the entry. It is a judgement, so no result may depend on
    it.

    - Optimizer state is updated, is shaped as a weight, and reaches no matmul.
    - Data is an array of integers, or what a matmul first reads as its left operand.
    - Any other array is a weight, and so is one that is donated or is named as a weight.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._flows = {each.symbol: Dataflow.of(each) for each in module.functions if each.has_body}
        sizes = (len(flow.producers) for flow in self._flows.values())
        # The values of all functions are numbered in one sequence.
        *starts, count = itertools.accumulate(sizes, initial=0)
        self._starts = dict(zip(self._flows, starts))
        self._sources: list[list[int]] = [[] for _ in range(count)]
        self._is_reworked = [False] * count
        self._matmul_operands: list[list[int]] = []
        for symbol, flow in self._flows.items():
            self._link(flow, self._starts[symbol])
        self._before_matmul = _reached(itertools.chain(*self._matmul_operands), self._sources)
        self._ports = module.main.inputs
        with module.main.batch():  # So that each port's attributes are fetched once.
            self._roles = self._judge()
        self._nearest: dict[tuple[int, ...] | None, dict[int, int]] = {}

    def __getitem__(self, port: Port) -> Role:
        return self._roles[port.index]

    def depends_on_data(self, value: Value) -> bool:
        return self._number(value) in self._after_data

    def feeds_a_matmul(self, value: Value) -> bool:
        """Whether a matmul, a convolution or a Pallas kernel depends on the value."""
        return self._number(value) in self._before_matmul

    def nearest_weight(self, value: Value, among: Iterable[Port] | None = None) -> Port | None:
        """Return the weight, or the one of `among`, that is the fewest ops away, upstream or downstream."""
        start = self._starts[self.module.main.symbol]
        chosen = None if among is None else tuple(start + port.index for port in among)
        if chosen not in self._nearest:
            self._nearest[chosen] = _reached(chosen or self._arguments(Role.WEIGHT), self._neighbours)
        found = self._nearest[chosen].get(self._number(value))
        return None if found is None else self._ports[found - start]

    def _link(self, flow: Dataflow, start: int) -> None:
        def link(
            sources: Iterable[int],
            targets: Iterable[int],
            source_start: int = start,
            target_start: int = start,
        ) -> None:
            for source, target in zip(sources, targets):
                self._sources[target_start + target].append(source_start + source)

        nodes = zip(flow.ops, flow.names, flow.operands, flow.results, flow.regions)
        for op, name, operands, results, bodies in nodes:
            if name == "func.call" and (callee := self._flows.get(symbol := str(op.target))):
                link(operands, callee.body.arguments, target_start=self._starts[symbol])
                link(callee.operands[callee.body.nodes[-1]], results, source_start=self._starts[symbol])
            elif name == "stablehlo.while":
                for sources in (operands, flow.operands[bodies[1].nodes[-1]]):
                    link(sources, bodies[1].arguments)
                link(bodies[1].arguments, results)
            elif name in ("sdy.manual_computation", "stablehlo.case", "stablehlo.if"):
                for body in bodies:
                    link(operands, body.arguments)
                    link(flow.operands[body.nodes[-1]], results)
            elif name == "stablehlo.optimization_barrier":
                link(operands, results)
            else:
                is_matmul = name in _MATMULS or (
                    name == "stablehlo.custom_call" and op.target == PALLAS_TARGET
                )
                sources = [start + each for each in operands] if start else operands
                self._matmul_operands += [sources] * is_matmul
                is_reworked = is_matmul or name == "stablehlo.gather" or _repeats(op, name)
                for result in results:
                    self._sources[start + result] += sources
                    self._is_reworked[start + result] = is_reworked

    def _judge(self) -> list[Role]:
        start, sides = self._starts.get(self.module.main.symbol, 0), self._first_sides()
        returned = set(map(str, self.module.main.type.results))
        used = {str(_shape(port)) for port in self._ports if start + port.index in self._before_matmul}

        def role(port: Port) -> Role:
            if not has_dtype(port.type):
                return Role.OTHER
            is_float, shape = "float" in dtype_name_of(port.type), _shape(port)
            is_updated = port.is_donated or (is_float and str(port.type) in returned)
            if (
                start + port.index not in self._before_matmul
                and used
                and is_updated
                and (not shape or str(shape) in used)
            ):
                return Role.OPTIMIZER_STATE
            if not shape:
                return Role.OTHER
            if _looks_like_a_weight(port):
                return Role.WEIGHT
            return (
                Role.DATA if not is_float or not used or sides.get(start + port.index) == 0 else Role.WEIGHT
            )

        return list(map(role, self._ports))

    def _first_sides(self) -> dict[int, int]:
        """For each value, say which operand it is of the first matmul that reads it whole."""
        sides: dict[int, int] = {}
        for operands in self._matmul_operands:
            for side, operand in enumerate(operands):
                pending = [operand]
                while pending:
                    if (value := pending.pop()) not in sides:
                        sides[value] = side
                        pending += [] if self._is_reworked[value] else self._sources[value]
        return sides

    def _number(self, value: Value) -> int:
        symbol = value.region.op.function.symbol
        number = self._flows[symbol].number_of(value)
        return -1 if number is None else self._starts[symbol] + number

    def _arguments(self, role: Role) -> list[int]:
        start = self._starts[self.module.main.symbol]
        return [start + index for index, each in enumerate(self._roles) if each is role]

    @cached_property
    def _targets(self) -> list[list[int]]:
        targets: list[list[int]] = [[] for _ in self._sources]
        for value, sources in enumerate(self._sources):
            for source in sources:
                targets[source].append(value)
        return targets

    @cached_property
    def _after_data(self) -> dict[int, int]:
        return _reached(self._arguments(Role.DATA), self._targets)

    @cached_property
    def _neighbours(self) -> list[list[int]]:
        """A constant is shared by all layers, so no path leads on from one."""
        neighbours = [
            [*sources, *targets] if sources else [] for sources, targets in zip(self._sources, self._targets)
        ]
        for weight in self._arguments(Role.WEIGHT):
            neighbours[weight] = self._targets[weight]
        return neighbours


def is_data(port: Port) -> bool:
    """Say whether an argument's role is that of data.

    Most show it themselves, which saves reading the ops.
    """
    if not has_dtype(port.type) or not _shape(port) or _looks_like_a_weight(port):
        return False
    is_plain_integer = "float" not in dtype_name_of(port.type) and not port.is_donated
    return is_plain_integer or Roles.of(port.function.module)[port] is Role.DATA


def _looks_like_a_weight(port: Port) -> bool:
    is_updated = port.is_donated and "float" in dtype_name_of(port.type)
    return is_updated or _WEIGHT_NAME.search(port.name or "") is not None


def _reached(starts: Iterable[int], edges: Sequence[Sequence[int]]) -> dict[int, int]:
    """Return each value that the edges lead to, with the start that is nearest to it."""
    origins = {start: start for start in starts}
    pending = deque(origins)
    while pending:
        value = pending.popleft()
        for other in edges[value]:
            if other not in origins:
                origins[other] = origins[value]
                pending.append(other)
    return origins


def _repeats(op: Op, name: str) -> bool:
    if name != "stablehlo.broadcast_in_dim":
        return False
    return math.prod(op.raw.operands[0].type.shape) != math.prod(op.raw.result.type.shape)


def _shape(port: Port) -> tuple[int, ...]:
    return shape_of(port.type) if is_static(port.type) else ()
