"""Writes the composites, each with the decomposition that says what it means."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, Value, parse_attribute, tensor_type, with_shape
from hlopass.passes.lower_attention._structure import FORWARD, Structure
from hlopass.passes.lower_attention._terms import BIASED_FORWARD, Terms


class Composites:
    """Inserts composites into a module. Equal ones share their decomposition.

    Tracing a decomposition is slow, and lowering drops nearly all of them. So each starts as one opaque op,
    and `finish`, which must be called, traces those that are left.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._decompositions: dict[Hashable, Function] = {}
        self._untraced: list[tuple[Op, Structure | Terms]] = []

    def insert(
        self, name: str, structure: Structure | Terms, operands: Sequence[Value], before: Op
    ) -> list[Value]:
        key = (name, structure, *(each.type for each in operands))
        if key not in self._decompositions:
            self._decompositions[key] = self._declare(name, structure, operands, before)
        function = self._decompositions[key]
        attributes = {
            "name": name,
            "composite_attributes": structure.attributes(),
            "decomposition": parse_attribute(f"@{function.symbol}", self._module.context),
        }
        return before.insert_before(
            "stablehlo.composite", operands, function.type.results, attributes
        ).results

    def finish(self) -> None:
        for op, structure in self._untraced:
            if not op.is_erased:
                _trace(op, structure)

    def _declare(
        self, name: str, structure: Structure | Terms, operands: Sequence[Value], place: Op
    ) -> Function:
        function = self._module.add_function(name.replace(".", "_"), [each.type for each in operands], place)
        types = _result_types(name, structure, *operands[:3])
        op = function.terminator.insert_before(
            "stablehlo.custom_call", function.body.arguments, types, {"call_target_name": name}
        )
        function.set_outputs(op.results)
        self._untraced.append((op, structure))
        return function


def _result_types(name: str, structure: Structure | Terms, q: Value, k: Value, v: Value) -> list[ir.Type]:
    rows, context = q.shape[:-1], q.module.context
    if name in (FORWARD, BIASED_FORWARD):
        return [with_shape(v.type, (*rows, v.shape[-1])), tensor_type(rows, "float32", context)]
    if isinstance(structure, Structure) or structure.gradient_of is None:
        return [q.type, k.type, v.type]
    scores, summed = (*rows, k.shape[-2]), structure.summed or ()
    of_bias = [1 if dim in summed else size for dim, size in enumerate(scores)]
    return [q.type, k.type, v.type, tensor_type(of_bias, "float32", context)]


def _trace(opaque: Op, structure: Structure | Terms) -> None:
    from hlopass.jax import emit
    from hlopass.passes.lower_attention import _biased, _blocks, _dense, _heads, _spreading

    dense = _heads.WithEmptyRows(_heads.EachHead(_dense))
    way = (_biased.spread, _blocks) if isinstance(structure, Terms) else (_spreading.spread, dense)
    with opaque.building():
        results = emit(*way, opaque.target, structure, None, *opaque.operands)
    opaque.replace_with(*results)
