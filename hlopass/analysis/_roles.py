"""Tells a model's weights from its data and its optimizer's state."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from functools import cached_property

from hlopass.analysis._dataflow import ValueId
from hlopass.analysis._dimensions import Dimension, Dimensions, Treatment
from hlopass.analysis._search import reachable
from hlopass.analysis._traits import Trait, ops_with
from hlopass.analysis._value_graph import Site, ValueGraph
from hlopass.dialects import ir
from hlopass.errors import unknown_name
from hlopass.ir import ROLE, Port, dtype_name_of, has_dtype, is_static, item_size, shape_of


class Role(enum.StrEnum):
    """What an argument of a step is to the model: `DATA`, a `WEIGHT`, `OPTIMIZER_STATE` or `OTHER`."""

    DATA = "data"
    WEIGHT = "weight"
    OPTIMIZER_STATE = "optimizer state"
    OTHER = "other"


class Roles:
    """The role of each argument of the entry: the one in its attribute, or else a guess from the dataflow."""

    def __init__(self, graph: ValueGraph) -> None:
        self._graph, self._module = graph, graph.module
        self.before_matmul = graph.before(operand for site in graph.matmuls for operand in site.operands)
        self.ports = graph.module.main.inputs
        with graph.module.main.batch():  # So that each port's attributes are fetched once.
            self.by_index = {port.index: role for port in self.ports if (role := self._evident(port))}
        self.after_data = graph.after(self.arguments(Role.DATA))
        self._judge_matmul_operands()
        self._judge_the_rest()

    def arguments(self, role: Role) -> list[ValueId]:
        """Return the arguments that have a role, in order."""
        return sorted(ValueId(index) for index, found in self.by_index.items() if found is role)

    def _evident(self, port: Port) -> Role | None:
        """Return the role of an argument that does not have to be told from the data by its matmuls."""
        if given := given_role(port):
            return given
        if not has_dtype(port.type) or not (self._graph.targets[port.index] or port.value.is_used):
            return Role.OTHER
        shape, is_donated = shape_of(port.type), port.is_donated
        is_updated = is_donated or (not holds_indices(port) and port.type in self._returned)
        is_like_a_weight = self._graph.matmuls and (not shape or shape in self._multiplied_shapes)
        if port.index not in self.before_matmul and is_updated and is_like_a_weight:
            return Role.OPTIMIZER_STATE
        if not shape:
            return Role.OTHER
        if holds_indices(port) or not (self._graph.matmuls or is_donated):
            return Role.DATA
        return Role.WEIGHT if is_donated else None

    def _judge_matmul_operands(self) -> None:
        """Tell data from weights by the first matmul that reads each, since the forward pass comes first."""
        for position, site in enumerate(self._graph.matmuls):
            if len(self.by_index) == len(self.ports):
                return
            if site.name not in ops_with(Trait.MATMUL):
                continue
            operands = site.operands[:2]
            sides = [self._read_whole_by(operand) for operand in operands]
            unknown = [[argument for argument in side if argument not in self.by_index] for side in sides]
            has_data = [operand in self.after_data for operand in operands]
            if not any(has_data) and (data := self._data_side(position, sides, unknown)) is not None:
                self._assign(unknown[data], Role.DATA)
                has_data[data] = True
            if sum(has_data) == 1:
                self._assign(unknown[has_data.index(False)], Role.WEIGHT)

    def _read_whole_by(self, operand: ValueId) -> list[ValueId]:
        """Return the arguments that reach a value with no matmul, lookup or repetition in between."""

        def sources(value: ValueId) -> Iterable[ValueId]:
            is_end = value in self.after_data or ((site := self._graph.producer(value)) and _reworks(site))
            return () if is_end else self._graph.sources[value]

        return [value for value in reachable([operand], sources) if value < len(self.ports)]

    def _data_side(
        self, position: int, sides: list[list[ValueId]], unknown: list[list[ValueId]]
    ) -> int | None:
        """Choose the operand that holds the data, in a matmul that is the first to read any."""
        site = self._graph.matmuls[position]
        if not all(unknown):  # Then it is the unknown one, if the other reads a known argument.
            return next((side for side in (0, 1) if unknown[side] and sides[1 - side]), None)
        if site.name == "stablehlo.convolution":  # Its definition says which operand is the kernel.
            return 0
        # In a loop over layers, the data is the operand that the last round's product becomes.
        product = self._graph.after(site.results)
        if len(carried := [side for side in (0, 1) if site.operands[side] in product]) == 1:
            return carried[0]
        # A weight's features are summed over by the next layer, and the batch goes on.
        is_summed = self._summed_by_next_layer(position, product, {*sides[0], *sides[1]})
        values = list(map(self._graph.value, site.operands[:2]))
        # Failing that, the data keeps its type from layer to layer, and a weight is returned when it is
        # trained.
        signs = [
            (summed, value.type != site.op.result.type, value.type in self._returned, -len(value.shape))
            for summed, value in zip(is_summed, values)
        ]
        return signs.index(min(signs))

    def _summed_by_next_layer(
        self, position: int, product: set[ValueId], arguments: set[ValueId]
    ) -> list[bool]:
        site, *later = self._graph.matmuls[position:]
        # A matmul that reads one of the two arguments again belongs to the backward pass.
        following = (
            matmul
            for matmul in later
            if not product.isdisjoint(matmul.operands)
            and all(arguments.isdisjoint(self._read_whole_by(one)) for one in set(matmul.operands) - product)
        )
        if (reader := next(following, None)) is None or not (dimensions := self._dimensions):
            return [False, False]
        own, other = (set(dimensions.parts(operand)) for operand in site.op.operands[:2])
        return [
            any(dimensions.treatment(reader.op, dimension) is Treatment.REDUCED for dimension in free)
            for free in (own - other, other - own)
        ]

    def _judge_the_rest(self) -> None:
        """Call what is left data if it has the batch, as labels and masks do, and otherwise a weight."""
        rest = {ValueId(port.index): port for port in self.ports if port.index not in self.by_index}
        shaped = [number for number, port in rest.items() if self._could_have_the_batch(port)]
        if shaped and (dimensions := self._dimensions):
            data = [number for number in shaped if self.batch in dimensions.parts(rest[number].value)]
            self._assign(data, Role.DATA)
        self._assign([number for number in rest if number not in self.by_index], Role.WEIGHT)

    def _could_have_the_batch(self, port: Port) -> bool:
        """Whether a port shares a leading size with the data. This spares most models a costlier analysis."""
        shapes = (shape_of(self.ports[index].type) for index in self.arguments(Role.DATA))
        return any(size != 1 and size in shape_of(port.type) for shape in shapes for size in shape[:2])

    @cached_property
    def batch(self) -> Dimension | None:
        """The data's first dimension that the first matmul of data keeps."""
        if not (dimensions := self._dimensions):
            return None
        of_data = (site for site in self._graph.matmuls if not self.after_data.isdisjoint(site.operands))
        first = next(of_data, None)
        for argument in self.arguments(Role.DATA):
            for dimension in dimensions.parts(self.ports[argument].value):
                if not first or dimensions.treatment(first.op, dimension) is not Treatment.REDUCED:
                    return dimension
        return None

    @cached_property
    def _dimensions(self) -> Dimensions | None:
        shaped = (port.type for port in self.ports if hasattr(port.type, "shape"))
        return Dimensions.of(self._module) if all(map(is_static, shaped)) else None

    def _assign(self, arguments: list[ValueId], role: Role) -> None:
        self.by_index |= dict.fromkeys(arguments, role)
        if role is Role.DATA:
            self._graph.after(arguments, self.after_data)

    @cached_property
    def _returned(self) -> set[ir.Type]:
        return set(self._module.main.type.results)

    @cached_property
    def _multiplied_shapes(self) -> set[tuple[int, ...]]:
        ports = (port for port in self.ports if port.index in self.before_matmul and is_static(port.type))
        return {shape_of(port.type) for port in ports}


def given_role(port: Port) -> Role | None:
    """Return the role in a port's attribute, if it has one."""
    if (name := port.attributes.get(ROLE)) is not None and name not in list(Role):
        raise port.error(f"{port}: {unknown_name('role', str(name), Role).message}")
    return None if name is None else Role(name)


def holds_indices(port: Port) -> bool:
    """Whether a port holds booleans or wide integers. Those of a byte or less may be quantized weights."""
    name = dtype_name_of(port.type)
    return name == "bool" or ("int" in name and item_size(name) > 1)


def _reworks(site: Site) -> bool:
    """Whether an op is a matmul, a lookup or a repetition."""
    if site.name == "stablehlo.broadcast_in_dim":
        return math.prod(site.op.operand_types[0].shape) != math.prod(site.op.result_types[0].shape)
    return site.name == "stablehlo.gather" or site.name in ops_with(Trait.MATMUL)
