"""What the parts of a training step or of an inference are. `docs/step.md` says how they are found."""

from __future__ import annotations

from functools import cached_property

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._dimensions import Dimension
from hlopass.analysis._layers import Layer, LayerFinder
from hlopass.analysis._partial_sums import PartialSums
from hlopass.analysis._phases import Phase, Phases
from hlopass.analysis._roles import Certainty, Fact, Role, Roles
from hlopass.analysis._value_graph import ValueGraph
from hlopass.ir import Module, Op, Port, Value


class Step(Analysis):
    """The roles of the entry's arguments, the phase of each op, the loss and the layers.

    It looks into calls and loops. In a function that has several calls, it answers for the first.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._graph, self._roles = ValueGraph.of(module), Roles.of(module)

    def role(self, port: Port) -> Fact[Role]:
        return self._roles._facts[port.index]

    def phase(self, op: Op) -> Fact[Phase]:
        return self._phases.of(op)

    def depends_on(self, value: Value, source: Role | Phase) -> bool:
        """Whether a value depends on `Role.DATA`, on `Role.WEIGHT`, or on a matmul of `Phase.BACKWARD`."""
        if source is Role.DATA:
            return self._roles.depends_on_data(value)
        if source not in (Role.WEIGHT, Phase.BACKWARD):
            raise ValueError(f"a step does not follow what depends on '{source}'")
        found = self._phases.after_weights if source is Role.WEIGHT else self._phases.after_backward
        return self._graph.number_of(value) in found

    @property
    def is_training(self) -> bool:
        """Whether it has a backward pass."""
        return bool(self._phases.backward_matmuls)

    @property
    def loss(self) -> Fact[Value] | None:
        """It is None if the step does not return its loss."""
        found = self._phases.loss
        return None if found is None else Fact(self._graph.value(found.value), found.certainty)

    @property
    def batch(self) -> Fact[Dimension] | None:
        """The batch, as one of the module's `Dimensions`."""
        return None if self._roles._batch is None else Fact(self._roles._batch, Certainty.GUESSED)

    @cached_property
    def layers(self) -> list[Layer]:
        """They are always a guess. The body of a loop is listed once, however often it runs."""
        entry, unusable = self._graph.entry, PartialSums.of(self.module)
        return LayerFinder(self._graph, self._phases, entry, entry.flow.body, unusable).layers()

    @cached_property
    def _phases(self) -> Phases:
        return Phases(self._graph, self._roles)
