"""Which functions an op's attributes refer to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from jaxlib.mlir import ir

from hlopass.compat.mlir import attributes_of
from hlopass.ir._attributes import entries_of


class _MayRefer(dict[str, bool]):
    def __missing__(self, name: str) -> bool:
        calls = ("stablehlo.custom_call", "stablehlo.composite", "stablehlo.async_start")
        plain = name.startswith(("stablehlo.", "chlo.", "sdy.", "func.func", "func.return"))
        self[name] = name in calls or not plain
        return self[name]


MAY_REFER = _MayRefer()
"""For the name of an op, whether its attributes can name a function."""


def may_refer_to_functions(op: ir.Operation) -> bool:
    return MAY_REFER[op.name]


def symbols_in(attribute: ir.Attribute) -> Iterator[str]:
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        yield attribute.value
    elif isinstance(attribute, ir.SymbolRefAttr):
        yield attribute.value[0]
    elif isinstance(attribute, ir.ArrayAttr):
        for element in attribute:
            yield from symbols_in(element)
    elif isinstance(attribute, ir.DictAttr):
        for element in entries_of(attribute).values():
            yield from symbols_in(element)


def referenced_symbols(op: ir.Operation) -> list[str]:
    return [symbol for _, attribute in attributes_of(op) for symbol in symbols_in(attribute)]


def rename_references(op: ir.Operation, names: Mapping[str, str]) -> None:
    for key, attribute in attributes_of(op):
        if any(symbol in names for symbol in symbols_in(attribute)):
            op.attributes[key] = _renamed(attribute, names)


def _renamed(attribute: ir.Attribute, names: Mapping[str, str]) -> ir.Attribute:
    context = attribute.context
    if isinstance(attribute, ir.FlatSymbolRefAttr):
        return ir.FlatSymbolRefAttr.get(names.get(attribute.value, attribute.value), context)
    if isinstance(attribute, ir.ArrayAttr):
        return ir.ArrayAttr.get([_renamed(element, names) for element in attribute], context)
    if isinstance(attribute, ir.DictAttr):
        entries = entries_of(attribute)
        return ir.DictAttr.get({key: _renamed(value, names) for key, value in entries.items()}, context)
    return attribute
