"""Which manual region an op runs in, following calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from hlopass.annotations._survey import MANUAL_COMPUTATION
from hlopass.ir import Function, Module, Op, Port
from hlopass.ir._call_graph import CallGraph, copy_function
from hlopass.ir._references import may_refer_to_functions, referenced_symbols, rename_references
from hlopass.ir._walk import walk


def function_of(holder: Op | Port) -> str:
    op = holder.function if isinstance(holder, Port) else holder
    while op.name != "func.func" and (parent := op.parent):
        op = parent
    return str(op.attributes["sym_name"])


class ManualScopes:
    """Gives each op one enclosing region.

    A function that holds something `sensitive` to its region, and is called under different manual axes,
    is first copied for each.
    """

    def __init__(self, module: Module, sensitive: Iterable[Op | Port], kinds: dict[Op, Hashable]) -> None:
        """`kinds` has every manual region, with a value that is equal for those of equal manual axes."""
        self._callers: dict[str, Op | None] = {}
        self._kinds = dict(kinds)
        self.copied_functions = False
        if kinds:
            self._specialize(module, set(map(function_of, sensitive)))

    def enclosing(self, holder: Op | Port) -> Op | None:
        if not self._kinds:
            return None
        op = holder.function if isinstance(holder, Port) else holder.parent
        while op is not None and op.name != "func.func":
            if op.name == MANUAL_COMPUTATION:
                return op
            op = op.parent
        return self._callers.get(op.attributes["sym_name"]) if op else None

    def chain(self, holder: Op | Port) -> list[Op]:
        """Every region around `holder`, innermost first."""
        regions = []
        while region := self.enclosing(holder):
            regions.append(region)
            holder = region
        return regions

    def _specialize(self, module: Module, sensitive: set[str]) -> None:
        graph, names = CallGraph(module), module._symbol_names()
        order = graph.bottom_up()
        for function in order:
            if not sensitive.isdisjoint(graph.callees(function.symbol)):
                sensitive.add(function.symbol)
        calls: dict[str, list[Op]] = {symbol: [] for symbol in graph.functions}
        for function in reversed(order):
            symbol = function.symbol
            by_scope: dict[Hashable, list[Op]] = {}
            for call in calls[symbol]:
                scope = tuple(map(self._kinds.__getitem__, self.chain(call))) if symbol in sensitive else ()
                by_scope.setdefault(scope, []).append(call)
            for index, group in enumerate(by_scope.values() or [[]]):
                variant = self._copy(function, names.claim(symbol), group) if index else function
                self._callers[variant.symbol] = self.enclosing(group[0]) if group else None
                for op in walk(variant.raw, may_refer_to_functions):
                    for callee in referenced_symbols(op):
                        calls.setdefault(callee, []).append(Op(op, module))

    def _copy(self, function: Function, symbol: str, calls: list[Op]) -> Function:
        self.copied_functions = True
        copy = copy_function(function, function.module, symbol)
        for old, new in zip(function.find(MANUAL_COMPUTATION), copy.find(MANUAL_COMPUTATION)):
            self._kinds[new] = self._kinds[old]
        for call in calls:
            rename_references(call.raw, {function.symbol: symbol})
        return copy
