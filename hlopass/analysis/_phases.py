"""Tells the forward pass of a step from its backward pass and its update."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from functools import cached_property

from hlopass.analysis._dataflow import ValueId
from hlopass.analysis._roles import Role, Roles
from hlopass.analysis._search import reachable
from hlopass.analysis._traits import Trait, ops_with, result_dimensions
from hlopass.analysis._value_graph import Site, ValueGraph, results_of
from hlopass.errors import unknown_name
from hlopass.ir import (
    PHASE,
    ROLE,
    ConvolutionDimensions,
    DotSide,
    Op,
    dtype_name_of,
    has_dtype,
    location_name,
)
from hlopass.sharding import is_constraint

# JAX wraps the scopes of a derivative. In files from older releases, an op's name ends with its phase.
_IN_A_NAME = re.compile(r" \((forward|backward|update)\)$|\b(transpose)\(jvp\(|\b(jvp)\(")
_PASSING_ON = ("stablehlo.convert", "stablehlo.reshape", "stablehlo.reverse", "stablehlo.transpose")


class Phase(enum.StrEnum):
    """The part of a training step that an op belongs to: `FORWARD`, `BACKWARD` or the weights' `UPDATE`."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


def phase_in_location(op: Op) -> Phase | None:
    """Return the phase that an op's location names, if it names one."""
    name = location_name(op.raw.location) or ""
    found = _IN_A_NAME.search(op.scope if name.endswith(":") else name)  # JAX may put the primitive in front.
    if found is None:
        return None
    return Phase(found[1]) if found[1] else Phase.BACKWARD if found[2] else Phase.FORWARD


def _phase_in_attribute(op: Op) -> Phase | None:
    """Return the phase that is written on an op, or else on the nearest op around it that has one."""
    name = op.attributes.get(PHASE)
    if name is None:
        return _phase_in_attribute(op.parent) if op.parent and op.parent.name != "func.func" else None
    if name not in list(Phase):
        raise op.error(unknown_name("phase", str(name), Phase).message)
    return Phase(name)


class Phases:
    """The phase of each op: the given one, or else a guess. Values are numbers of the `ValueGraph`."""

    def __init__(self, graph: ValueGraph, roles: Roles) -> None:
        self._graph, self.after_data = graph, roles.after_data
        self.after_weights = graph.after(roles.arguments(Role.WEIGHT))
        # Once attributes are there, a module must give the same answers with and without its locations.
        self._reads_locations = not any(
            _phase_in_attribute(op) for site in graph.matmuls for op in (*site.frame.calls, site.op)
        )
        self.weights: dict[ValueId, ValueId] = {}
        """By the result of each matmul of a weight, that weight as it is stored."""
        forward, self.backward_matmuls = self._matmuls_of_weights()
        self.after_backward = graph.after(results_of(self.backward_matmuls))
        """The values that depend on a gradient, but for those of the loss and of the last layer's weight."""
        self.forward_matmuls = [site for site in forward if self.after_backward.isdisjoint(site.results)]

    def _matmuls_of_weights(self) -> tuple[list[Site], list[Site]]:
        """Return those of the forward pass and those of the backward pass.

        Where no phase is given, a backward one sums over other dimensions of its weight than the first did.
        """
        first_uses: dict[ValueId, frozenset[int]] = {}
        found: tuple[list[Site], list[Site]] = ([], [])
        for site in (matmul for matmul in self._graph.matmuls if matmul.name in ops_with(Trait.MATMUL)):
            operands = site.operands[:2]
            sides = [side for side in (0, 1) if operands[side] not in self.after_data]
            if len(sides) == 1 and operands[sides[0]] in self.after_weights:
                weight, summed = self.as_stored(operands[sides[0]], _summed_dimensions(site.op, sides[0]))
                self.weights[site.results[0]] = weight
                is_backward = first_uses.setdefault(weight, summed) != summed
                if given := self._given([*site.frame.calls, site.op]):
                    is_backward = given is not Phase.FORWARD
                found[is_backward].append(site)
        return found

    def as_stored(self, value: ValueId, dims: Iterable[int] = ()) -> tuple[ValueId, frozenset[int]]:
        """Follow dimensions back to the weight, or to the stack that a loop takes it from."""
        graph, dims = self._graph, list(dims)
        while True:
            site = graph.producer(value)
            if value in graph.origins:
                value = graph.origins[value]
            elif site and site.name == "stablehlo.dynamic_slice":
                value = site.operands[0]
            elif site and _passes_on(site) and (places := result_dimensions(site.op)) is not None:
                value, dims = site.operands[0], [places.index(dim) for dim in dims if dim in places]
            else:
                return value, frozenset(dims)

    def _given(self, ops: Iterable[Op]) -> Phase | None:
        """Return the first phase given for an op's calls or itself. A function may serve several phases."""
        for op in ops:
            if phase := _phase_in_attribute(op) or (self._reads_locations and phase_in_location(op)):
                return phase
        return None

    def of(self, op: Op) -> Phase:
        """Return the phase of an op."""
        numbers = list(map(self._graph.number_of, op.results))
        site = self._graph.producer(numbers[0]) if numbers and numbers[0] >= 0 else None
        if given := self._given([*site.frame.calls, op] if site else [op]):
            return given
        if not self.backward_matmuls:
            return Phase.FORWARD
        forward, backward = self._partition
        # A barrier that ties a layer's inputs to its gradient has results in both passes.
        is_only_late = forward.isdisjoint(numbers) or not self.after_backward.isdisjoint(numbers)
        if is_only_late and not backward.isdisjoint(numbers):
            return Phase.BACKWARD
        is_metric = self.after_backward.isdisjoint(numbers) and not self.after_data.isdisjoint(numbers)
        is_forward = not forward.isdisjoint(numbers) or (
            is_metric and self._after_gradients.isdisjoint(numbers)
        )
        return Phase.FORWARD if is_forward else Phase.UPDATE

    @cached_property
    def loss(self) -> ValueId | None:
        """The result that is marked as the loss, or else the first float that depends on data and weights."""
        main, entry = self._graph.module.main, self._graph.entry
        results = list(zip(main.outputs, Site(entry, entry.flow.body.nodes[-1]).operands))
        with main.batch():
            if given := [number for port, number in results if port.attributes.get(ROLE) == "loss"]:
                return given[0]
        if not self.backward_matmuls:
            return None
        for port, number in results:
            is_scalar = has_dtype(port.type) and not port.type.shape and "float" in dtype_name_of(port.type)
            is_activation = number in self.after_data and number in self.after_weights
            if is_scalar and is_activation and number not in self.after_backward:
                return number
        return None

    @cached_property
    def _partition(self) -> tuple[set[ValueId], set[ValueId]]:
        """Return the forward values and the backward ones."""
        graph = self._graph
        forward = graph.before(results_of(self.forward_matmuls) + ([] if self.loss is None else [self.loss]))
        chain = graph.before(results_of(self.backward_matmuls)) - forward

        def readers(value: ValueId) -> Iterable[ValueId]:
            """Return what reads a gradient. A weight's is complete once it is summed over the batch."""
            site = graph.producer(value)
            is_complete = value not in chain and site and site.name in ops_with(Trait.SUMMARIZING)
            return () if is_complete else set(graph.targets[value]) - forward - chain

        backward = chain | reachable(chain & self.after_data, readers)
        return forward, graph.before(backward) - forward

    @cached_property
    def _after_gradients(self) -> set[ValueId]:
        return self._graph.after(self._partition[1] & self.after_data)


def _passes_on(site: Site) -> bool:
    return site.name in _PASSING_ON or is_constraint(site.op)


def _summed_dimensions(matmul: Op, side: int) -> Iterable[int]:
    if matmul.name == "stablehlo.dot_general":
        return DotSide.both(matmul)[side].summed
    if matmul.name == "stablehlo.convolution":
        numbers = matmul.dimensions
        assert isinstance(numbers, ConvolutionDimensions)
        return [numbers.kernel_input_feature_dimension if side else numbers.input_feature_dimension]
    return [len(matmul.operand_types[side].shape) - 1 - side]
