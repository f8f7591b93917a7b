"""Cuts a step into stages that can run one after another. `docs/offload.md` has a picture."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._constants import Constants
from hlopass.analysis._dataflow import Dataflow, NodeId, ValueId
from hlopass.analysis._effects import Effects
from hlopass.analysis._partial_sums import PartialSums
from hlopass.analysis._phases import Phase
from hlopass.analysis._roles import Role
from hlopass.analysis._search import reachable
from hlopass.analysis._step import Step, split_sharding
from hlopass.analysis._traits import Trait, ops_with
from hlopass.ir import Module, Op, Value, byte_size, has_dtype

_BARRIER = "stablehlo.optimization_barrier"
_BYTES_OF_A_BULKY_VECTOR = 1 << 20
_SHARED = NodeId(-1)
"""The owner of an op that several updates need."""
_NOT_WAITING = -1
"""The last layer that an op waits for, if it waits for none."""


class Stage(NamedTuple):
    """One layer's forward or backward pass, the head, or the update of some weights.

    Only *bulky* values are listed: matrices and long vectors that take memory of their own. A *view*, such as
    a transpose or a cast to a wider type, is listed as the value that it is made from.
    """

    ops: list[Op]
    """In order. The op of a view is in each stage that reads it."""
    is_update: bool
    """Whether it is the update of some weights."""
    carried: Value | None
    """The activation or the gradient that the latest layer has passed on to the next."""
    reads: list[Value]
    """The arguments, and the values of earlier stages, that it reads."""
    awaits: list[Value]
    """What should hold it back: all that an update reads, sharded weights, and the zeros of a scatter."""
    gives: list[Value]
    """What it should finish: the gradients, their norms and the new values that it leaves for later."""


class _Turn(NamedTuple):
    """The sort key of a stage."""

    layer: int
    """The number of the layers' stage that it is, or that it follows."""
    update: int = 0
    """It is 0 for that stage itself."""


class Stages(Analysis):
    """Iterate over it for the entry's `Stage`s, in an order in which they can run.

    The forward and the backward pass keep their order, and are cut between layers. An update follows the last
    layer that it waits for. A norm that all updates wait for is in the stage that makes its gradient.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._step, self._flow = Step.of(module), Dataflow.of(module.main)
        *self._nodes, self._end = self._flow.body.nodes
        self._carried = self._boundaries()
        self._sources, self._bulky = self._views_and_bulky_values()
        self._updates = self._update_nodes()
        members = defaultdict[_Turn, set[NodeId]](set)
        for node, turn in self._turns().items():
            members[turn].add(node)
        self._stages = [self._stage(turn, members[turn]) for turn in sorted(members)]

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages)

    def is_bulky(self, value: Value) -> bool:
        """Whether a value is of the kind that a `Stage` lists."""
        return self._flow.number_of(value) in self._bulky

    @property
    def has_early_updates(self) -> bool:
        """Whether some weight can be updated before the backward pass has ended."""
        return any(stage.is_update and stage.carried is not None for stage in self._stages)

    def _boundaries(self) -> dict[NodeId, ValueId]:
        """Return the values that pass between layers, in order, each by the first node that reads it."""
        flow, found = self._flow, {}
        ends = (value for layer in self._step.layers for value in (layer.output, layer.gradient) if value)
        for value in (*ends, *self._gradients_of_checkpoints()):
            while barrier := value.produced_by(_BARRIER):
                value = barrier.operands[value.index]
            number = flow.number_of(value)
            if number is not None and value.region == flow.function.body and flow.users[number]:
                found[min(flow.users[number])] = number
        return dict(sorted(found.items()))

    def _gradients_of_checkpoints(self) -> Iterator[Value]:
        """Yield the gradient that each recomputed layer waits for, which a barrier ties to its input."""
        for node in self._nodes:
            held = self._flow.ops[node].operands if self._flow.names[node] == _BARRIER else []
            gradients = [value for value in held if self._step.depends_on(value, Phase.BACKWARD)]
            if gradients and len(gradients) < len(held):
                yield gradients[0]

    def _views_and_bulky_values(self) -> tuple[dict[ValueId, ValueId], set[ValueId]]:
        """Return the value that each view is made from, and the bulky values. A splat is not bulky."""
        flow = self._flow
        never_views = {*flow.inputs[self._end], *self._carried.values()}
        sources: dict[ValueId, ValueId] = {}

        def is_large(number: ValueId) -> bool:
            return self._can_tie(number) and _is_large(flow.value_of(number))

        bulky = set(filter(is_large, flow.body.arguments))
        for node in self._nodes:
            name, inputs, results = flow.names[node], flow.inputs[node], flow.results[node]
            is_cheap = name in ops_with(Trait.ELEMENTWISE | Trait.REARRANGING)
            if not inputs or (is_cheap and bulky.isdisjoint(inputs)):
                continue
            bulky.update(filter(is_large, results))
            if is_cheap and flow.users[results[0]] and results[0] not in never_views:
                source = sources.get(inputs[0], inputs[0])
                if name in ops_with(Trait.REARRANGING) or self._is_a_view_by_casting(node, source):
                    sources[results[0]] = source
        return sources, bulky

    def _can_tie(self, number: ValueId) -> bool:
        """Whether a value may go through a barrier. An unreduced one must keep its readers."""
        value = self._flow.value_of(number)
        return has_dtype(value.type) and value not in PartialSums.of(self.module)

    def _is_a_view_by_casting(self, node: NodeId, source: ValueId) -> bool:
        """Whether an op casts to a type at least as wide, or casts an argument, which exists anyway."""
        flow = self._flow
        if flow.names[node] != "stablehlo.convert":
            return False
        widths = [flow.value_of(value).dtype.itemsize for value in (source, *flow.results[node])]
        return source in flow.body.arguments or widths[0] <= widths[1]

    def _is_view(self, node: NodeId) -> bool:
        return any(value in self._sources for value in self._flow.results[node])

    def _users(self, value: ValueId) -> list[NodeId]:
        """Return the ops that read a value or a view of it, without the views' own."""
        flow = self._flow

        def past_a_view(node: NodeId) -> list[NodeId]:
            return flow.successors(node) if self._is_view(node) else []

        return [node for node in reachable(flow.users[value], past_a_view) if not self._is_view(node)]

    def _update_nodes(self) -> dict[NodeId, set[NodeId]]:
        """Return the ops of the update, the last first, each with those that read it.

        They are free to move. The update may be a program of its own.
        """
        flow, step, effects = self._flow, self._step, Effects.of(self.module)
        only_updates = step.inputs(Role.OPTIMIZER_STATE) and not step.is_training
        boundaries, found = set(self._carried.values()), dict[NodeId, set[NodeId]]()
        for node in reversed(self._nodes):
            op = flow.ops[node]
            if self._is_view(node) or op in effects or not boundaries.isdisjoint(flow.results[node]):
                continue
            readers = {user for value in flow.results[node] for user in self._users(value)} - {self._end}
            if not readers <= found.keys():
                continue
            if only_updates or not flow.inputs[node] or step.phase(op) is Phase.UPDATE:
                found[node] = readers
        return found

    def _turns(self) -> dict[NodeId, _Turn]:
        """Give each op but the views its turn. An op of the update goes to the first turn that needs it."""
        starts = list(self._carried)
        fixed = (node for node in self._nodes if node not in self._updates and not self._is_view(node))
        turns = {node: _Turn(bisect.bisect(starts, node)) for node in fixed}
        last, awaited = _Turn(len(starts), self._end + 1), self._awaited_layers(turns)
        for node in self._last_ops_of_updates():
            if awaited[node] in (_NOT_WAITING, last.layer):
                turns[node] = _Turn(last.layer, 1 + node)
            else:
                turns[node] = _Turn(awaited[node], 0 if self._is_summary(node) else 1)
        for node, readers in self._updates.items():
            turns[node] = min([turns.get(node, last), *(turns[reader] for reader in readers)])
        return turns

    def _awaited_layers(self, turns: dict[NodeId, _Turn]) -> dict[NodeId, int]:
        """Return the last layer that each op waits for. A weight is overwritten only after its readers."""
        flow, ready, awaited = self._flow, dict[ValueId, int](), dict[NodeId, int]()
        for weight in (ValueId(port.index) for port in self._step.inputs(Role.WEIGHT)):
            readers = (turns[user].layer for user in self._users(weight) if user in turns)
            ready[weight] = max(readers, default=_NOT_WAITING)
        for node in self._nodes:
            inputs = (ready.get(value, _NOT_WAITING) for value in flow.inputs[node])
            awaited[node] = turns[node].layer if node in turns else max(inputs, default=_NOT_WAITING)
            ready.update(dict.fromkeys(flow.results[node], awaited[node]))
        return awaited

    def _last_ops_of_updates(self) -> Iterator[NodeId]:
        """Yield the op that ends each weight's update, and each norm that more than one of those needs."""
        owners: dict[NodeId, NodeId] = {}
        for node, readers in self._updates.items():
            if needing := {owners[reader] for reader in readers if reader in owners}:
                owners[node] = needing.pop() if len(needing) == 1 else _SHARED
            is_last = node not in owners and not self._bulky.isdisjoint(self._flow.results[node])
            if is_last or (self._is_summary(node) and owners.get(node, _SHARED) == _SHARED):
                owners[node] = node
                yield node

    def _is_summary(self, node: NodeId) -> bool:
        """Whether an op makes something small of a bulky value, as a norm does."""
        flow = self._flow
        return self._bulky.isdisjoint(flow.results[node]) and not self._bulky.isdisjoint(flow.inputs[node])

    def _stage(self, turn: _Turn, nodes: set[NodeId]) -> Stage:
        flow, boundaries = self._flow, list(self._carried.values())
        ordered = sorted(reachable(nodes, self._views_read_by))
        read = (value for node in ordered for value in flow.inputs[node])
        inputs = dict.fromkeys(self._sources.get(value, value) for value in read)
        reads = [value for value in inputs if value in self._bulky and flow.producers[value] not in nodes]
        awaits = [value for value in reads if turn.update or value in self._sharded_weights]
        awaits += self._zeros_scattered_into(ordered)
        gives = [
            value
            for node in sorted(nodes)
            for value in flow.results[node]
            if value in self._bulky
            or (node in self._updates and self._is_summary(node) and self._can_tie(value))
            if not nodes.issuperset(self._users(value)) and value not in boundaries
            if node in self._updates or self._step.phase(flow.ops[node]) is Phase.BACKWARD
        ]
        passed = turn.layer + bool(turn.update)
        carried = flow.value_of(boundaries[passed - 1]) if 0 < passed <= len(boundaries) else None
        listed = (list(map(flow.value_of, values)) for values in (reads, awaits, gives))
        return Stage([flow.ops[node] for node in ordered], bool(turn.update), carried, *listed)

    @cached_property
    def _sharded_weights(self) -> set[ValueId]:
        """The weights that are split over devices. XLA would gather those of all layers at the start."""
        with self._flow.function.batch():
            return {ValueId(port.index) for port in self._step.inputs(Role.WEIGHT) if split_sharding(port)}

    def _zeros_scattered_into(self, nodes: Iterable[NodeId]) -> list[ValueId]:
        """Return tables such as an embedding's gradient starts from. XLA would fill them at the start."""
        flow = self._flow
        tables = (flow.operands[node][0] for node in nodes if flow.names[node] == "stablehlo.scatter")
        constants = (table for table in tables if flow.value_of(table).constant is not None)
        return [table for table in constants if Constants.of(self.module).element(flow.value_of(table)) == 0]

    def _views_read_by(self, node: NodeId) -> list[NodeId]:
        return [self._flow.producers[value] for value in self._flow.inputs[node] if value in self._sources]


def _is_large(value: Value) -> bool:
    is_matrix = 0 not in value.shape and sum(size > 1 for size in value.shape) > 1
    return is_matrix or byte_size(value.type) >= _BYTES_OF_A_BULKY_VECTOR
