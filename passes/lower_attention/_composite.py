"""The two composites, whose attributes say all that is known of an attention before it runs."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hlopass.ir import Function, Module, Op, Value, parse_attribute

FORWARD, BACKWARD = "hlopass.attention", "hlopass.attention_backward"


class EmptyRows(enum.StrEnum):
    """What the program gives for a query that sees no key."""

    IMPOSSIBLE = "impossible"
    ZERO = "zero"
    NAN = "nan"
    GATED_NAN = "gated_nan"
    """It is NaN, and so is the values' gradient, but no gradient reaches the scores."""
    MEAN = "mean"
    """It is the mean of all values, and no gradient reaches the scores."""
    MEAN_WITH_GRADIENT = "mean_with_gradient"


@dataclass(frozen=True)
class Structure:
    """The attributes of both composites. One that is None is left out."""

    behind: int | None = None
    """The most that a query's position may exceed that of a key which it sees."""
    ahead: int | None = None
    """The most that a key's position may exceed the query's. It is 0 for a causal mask."""
    cap: float | None = None
    empty_rows: EmptyRows = EmptyRows.IMPOSSIBLE
    precision: str | None = None

    @classmethod
    def of(cls, composite: Op) -> Structure:
        try:
            given = dict(composite.attributes.get("composite_attributes", {}))
            empty_rows = EmptyRows(given.pop("empty_rows", cls.empty_rows))
            return cls(**given, empty_rows=empty_rows)
        except (TypeError, ValueError) as error:
            raise composite.error(f"these are not the attributes of {composite.target}: {error}") from None

    def attributes(self) -> dict[str, Any]:
        given = asdict(self) | {"empty_rows": self.empty_rows.value}
        return {name: value for name, value in given.items() if value is not None}


class Composites:
    """Inserts composites into a module. Equal ones share their decomposition."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._decompositions: dict[Hashable, Function] = {}

    def insert(self, name: str, structure: Structure, operands: Sequence[Value], before: Op) -> list[Value]:
        key = (name, structure, *(each.type for each in operands))
        if key not in self._decompositions:
            self._decompositions[key] = self._decomposition(name, structure, operands, before)
        function = self._decompositions[key]
        attributes = {
            "name": name,
            "composite_attributes": structure.attributes(),
            "decomposition": parse_attribute(f"@{function.symbol}", self._module.context),
        }
        return before.insert_before(
            "stablehlo.composite", operands, function.type.results, attributes
        ).results

    def _decomposition(
        self, name: str, structure: Structure, operands: Sequence[Value], place: Op
    ) -> Function:
        from hlopass.jax import emit
        from hlopass.passes.lower_attention import _dense, _heads

        function = self._module.add_function(name.replace(".", "_"), [each.type for each in operands], place)
        with function.terminator.building():
            results = emit(_heads.for_each_head, _dense, name, structure, None, *function.body.arguments)
        function.set_outputs(results)
        return function
