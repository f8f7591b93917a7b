"""Branches that constants decide, also across calls."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from hlopass.analysis import Calls, Constants
from hlopass.ir import Module, Op
from hlopass.rewrite import erase_dead_ops, erase_unused_functions, inlining_obstacle
from hlopass.sharding import has_sharding
from hlopass.transforms._inliner import inline_one

_BRANCHES = ("stablehlo.if", "stablehlo.case", "stablehlo.select")


def fold_branches(module: Module) -> bool:
    """Take each `if`, `case` and `select` that constants decide. Return whether anything changed."""
    is_changed = False
    while _fold_once(module):
        erase_unused_functions(module)
        is_changed = True
    return erase_dead_ops(module) or is_changed


def _fold_once(module: Module) -> bool:
    """Take the decided branches once. Callers go first, so constants pass down a whole chain of calls."""
    constants, answers, is_changed = Constants(module), dict[Hashable, bool](), False
    for function in reversed(Calls(module).bottom_up()):
        pending = function.find(*_BRANCHES, "func.call")[::-1]
        while pending:
            op = pending.pop()
            if op.is_erased:
                continue
            if op.name == "func.call" and _decides_a_branch(op, constants, answers):
                pending += _bring_constants_in(op, constants)[::-1]
                is_changed = True
            elif op.name != "func.call" and (index := _branch_taken(op, constants)) is not None:
                taken = op.regions[index].move_to(op, []) if op.regions else [op.operands[1 + index]]
                op.replace_with(*taken)
                is_changed = True
    return is_changed


def _branch_taken(op: Op, constants: Constants) -> int | None:
    """Return the index of the region, or for a select of the alternative, that can take the op's place."""
    choice = constants.element(op.operands[0])
    if choice is None or has_sharding(op):
        return None
    last = len(op.regions) - 1
    index = (int(choice) if 0 <= choice < last else last) if op.name == "stablehlo.case" else int(not choice)
    given = op.regions[index].returned if op.regions else [op.operands[1 + index]]
    return index if [value.type for value in given] == op.result_types else None  # One may be more dynamic.


def _bring_constants_in(call: Op, constants: Constants) -> list[Op]:
    """Inline the call, and return the branches and calls that this brings.

    Where inlining would lose a sharding, the call gets a copy of its function that holds the constants.
    """
    callee = call.callee
    assert callee is not None
    if not inlining_obstacle(call):
        return inline_one(call, callee, (*_BRANCHES, "func.call"))
    copy = call.module.add_copy_of(callee, callee.symbol)
    call.redirect({callee.symbol: copy.symbol})
    for argument, array in constants.passed_by(call).items():
        argument.replace_uses_with(copy.first_op.insert_constant(np.broadcast_to(array, argument.shape)))
    return []


def _decides_a_branch(call: Op, constants: Constants, answers: dict[Hashable, bool]) -> bool:
    """Whether a call's constants decide a branch in its function or below. `answers` keeps what is found."""
    # Each entry has the keys of the calls that lead to it, since a branch that is found answers for all.
    pending: list[tuple[Op, Constants, Any]] = [(call, constants, None)]
    while pending:
        op, outside, path = pending.pop()
        arguments = outside.passed_by(op)
        key = tuple((argument, array.tobytes()) for argument, array in arguments.items())
        if not arguments or answers.get(key) is False:
            continue
        callee, inside = next(iter(arguments)).region.op, Constants(call.module, arguments)
        path = (key, path)
        if answers.get(key) or any(
            _branch_taken(branch, inside) is not None for branch in callee.find(*_BRANCHES)
        ):
            while path:
                answers[path[0]], path = True, path[1]
            return True
        answers[key] = False
        pending += [(nested, inside, path) for nested in callee.find("func.call")]
    return False
