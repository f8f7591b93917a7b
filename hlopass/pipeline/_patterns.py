"""Rewrite rules, and the driver that applies them until nothing matches."""

from __future__ import annotations

import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxlib.mlir import ir

from hlopass._errors import HlopassError, SourceLocation, abridged
from hlopass.annotations._inheriting import with_sharding_of
from hlopass.ir import Module, Op
from hlopass.ir._editing import erase_if_dead, pack
from hlopass.ir._effects import Effects
from hlopass.ir._module import require_module
from hlopass.ir._types import leaf_types, types_of
from hlopass.ir._walk import defining_op, inputs_of
from hlopass.pipeline._pass import Pass
from hlopass.pipeline._user_code import summary, user_frames

DEFAULT_MAX_ROUNDS = 32
_SMALLEST_ALLOWANCE = 1024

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
            "name": name or re.sub(r"(?<!^)_", "-", rule.__name__),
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
    require_module(module)
    _check(patterns, module, max_rounds)
    matches: list[Match] = []
    allowance = 0
    for _ in range(max_rounds + 1):
        matched, declined = _sweep(module, patterns)
        matches += matched
        if not matched:
            _explain(patterns, matches, declined)
            return matches
        # A rule that doubles its own matches would exhaust memory long before the last round.
        allowance = allowance or max(_SMALLEST_ALLOWANCE, max_rounds * (len(matched) + declined.total()))
        if len(matched) > allowance:
            raise _runaway(matched[-1], "matches more ops each round")
    raise _runaway(matches[-1], f"still matches after {max_rounds} rounds")


def _check(patterns: Sequence[type[Pattern]], module: Module, max_rounds: int) -> None:
    if max_rounds < 1:
        raise HlopassError(f"max-rounds must be at least 1, not {max_rounds}")
    for each in patterns:
        if not (isinstance(each, type) and issubclass(each, Pattern)):
            raise TypeError(f"{each!r} is not a pattern; decorate it with @hlopass.pattern(...)")
        for op_name in each.op_names:
            if not module.context.is_registered_operation(op_name):
                raise HlopassError(f"the pattern '{each.name}' is for '{op_name}', and there is no such op")


def _sweep(module: Module, patterns: Sequence[type[Pattern]]) -> tuple[list[Match], Counter[str]]:
    """Offer each op to each pattern once. Gives the matches, and how often each pattern declined."""
    effects, matched, declined = Effects(module), [], Counter[str]()
    for each in patterns:
        for op in module.find(*each.op_names, target=each.target):
            if op.is_erased:
                continue
            op_name = op.name
            if _apply(each, op, effects):
                matched.append(Match(each.name, op_name, op.location))
            else:
                declined[each.name] += 1
    return matched, declined


def _runaway(last: Match, symptom: str) -> HlopassError:
    return HlopassError(
        f"the pattern '{last.pattern}' {symptom}; does it match its own output?", last.location
    )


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
    values = list(items) if isinstance(items, list | tuple | ir.OpResultList | ir.OpOperandList) else [items]
    values = [each.result if isinstance(each, Op | ir.OpView | ir.Operation) else each for each in values]
    if not all(isinstance(value, ir.Value) for value in values):
        raise op.error(
            f"the pattern '{name}' returned {abridged(repr(returned))}; it must return values, an op or None"
        )
    for value in values:
        op.module._require_live_value(value)
    types = op.raw.results.types
    if len(types) == 1 and isinstance(types[0], ir.TupleType) and types_of(values) == leaf_types(types):
        return [pack(iter(values), types[0], op)]
    return values
