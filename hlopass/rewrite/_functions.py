"""Copies functions, with all that they call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator

from hlopass.analysis import Calls
from hlopass.ir import Function, Module, Op, Port, may_refer_to_functions, walk
from hlopass.sharding import MANUAL_COMPUTATION


def import_function(function: Function, destination: Module, symbol: str) -> Function:
    """Copy a function into another module of the same context. Names that are taken get numeric suffixes."""
    calls = Calls.of(function.module)
    needed = calls.reachable([function.symbol]) - {function.symbol}
    copies = {function.symbol: destination.add_copy_of(function, symbol)}
    copies |= {
        name: destination.add_copy_of(callee, name)
        for name, callee in calls.functions.items()
        if name in needed
    }
    renamed = {name: copy.symbol for name, copy in copies.items()}
    for copy in copies.values():
        for op in walk(copy.raw, may_refer_to_functions):
            Op(op, destination).redirect(renamed)
    return copies[function.symbol]


def copy_for_each_scope(
    module: Module, sensitive: Iterable[Op | Port], kind_of: Callable[[Op], Hashable]
) -> bool:
    """Copy each function that is called from several manual scopes, if it reaches an op that is `sensitive`.

    `kind_of` gives equal values for manual regions that count as the same. Return whether any was copied.
    """
    calls, names, is_changed = Calls(module), {holder.function.symbol for holder in sensitive}, False
    order = calls.bottom_up()
    for function in order:
        if not names.isdisjoint(calls.callees(function.symbol)):
            names.add(function.symbol)
    callers: dict[str, dict[tuple[Hashable, ...], list[Op]]] = {name: {} for name in names}
    for function in (candidate for candidate in reversed(order) if candidate.symbol in names):
        for index, (scope, group) in enumerate(callers[function.symbol].items() or [((), [])]):
            variant = function
            if index:  # The first scope keeps the original.
                variant, is_changed = module.add_copy_of(function, function.symbol), True
                for call in group:
                    call.redirect({function.symbol: variant.symbol})
            for op in (Op(raw, module) for raw in walk(variant.raw, may_refer_to_functions)):
                for callee in names.intersection(op.references):
                    callers[callee].setdefault((*map(kind_of, _regions_around(op)), *scope), []).append(op)
    return is_changed


def _regions_around(op: Op) -> Iterator[Op]:
    while (parent := op.parent) is not None:
        op = parent
        if op.name == MANUAL_COMPUTATION:
            yield op
