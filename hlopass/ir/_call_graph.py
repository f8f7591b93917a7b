"""Who calls whom, and copying functions between modules."""

from __future__ import annotations

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from jaxlib.mlir import ir

from hlopass.ir._function import Function
from hlopass.ir._module import Module, SymbolNames
from hlopass.ir._op import Op
from hlopass.ir._references import may_refer_to_functions, referenced_symbols, rename_references
from hlopass.ir._walk import walk


class CallGraph:
    """A snapshot of a module's functions and the references between them."""

    def __init__(self, module: Module) -> None:
        self.functions = {function.symbol: function for function in module.functions}
        self.references: dict[str, list[tuple[Op, str]]] = {
            symbol: [
                (Op(op, module), callee)
                for op in walk(function.raw, may_refer_to_functions)
                for callee in referenced_symbols(op)
                if callee in self.functions
            ]
            for symbol, function in self.functions.items()
        }

    def callees(self, symbol: str) -> list[str]:
        return list(dict.fromkeys(callee for _, callee in self.references[symbol]))

    def reachable(self, roots: Iterable[str]) -> set[str]:
        seen = set(roots)
        pending = list(seen)
        while pending:
            fresh = [callee for callee in self.callees(pending.pop()) if callee not in seen]
            seen.update(fresh)
            pending += fresh
        return seen

    def bottom_up(self) -> list[Function]:
        """Every function, callees before their callers."""
        sorter = TopologicalSorter({symbol: self.callees(symbol) for symbol in self.functions})
        try:
            return [self.functions[symbol] for symbol in sorter.static_order()]
        except CycleError as error:
            cycle = error.args[1][::-1]
            path = " -> ".join(f"@{symbol}" for symbol in cycle)
            raise self.functions[cycle[0]].error(
                f"recursive calls, which XLA cannot compile: {path}"
            ) from None


def erase_unused_functions(module: Module) -> None:
    graph = CallGraph(module)
    roots = [symbol for symbol, function in graph.functions.items() if function.is_public or symbol == "main"]
    live = graph.reachable(roots)
    for symbol, function in graph.functions.items():
        if symbol not in live:
            function._erase_unreferenced()


def copy_function(function: Function, destination: Module, symbol: str) -> Function:
    """Append a private copy of `function` to a module of the same context."""
    copy = Function(function.raw.clone(ip=ir.InsertionPoint(destination.body)).operation, destination)
    copy.attributes["sym_name"] = symbol
    copy.attributes["sym_visibility"] = "private"
    return copy


def import_function(function: Function, destination: Module, symbol: str, names: SymbolNames) -> Function:
    """Copy `function`, as `symbol`, with all that it calls. `names` keeps the copies' names apart."""
    graph = CallGraph(function.module)
    needed = graph.reachable([function.symbol]) - {function.symbol}
    renamed = {function.symbol: names.claim(symbol)}
    renamed.update({helper: names.claim(helper) for helper in graph.functions if helper in needed})
    copies = [copy_function(graph.functions[old], destination, new) for old, new in renamed.items()]
    for copy in copies:
        for op in walk(copy.raw, may_refer_to_functions):
            rename_references(op, renamed)
    return copies[0]
