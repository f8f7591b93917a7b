"""What the parts of a training step or of an inference are. `docs/step.md` says how they are found."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._dataflow import ValueId
from hlopass.analysis._dimensions import Dimension, Dimensions
from hlopass.analysis._layers import Layer, LayerFinder
from hlopass.analysis._phases import Phase, Phases
from hlopass.analysis._roles import Role, Roles, given_role, holds_indices
from hlopass.analysis._search import nearest
from hlopass.analysis._value_graph import ValueGraph
from hlopass.ir import LAYER, Module, Op, Port, Value, has_dtype
from hlopass.sharding import Sharding, sharding_of


class Step(Analysis):
    """The roles of the entry's arguments, the phase of each op, the loss and the layers.

    It looks into calls and loops. In a function that has several calls, it answers for the first.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._graph = ValueGraph.of(module)
        self._roles = Roles(self._graph)
        self._nearest: dict[tuple[ValueId, ...], dict[ValueId, ValueId]] = {}

    def role(self, port: Port) -> Role:
        """Return the role of an argument of the entry."""
        return self._roles.by_index[port.index]

    def inputs(self, role: Role) -> list[Port]:
        """Return the entry's arguments that have a role."""
        return [self._roles.ports[argument] for argument in self._roles.arguments(role)]

    def phase(self, op: Op) -> Phase:
        """Return the phase of an op. In an inference, every op is in the forward pass."""
        return self._phases.of(op)

    def depends_on(self, value: Value, source: Role | Phase) -> bool:
        """Whether a value depends on `Role.DATA`, on `Role.WEIGHT`, or on a matmul of `Phase.BACKWARD`."""
        return self._graph.number_of(value) in self.dependents(source)

    def dependents(self, source: Role | Phase) -> set[ValueId]:
        """Return the values for which `depends_on` holds. The entry's are numbered as in its `Dataflow`."""
        if source is Role.DATA:
            return self._roles.after_data
        if source not in (Role.WEIGHT, Phase.BACKWARD):
            raise ValueError(f"a step does not follow what depends on '{source}'")
        return self._phases.after_weights if source is Role.WEIGHT else self._phases.after_backward

    def feeds_a_matmul(self, value: Value) -> bool:
        """Whether a matmul, a convolution or a Pallas kernel depends on the value."""
        return self._graph.number_of(value) in self._roles.before_matmul

    def nearest_weight(self, value: Value, among: Iterable[Port] | None = None) -> Port | None:
        """Return the weight, or the one of `among`, that is the fewest ops away, upstream or downstream."""
        chosen = tuple(ValueId(port.index) for port in among or ())
        if chosen not in self._nearest:
            self._nearest[chosen] = nearest(chosen or self._roles.arguments(Role.WEIGHT), self._neighbours)
        found = self._nearest[chosen].get(self._graph.number_of(value))
        return None if found is None else self._roles.ports[found]

    def _neighbours(self, value: ValueId) -> list[ValueId]:
        """Return a value's sources and readers. A constant has none, since all layers share it."""
        sources, is_weight = self._graph.sources[value], self._roles.by_index.get(value) is Role.WEIGHT
        return [*sources, *self._graph.targets[value]] if sources or is_weight else []

    @property
    def is_training(self) -> bool:
        """Whether it has a backward pass."""
        return bool(self._phases.backward_matmuls)

    @property
    def loss(self) -> Value | None:
        """The result that is the loss, or None if the step does not return it."""
        found = self._phases.loss
        return None if found is None else self._graph.value(found)

    @property
    def batch(self) -> Dimension | None:
        """The batch, as one of the module's `Dimensions`."""
        return self._roles.batch

    @cached_property
    def split_dimensions(self) -> set[Dimension]:
        """The dimensions that the data's shardings split. To cut one into chunks would move data."""
        return {
            parts[0]
            for port, sharding in batch_shardings(self.module).items()
            for parts, dim in zip(Dimensions.of(self.module)[port.value], sharding.dims)
            if parts and dim.axes
        }

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers, in order. The body of a loop is listed once, however often it runs."""
        entry = self._graph.entry
        return LayerFinder(self._graph, self._phases, self._given_layers, entry, entry.flow.body).layers()

    def layer_of(self, weight: Port) -> str:
        """Return the name of a weight's layer, such as `model.layers.3`. It is empty outside the layers.

        Where the front end gives none, the name is `layer 3`. A stack of layers has `*` for its number.
        """
        return (self._given_layers or self._guessed_layers).get(weight.index, "")

    @cached_property
    def _given_layers(self) -> dict[int, str]:
        with self.module.main.batch():
            weights = self.inputs(Role.WEIGHT)
            return {port.index: str(name) for port in weights if (name := port.attributes.get(LAYER))}

    @cached_property
    def _guessed_layers(self) -> dict[int, str]:
        """By its number, the first layer that reads each weight."""
        found, weights = dict[int, str](), set(self._roles.arguments(Role.WEIGHT))
        for index, layer in enumerate(self.layers):
            name = "layer *" if layer.output.region.op.name == "stablehlo.while" else f"layer {index}"
            # A barrier also ties values that the layer has no use for.
            ops = (op for op in layer.ops if op.name != "stablehlo.optimization_barrier")
            read = (self._graph.number_of(value) for op in ops for value in op.operands)
            for weight in weights.intersection(self._phases.as_stored(number)[0] for number in read):
                found.setdefault(weight, name)
        return found

    @cached_property
    def _phases(self) -> Phases:
        return Phases(self._graph, self._roles)


def batch_shardings(module: Module) -> dict[Port, Sharding]:
    """Return the entry's data arguments that are split over some axis, each with its sharding."""

    def is_data(port: Port) -> bool:
        """Whether an argument is data. Most show it themselves, which saves reading the ops."""
        if given := given_role(port):
            return given is Role.DATA
        if not has_dtype(port.type):
            return False
        if port.is_donated:
            return holds_indices(port) and Step.of(module).role(port) is Role.DATA
        return holds_indices(port) or Step.of(module).role(port) is Role.DATA

    with module.main.batch():  # So that each port's attributes are fetched once.
        inputs = module.main.inputs
        return {port: sharding for port in inputs if (sharding := split_sharding(port)) and is_data(port)}


def split_sharding(port: Port) -> Sharding | None:
    """Return a port's sharding, if that splits it over some axis."""
    sharding = sharding_of(port)
    return sharding if sharding and max(sharding.tiles, default=1) > 1 else None
