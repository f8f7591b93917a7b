"""What matters of a step for its shardings. Equal layers add only to the counts."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from hlopass.analysis import Costs, Dimension, Dimensions, Phase, Role, Step, Trait, ops_with, trip_count
from hlopass.ir import Module, Op, Port, Value, has_dtype
from hlopass.rewrite import erase_unused_functions, inline

_RAGGED_DOT = "chlo.ragged_dot"


class Kind(enum.Enum):
    """A class of dimensions that are sharded alike."""

    BATCH = enum.auto()
    TOKENS = enum.auto()
    """The data has it, and it goes through the layers."""
    INNER = enum.auto()
    """A weight has it and it stays within a layer, as with heads, hidden units and the vocabulary."""
    EXPERTS = enum.auto()
    OTHER = enum.auto()
    """Any other dimension of a weight that a matmul or a lookup reads."""


class Extent(NamedTuple):
    """A dimension of a value, as far as sharding goes."""

    kind: Kind | None
    parts: int
    """A number of devices can share the dimension if it divides this."""


class Argument(NamedTuple):
    role: Role
    dims: tuple[Extent, ...]
    bytes: int


class Activation(NamedTuple):
    bytes: int
    dims: tuple[Extent, ...]


class Matmul(NamedTuple):
    flops: int
    dtype: str
    result: Activation
    smallest_bytes: int
    summed: tuple[Extent, ...]
    is_forward: bool
    relates_tokens: bool
    """Whether both operands and the result have the tokens, as in attention."""
    flattens_tokens: bool
    """Whether one dimension joins the batch and the tokens."""
    routes_tokens: bool
    """Whether its rows are the tokens of all examples, sorted by their experts."""


class Outline:
    """A step's `arguments`, its `matmuls` and the activations `between_layers`, with their whole `Costs`."""

    def __init__(self, module: Module) -> None:
        probe = _opened(module)
        step = self._step = Step.of(probe)
        self._dimensions = Dimensions.of(probe)
        ports = [port for port in probe.main.inputs if has_dtype(port.type)]
        data, weights = (
            [port.value for port in ports if step.role(port) is role] for role in (Role.DATA, Role.WEIGHT)
        )
        matmuls = [op for op in probe.find(*ops_with(Trait.MATMUL)) if has_dtype(op.results[0].type)]
        self.is_training, self.batch = step.is_training, step.batch.size if step.batch else 1
        self._kinds = self._kinds_of(data, weights, [*matmuls, *probe.find("stablehlo.gather")])
        self.arguments = {port.index: self._argument(port.value, step.role(port)) for port in ports}
        self.state = Counter(held for held in self.arguments.values() if held.role is not Role.DATA)
        """The arguments that are no data, each with the number of its equals."""
        self.matmuls, self.between_layers = Counter[Matmul](), Counter[Activation]()
        for op in matmuls:
            self.matmuls[self._matmul(op)] += _runs_within(op)
        for layer in step.layers:
            self.between_layers[self._activation(layer.output)] += _runs_within(layer.output.region.op)
        self.input_classes, self.output_classes = map(self._classes, (probe.main.inputs, probe.main.outputs))

    def _classes(self, ports: Iterable[Port]) -> dict[int, Hashable]:
        """Return a class for each port. A weight is in one class with its state and its new value."""
        return {port.index: tuple(self._dimensions[port.value]) for port in ports if has_dtype(port.type)}

    def _leaves(self, values: Iterable[Value]) -> set[Dimension]:
        return {leaf for value in values for leaf in self._dimensions.parts(value)}

    def _kinds_of(self, data: list[Value], weights: list[Value], readers: list[Op]) -> dict[Dimension, Kind]:
        step = self._step
        passed_on = Counter(leaf for layer in step.layers for leaf in self._leaves([layer.output]))
        # The first layer may seem to end early, since what comes straight from the data is no activation yet.
        through = {leaf for leaf, count in passed_on.items() if count >= min(2, len(step.layers))}
        read = [value for op in readers for value in op.operands[:2] if not step.depends_on(value, Role.DATA)]
        read = read if data or readers else weights  # An update by itself may split a weight anywhere.
        kinds = dict.fromkeys(self._leaves(read) & self._leaves(weights), Kind.OTHER)
        for dim in (dim for value in weights for dim in self._dimensions[value]) if through else ():
            # Of heads and their features, only the heads can be computed apart.
            kinds |= {leaf: Kind.INNER for leaf in dim[:-1] or dim if leaf in kinds and leaf not in through}
        tables = (op.operands[1] for op in readers if op.name == _RAGGED_DOT)
        counts = {table.shape[0] for table in tables if len(table.shape) == 3}
        for value in weights:
            if len(value.shape) == 3 and value.shape[0] in counts:
                kinds |= dict.fromkeys(self._dimensions[value][0], Kind.EXPERTS)
        kinds |= dict.fromkeys(self._leaves(data) & through - kinds.keys(), Kind.TOKENS)
        return kinds | ({step.batch: Kind.BATCH} if step.batch else {})

    def _argument(self, value: Value, role: Role) -> Argument:
        def extent(dim: tuple[Dimension, ...]) -> Extent:
            kind = self._kinds.get(dim[0]) if dim else None
            counted = (leaf for leaf in dim if kind is not Kind.INNER or self._kinds.get(leaf) is kind)
            return Extent(kind, math.prod(leaf.size for leaf in counted))

        return Argument(role, tuple(map(extent, self._dimensions[value])), Costs.whole_bytes(value))

    def _activation(self, value: Value) -> Activation:
        return Activation(Costs.whole_bytes(value), self._extents(self._leaves([value])))

    def _matmul(self, op: Op) -> Matmul:
        values, result = (*op.operands[:2], op.results[0]), op.results[0]
        summed = self._leaves(values[:1]) & self._leaves(values[1:2]) - self._leaves([result])
        joined = (set(map(self._kinds.get, dim)) for value in values for dim in self._dimensions[value])
        kinds = (map(self._kinds.get, self._dimensions.parts(value)) for value in values)
        return Matmul(
            Costs.flops(op),
            values[0].dtype.name,
            self._activation(result),
            min(map(Costs.whole_bytes, values)),
            self._extents(summed),
            is_forward=self._step.phase(op) is Phase.FORWARD,
            relates_tokens=all(Kind.TOKENS in own for own in kinds),
            flattens_tokens=any(own >= {Kind.BATCH, Kind.TOKENS} for own in joined),
            routes_tokens=op.name == _RAGGED_DOT,
        )

    def _extents(self, dims: set[Dimension]) -> tuple[Extent, ...]:
        sizes = (math.prod(leaf.size for leaf in dims if self._kinds.get(leaf) is kind) for kind in Kind)
        return tuple(Extent(kind, size) for kind, size in zip(Kind, sizes) if size > 1)


def _runs_within(op: Op) -> int:
    """Multiply the trip counts of the op and of the loops around it. One that is not known counts as 1."""
    own = (op.name == "stablehlo.while" and trip_count(op)) or 1
    return own * (_runs_within(op.parent) if op.parent else 1)


def _opened(module: Module) -> Module:
    """Return a copy without calls and composites, with each matmul written as often as it is called."""
    probe = module.copy()
    while calls := probe.main.find("func.call", "stablehlo.composite"):
        for call in calls:
            inline(call)
    erase_unused_functions(probe)
    return probe
