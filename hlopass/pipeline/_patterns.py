"""Rewrite rules, and the driver that applies them until nothing matches."""

from __future__ import annotations

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxlib.mlir import ir

from hlopass._errors import HlopassError, SourceLocation
from hlopass.annotations._inheriting import with_sharding_of
from hlopass.ir import Module, Op
from hlopass.ir._editing import erase_if_dead, pack
from hlopass.ir._effects import Effects
from hlopass.ir._types import leaf_types, types_of
from hlopass.ir._walk import defining_op, inputs_of
from hlopass.pipeline._pass import Pass
from hlopass.pipeline._user_code import summary, user_frames

DEFAULT_MAX_ROUNDS = 32

Rule = Callable[[Op], Any]
LOG = logging.getLogger("hlopass.patterns")
MATCHED_OP: ContextVar[Op] = ContextVar("matched_op")


class Match(NamedTuple):
    """One application of a pattern."""

    pattern: str
    op: str
    location: SourceLocation


class Pattern(Pass):
    """The base of the passes that `pattern` makes."""

    name = "_pattern"
    rule: ClassVar[Rule]
    op_names: ClassVar[tuple[str, ...]]
    target: ClassVar[str | None]
    max_rounds: int

    def run(self, module: Module) -> None:
        apply_patterns(module, [type(self)], max_rounds=self.max_rounds)


def pattern(
    *op_names: str, target: str | None = None, name: str | None = None
) -> Callable[[Rule], type[Pattern]]:
    """Make a pass of a function that is given each op with one of `op_names`, and `target` if that is set.

    The function returns what replaces the op's results (a value, several, or an op), or None for no match.
    The ops that it builds are inserted before the matched one, at its location.
    """
    if not all(isinstance(each, str) for each in op_names):
        raise TypeError('pattern takes op names, as in @pattern("stablehlo.add")')

    def decorate(rule: Rule) -> type[Pattern]:
        members = {
            "name": name or rule.__name__.replace("_", "-"),
            "rule": staticmethod(rule),
            "op_names": op_names,
            "target": target,
            "max_rounds": DEFAULT_MAX_ROUNDS,
            "__annotations__": {"max_rounds": int},
            "__doc__": inspect.getdoc(rule) or f"Rewrite {target or ', '.join(op_names) or 'ops'}.",
            "__module__": rule.__module__,
        }
        return dataclass(frozen=True)(type(rule.__name__, (Pattern,), members))

    return decorate


def apply_patterns(
    module: Module, patterns: Sequence[type[Pattern]], *, max_rounds: int = DEFAULT_MAX_ROUNDS
) -> list[Match]:
    """Rewrite `module` in place until no pattern matches, and return what matched."""
    for each in patterns:
        for op_name in each.op_names:
            if not module.context.is_registered_operation(op_name):
                raise HlopassError(f"the pattern '{each.name}' is for '{op_name}', and there is no such op")
    matches: list[Match] = []
    declined: Counter[str] = Counter()
    for _ in range(max_rounds + 1):
        before, effects = len(matches), Effects(module)
        declined.clear()
        for each in patterns:
            for op in module.find(*each.op_names, target=each.target):
                if op.is_erased:
                    continue
                op_name = op.name
                if _apply(each, op, effects):
                    matches.append(Match(each.name, op_name, op.location))
                else:
                    declined[each.name] += 1
        if len(matches) == before:
            _explain(patterns, matches, declined)
            return matches
    last = matches[-1]
    message = (
        f"the pattern '{last.pattern}' still matches after {max_rounds} rounds; does it match its own output?"
    )
    raise HlopassError(message, last.location)


def _explain(patterns: Sequence[type[Pattern]], matches: Sequence[Match], declined: Counter[str]) -> None:
    for match in matches:
        LOG.info("%s: remark: %s rewrote this %s", match.location, match.pattern, match.op)
    counts = Counter(match.pattern for match in matches)
    for each in patterns:
        LOG.info("%s: %d rewritten, %d declined", each.name, counts[each.name], declined[each.name])


def _apply(pattern: type[Pattern], op: Op, effects: Effects) -> bool:
    token = MATCHED_OP.set(op)
    inputs = inputs_of(op.raw)
    try:
        with op.building():
            returned = pattern.rule(op)
    except HlopassError as error:
        error.location = error.location or op.location
        raise
    except Exception as error:
        raise op.error(
            f"the pattern '{pattern.name}' raised {summary(error)}", *user_frames(error)
        ) from error
    finally:
        MATCHED_OP.reset(token)
    if returned is None:
        return op.is_erased
    values = _values(returned, op, pattern.name)
    if values == op.results and values:
        return False
    op.replace_with(*with_sharding_of(op, values))
    erase_if_dead(filter(None, map(defining_op, inputs)), op.module, effects)
    return True


def _values(returned: Any, op: Op, name: str) -> list[ir.Value]:
    items = returned.results if isinstance(returned, Op | ir.OpView | ir.Operation) else returned
    values = [items] if isinstance(items, ir.Value) else list(items) if hasattr(items, "__len__") else [items]
    values = [each.result if isinstance(each, Op | ir.OpView | ir.Operation) else each for each in values]
    if not all(isinstance(value, ir.Value) for value in values):
        raise op.error(f"the pattern '{name}' returned {returned!r}; it must return values, an op or None")
    types = op.raw.results.types
    if len(types) == 1 and isinstance(types[0], ir.TupleType) and types_of(values) == leaf_types(types):
        return [pack(iter(values), types[0], op)]
    return values
