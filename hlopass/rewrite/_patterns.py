"""Passes made of functions that replace one op, and the driver that applies them until none matches.

A *sweep* offers every op to the rules. A rewrite puts the ops around it back on the worklist, so a chain of
rewrites takes one sweep, and a second confirms that nothing is left. The time is linear in the rewrites.
"""

from __future__ import annotations

import inspect
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from hlopass.analysis import Effects
from hlopass.dialects import ir
from hlopass.errors import HlopassError, SourceLocation, abridged
from hlopass.ir import (
    FRONTEND_ATTRIBUTES,
    Module,
    Op,
    defining_op,
    inputs_of,
    leaf_types,
    pack,
    require_module,
    types_of,
)
from hlopass.pipeline import (
    Context,
    Pass,
    Requires,
    gathering_remarks,
    is_heard,
    remark,
    say,
    summary,
    user_frames,
)
from hlopass.rewrite._dead_code import erase_if_dead
from hlopass.rewrite._expressions import Expression
from hlopass.rewrite._match import Match, Miss, Through
from hlopass.rewrite._replacements import inherit_frontend_attributes, replace_op
from hlopass.rewrite._termination import Runaways

_DEFAULT_MAX_ROUNDS = 32
_LOG = logging.getLogger("hlopass.patterns")
MATCHED_OP: ContextVar[Op] = ContextVar("matched_op")


@dataclass(frozen=True)
class Pattern(Pass):
    """The base of the passes that `pattern` and `rule` make. The option `max_rounds` limits the rewriting."""

    name = "_pattern"
    requires = Requires.NOTHING
    rule: ClassVar[Callable[[Op], Any]]
    op_names: ClassVar[tuple[str, ...]]
    target: ClassVar[str | None]
    _may_match: ClassVar[Callable[[Op], bool] | None] = None
    """This turns an op down before the driver has prepared for a rewrite, which costs more."""

    max_rounds: int = _DEFAULT_MAX_ROUNDS

    def apply(self, module: Module, context: Context) -> bool:
        return bool(apply_patterns(module, [type(self)], max_rounds=self.max_rounds))


def pattern(
    *op_names: str, target: str | None = None, name: str | None = None
) -> Callable[[Callable[[Op], Any]], type[Pattern]]:
    """Make a pass of a function that is given each op with one of `op_names`, and `target` if that is set.

    The function returns what replaces the op's results (a value, several, or an op), or None for no match.
    The ops that it builds are inserted before the matched one, at its location.
    """
    if not all(isinstance(op_name, str) for op_name in op_names):
        raise TypeError('pattern takes op names, as in @pattern("stablehlo.add")')
    return lambda function: _pass_of(function, name, rule=function, op_names=op_names, target=target)


def rule(
    expression: Expression,
    *,
    through: Through = Through.NOTHING,
    where: Callable[[Match], object] | None = None,
    name: str | None = None,
) -> Callable[[Callable[[Match], Any]], type[Pattern]]:
    """Make a pass of a function that is given each `Match` of an expression, and returns as for `pattern`.

    `through` names the ops that may stand between those of the expression, and `where` is a condition on the
    whole match. The pass never meets GSPMD, and with `--verbose` it says why each near miss failed.
    """

    def decorate(function: Callable[[Match], Any]) -> type[Pattern]:
        def explains_misses() -> bool:
            return not made.name.startswith("_") and is_heard(_LOG)

        def may_match(op: Op) -> bool:
            return bool(through) or expression._may_match_at(op) or explains_misses()

        def offer(op: Op) -> Any:
            if found := expression.match(op, through, where):
                return function(found)
            if explains_misses():
                miss = expression.attempt(op, through, where)
                if isinstance(miss, Miss) and miss.is_near:
                    remark(_LOG, op.location, f"{made.name} nearly matches here, but {miss}", about=op)
            return None

        roots = expression.root_names
        roots += ("func.call",) if roots and Through.CALLS in through else ()
        made = _pass_of(function, name, rule=offer, op_names=roots, target=None, requires=Requires.SHARDY)
        made._may_match = staticmethod(may_match)
        return made

    return decorate


def _pass_of(function: Callable[..., Any], name: str | None, **members: Any) -> type[Pattern]:
    members |= {
        "name": name or re.sub(r"(?<!^)_", "-", function.__name__),
        "rule": staticmethod(members["rule"]),
        "__doc__": inspect.getdoc(function)
        or f"Rewrite {members['target'] or ', '.join(members['op_names']) or 'ops'}.",
        "__module__": function.__module__,
    }
    return dataclass(frozen=True)(type(function.__name__, (Pattern,), members))


class Rewrite(NamedTuple):
    """One application of a `pattern`, by its name, to an `op` of some name at a `location`."""

    pattern: str
    op: str
    location: SourceLocation


def apply_patterns(
    module: Module,
    patterns: Sequence[type[Pattern]],
    *,
    max_rounds: int = _DEFAULT_MAX_ROUNDS,
    tidy: Callable[[Module], object] | None = None,
) -> list[Rewrite]:
    """Rewrite `module` in place until no pattern matches, and return what matched.

    Rules that never end are an error: those that rewrite one place more than `max_rounds` times, and those
    that keep adding ops, to more than `max_rounds` times the module's size, or to their own output for more
    than `max_rounds` generations and then as many eighths of a second.

    `tidy(module)` runs after each sweep that rewrote something, and the rules then see what it did.
    """
    require_module(module)
    _check(patterns, module, max_rounds)
    driver = _Driver(module, patterns, max_rounds)
    # A private pattern is one of a pass's many rules, and that pass says what they did.
    shown = {pattern.name: None for pattern in patterns if not pattern.name.startswith("_")}
    with gathering_remarks():
        while driver.sweep():
            if tidy:
                tidy(module)
        if is_heard(_LOG):
            for rewrite in driver.rewrites:
                if rewrite.pattern in shown:
                    remark(_LOG, rewrite.location, f"{rewrite.pattern} rewrote this {rewrite.op}")
    counts = Counter(rewrite.pattern for rewrite in driver.rewrites)
    for name in shown:
        say(_LOG, f"{name}: {counts[name]} rewritten, {driver.declined[name]} declined")
    return driver.rewrites


def _check(patterns: Sequence[type[Pattern]], module: Module, max_rounds: int) -> None:
    if max_rounds < 1:
        raise HlopassError(f"max-rounds must be at least 1, not {max_rounds}")
    for pattern in patterns:
        if not (isinstance(pattern, type) and issubclass(pattern, Pattern)):
            raise TypeError(f"{pattern!r} is not a pattern; decorate it with @hlopass.pattern(...)")
        for op_name in pattern.op_names:
            if not module.context.is_registered_operation(op_name):
                raise HlopassError(
                    f"the pattern '{pattern.name}' is for '{op_name}', and there is no such op"
                )


class _Before(NamedTuple):
    """What has to be known of an op after a rule has run, which may have erased it."""

    name: str
    inputs: list[ir.Value]
    readers: list[tuple[ir.Operation, int]]
    frontend: dict[str, Any]

    @classmethod
    def of(cls, op: Op) -> _Before:
        raw = op.raw
        readers = [(use.owner.operation, use.operand_number) for result in raw.results for use in result.uses]
        frontend = op.attributes.frontend if FRONTEND_ATTRIBUTES in raw.attributes else {}
        return cls(raw.name, inputs_of(raw), readers, frontend)


class _Driver:
    def __init__(self, module: Module, patterns: Sequence[type[Pattern]], max_rounds: int) -> None:
        self.rewrites: list[Rewrite] = []
        self.declined = Counter[str]()
        self._module, self._effects, self._ops = module, Effects(module), module.find()
        self._runaways = Runaways(max_rounds, len(self._ops))
        self._for_any = [pattern for pattern in patterns if not pattern.op_names]
        names = {name for pattern in patterns for name in pattern.op_names}
        self._by_name = {
            name: [pattern for pattern in patterns if name in pattern.op_names or not pattern.op_names]
            for name in names
        }
        self._known: set[Op] = set()
        self._worklist: deque[Op] = deque()
        self._waiting: set[Op] = set()

    def sweep(self) -> bool:
        """Offer every op, and whatever the rewrites touch. Return whether any was rewritten."""
        ops, count = self._module.find() if self.rewrites else self._ops, len(self.rewrites)
        self._known.update(ops)
        self.declined.clear()
        self._enqueue(ops)
        while self._worklist:
            op = self._worklist.popleft()
            self._waiting.discard(op)
            if not op.is_erased:
                self._offer(op)
        return len(self.rewrites) > count

    def _enqueue(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op not in self._waiting and not op.is_erased and (self._for_any or op.name in self._by_name):
                self._waiting.add(op)
                (self._worklist.appendleft if self._runaways.is_suspect(op) else self._worklist.append)(op)

    def _offer(self, op: Op) -> None:
        """Give the op to each of its patterns, until one rewrites it."""
        before = None
        for pattern in self._by_name.get(op.name, self._for_any):
            if pattern._may_match and not pattern._may_match(op):
                self.declined[pattern.name] += 1
            elif pattern.target is None or pattern.target == op.target:
                before = before or _Before.of(op)
                returned = _call_rule(pattern, op)
                values = None if returned is None else _values(returned, op, pattern.name)
                if op.is_erased or not (values is None or (values and values == op.results)):
                    self._apply(pattern, op, before, values)
                    return
                self.declined[pattern.name] += 1

    def _apply(self, pattern: type[Pattern], op: Op, before: _Before, values: list[ir.Value] | None) -> None:
        module, (name, inputs, readers, frontend) = self._module, before
        self.rewrites.append(Rewrite(pattern.name, name, op.location))
        if values is not None:
            replace_op(op, values)
        users = [(Op(user, module), index) for user, index in readers if not Op(user, module).is_erased]
        made, read = self._new_ops([*(values or ()), *(user.raw.operands[index] for user, index in users)])
        inherit_frontend_attributes(frontend, made)
        producers = [Op(raw, module) for raw in map(defining_op, inputs) if raw is not None]
        erased_before = len(module._erased)
        erase_if_dead(producers, self._effects)
        growth = len(made) - 1 - (len(module._erased) - erased_before)
        made += [inner for outer in made if not outer.is_erased for inner in outer.find()]
        self._runaways.note(pattern.name, op, frozenset([*read, *users]), made, growth)
        self._enqueue([*made, *(user for user, _ in users), *producers])

    def _new_ops(self, values: Sequence[ir.Value]) -> tuple[list[Op], set[ir.Value]]:
        """Return the ops that a rule made for these values, producers first, and the old values read."""
        made, read, pending = [], set(), list(values)
        while pending:
            value = pending.pop()
            raw = defining_op(value)
            if raw is None or (op := Op(raw, self._module)) in self._known:
                read.add(value)
            else:
                self._known.update([op, *op.find()] if len(raw.regions) else [op])
                made.append(op)
                pending += inputs_of(raw)
        return made[::-1], read - {result for op in made for result in op.raw.results}


def _call_rule(pattern: type[Pattern], op: Op) -> Any:
    token = MATCHED_OP.set(op)
    try:
        with op.building():
            return pattern.rule(op)
    except HlopassError as error:
        error.location = error.location or op.location
        raise
    except Exception as error:
        raise op.error(
            f"the pattern '{pattern.name}' raised {summary(error)}", *user_frames(error)
        ) from error
    finally:
        MATCHED_OP.reset(token)


def _values(returned: Any, op: Op, name: str) -> list[ir.Value]:
    items = returned.results if isinstance(returned, Op | ir.OpView | ir.Operation) else returned
    values = list(items) if isinstance(items, list | tuple | ir.OpResultList | ir.OpOperandList) else [items]
    values = [item.result if isinstance(item, Op | ir.OpView | ir.Operation) else item for item in values]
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
