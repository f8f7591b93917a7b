"""Writes the composites, each with the decomposition that says what it means."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from hlopass.ir import Function, Module, Op, Value, parse_attribute
from hlopass.passes.lower_attention._structure import Structure
from hlopass.passes.lower_attention._terms import Terms


class Composites:
    """Inserts composites into a module. Equal ones share their decomposition."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._decompositions: dict[Hashable, Function] = {}

    def insert(
        self, name: str, structure: Structure | Terms, operands: Sequence[Value], before: Op
    ) -> list[Value]:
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
        self, name: str, structure: Structure | Terms, operands: Sequence[Value], place: Op
    ) -> Function:
        from hlopass.jax import emit
        from hlopass.passes.lower_attention import _biased, _blocks, _dense, _heads, _spreading

        function = self._module.add_function(name.replace(".", "_"), [each.type for each in operands], place)
        with function.terminator.building():
            is_biased = isinstance(structure, Terms)
            way = (_biased.spread, _blocks) if is_biased else (_spreading.spread, _heads.EachHead(_dense))
            results = emit(*way, name, structure, None, *function.body.arguments)
        function.set_outputs(results)
        return function
