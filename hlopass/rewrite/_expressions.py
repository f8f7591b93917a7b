"""The expressions, and the search that matches them. It backtracks over alternatives and operand orders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hlopass.analysis import Constants, Effects, Trait, ops_with
from hlopass.errors import abridged
from hlopass.ir import Array, Op, Value
from hlopass.rewrite._match import Match, Miss, Spot, Through, trail


class _Progress(NamedTuple):
    """What has matched so far. It is never changed, so that backtracking needs no undoing."""

    captures: Mapping[str, Any]
    ops: tuple[Op, ...] = ()
    skipped: tuple[Op, ...] = ()
    spots: tuple[tuple[str, Spot], ...] = ()
    """Where each capture matched."""


@dataclass
class _Attempt:
    """One search for a match, and the failure at which most ops had matched, with its reason and place."""

    through: Through
    furthest: tuple[int, str, Op | Value] | None = None

    def fail(self, state: _Progress, where: Op | Value, reason: str) -> None:
        if self.furthest is None or len(state.ops) >= self.furthest[0]:
            self.furthest = len(state.ops), reason, where

    def capture(self, state: _Progress, name: str | None, found: Any, spot: Spot) -> Iterator[_Progress]:
        """Yield the progress with `name` captured, unless it has already captured something else."""
        if name is None:
            yield state
            return
        if name in state.captures:
            # A function's value is another one in each of its calls.
            is_in_same_call = not isinstance(found, Value) or dict(state.spots)[name].calls == spot.calls
            if not (is_in_same_call and _is_same(state.captures[name], found)):
                self.fail(state, spot.value, f"'{name}' is not the same value each time")
                return
        yield _Progress(
            {**state.captures, name: found}, state.ops, state.skipped, (*state.spots, (name, spot))
        )


class Expression(ABC):
    """A description of how a value is computed. `a | b` matches what either does."""

    def __or__(self, other: Expression) -> Expression:
        return _Either(self, other)

    @property
    def root_names(self) -> tuple[str, ...]:
        """The names of the ops at which the expression can match. It is empty if any will do."""
        return ()

    def match(
        self, op: Op, through: Through = Through.NOTHING, where: Callable[[Match], object] | None = None
    ) -> Match | None:
        """Return the first match at `op` that satisfies `where`, or None."""
        return self._first_match(op, _Attempt(through), where)

    def attempt(
        self, op: Op, through: Through = Through.NOTHING, where: Callable[[Match], object] | None = None
    ) -> Match | Miss:
        """Do as `match` does, but say why if there is no match."""
        if found := self._first_match(op, search := _Attempt(through), where):
            return found
        count, reason, place = search.furthest or (0, f"'{op.name}' has no result", op)
        location = (place if isinstance(place, Op) else place.producer or place.region.op).location
        return Miss(reason, location, count, count >= max(2, self._fewest_ops() / 2))

    def _first_match(self, op: Op, search: _Attempt, where: Callable[[Match], object] | None) -> Match | None:
        # A rule replaces the root, so only a call that does nothing but give one value is seen through there.
        enters = op.name == "func.call" and Through.CALLS in search.through and len(op.results) == 1
        at_root = Through.CALLS if enters and op not in Effects.of(op.module) else Through.NOTHING
        for result in op.results[:1]:
            for spot, skipped in trail(Spot(result), at_root):
                for state in self._at(spot, _Progress({}, skipped=skipped), search):
                    found = Match(op, *state)
                    if where is None or where(found):
                        return found
                    search.fail(state, op, f"the condition {_name_of(where)} is false")
        return None

    def _behind(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]:
        """Match at the spot, or at any that lies behind it through ops that may be skipped."""
        if not search.through:
            yield from self._at(spot, state, search)
            return
        for behind, skipped in trail(spot, search.through):
            yield from self._at(behind, state._replace(skipped=state.skipped + skipped), search)

    def _may_match_at(self, op: Op) -> bool:
        """Whether the names of the ops allow a match here. That turns most places down at little cost."""
        return True

    def _may_match(self, value: Value) -> bool:
        return True

    @abstractmethod
    def _at(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]: ...

    def _fewest_ops(self) -> int:
        return 0


def op(
    name: str | Sequence[str],
    *operands: Expression,
    capture: str | None = None,
    where: Callable[[Op], object] | None = None,
    **attributes: Any,
) -> Expression:
    """Match an op with these operands, in either order if it commutes. Without operands, any will do.

    `name` may be several, and one without a dialect is StableHLO's. `attributes` must equal the op's, as
    Python values.
    """
    given = [name] if isinstance(name, str) else name
    names = tuple(spelled if "." in spelled else f"stablehlo.{spelled}" for spelled in given)
    return _OpExpression(names, operands, capture, where, attributes)


def value(capture: str | None = None, where: Callable[[Value], object] | None = None) -> Expression:
    """Match any value that is in reach of the root, and so is not inside a function that was seen through."""
    return _ValueExpression(capture, where)


def constant(
    equal_to: Any = None, capture: str | None = None, where: Callable[[Array], object] | None = None
) -> Expression:
    """Match a value that constants determine.

    One element that is repeated is captured as an array of rank 0.
    """
    return _ConstantExpression(equal_to, capture, where)


@dataclass(frozen=True, eq=False)
class _OpExpression(Expression):
    names: tuple[str, ...]
    operands: tuple[Expression, ...]
    capture: str | None
    where: Callable[[Op], object] | None
    attributes: Mapping[str, Any]

    @property
    def root_names(self) -> tuple[str, ...]:
        return self.names

    def _may_match(self, value: Value) -> bool:
        return (found := value.producer) is not None and self._may_match_at(found)

    def _may_match_at(self, op: Op) -> bool:
        if op.name not in self.names:
            return False
        operands = op.operands if self.operands else []
        orders = (operands, operands[::-1]) if op.name in ops_with(Trait.COMMUTATIVE) else (operands,)
        return any(self._may_take(order) for order in orders)

    def _may_take(self, operands: Sequence[Value]) -> bool:
        taken: dict[Expression, Value] = {}
        for expression, operand in zip(self.operands, operands):
            is_repeated = isinstance(expression, _ValueExpression) and expression.capture is not None
            if not expression._may_match(operand) or (
                is_repeated and taken.setdefault(expression, operand) != operand
            ):
                return False
        return True

    def _fewest_ops(self) -> int:
        return 1 + sum(operand._fewest_ops() for operand in self.operands)

    def _at(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]:
        found = spot.value.producer
        if found is None or found.name not in self.names:
            what = f"'{found.name}'" if found else "an argument"
            search.fail(
                state, spot.value, f"there is {what} in place of {' or '.join(map(repr, self.names))}"
            )
            return
        state = state._replace(ops=(*state.ops, found))
        if objection := self._objection(found):
            search.fail(state, found, objection)
            return
        spots = [spot.operand(found, position) for position in range(len(self.operands))]
        commutes = found.name in ops_with(Trait.COMMUTATIVE)
        is_symmetric = commutes and len(spots) == 2 and spots[0].value != spots[1].value
        for captured in search.capture(state, self.capture, spot.value, spot):
            for order in (spots, spots[::-1]) if is_symmetric else (spots,):
                yield from _all_of(self.operands, order, captured, search)

    def _objection(self, found: Op) -> str | None:
        if self.operands and len(found.operands) != len(self.operands):
            return f"'{found.name}' has {len(found.operands)} operands in place of {len(self.operands)}"
        for key, wanted in self.attributes.items():
            if not np.array_equal(actual := found.attributes.get(key), wanted):
                return f"'{found.name}' has {key} = {actual} in place of {wanted}"
        if self.where and not self.where(found):
            return f"the condition {_name_of(self.where)} is false for '{found.name}'"
        return None


@dataclass(frozen=True, eq=False)
class _ValueExpression(Expression):
    capture: str | None
    where: Callable[[Value], object] | None

    def _at(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]:
        if spot.calls and self.capture is not None:
            search.fail(state, spot.value, f"'{self.capture}' is inside @{spot.calls[-1].target}")
        elif self.where and not self.where(spot.value):
            search.fail(state, spot.value, f"the condition {_name_of(self.where)} is false")
        else:
            yield from search.capture(state, self.capture, spot.value, spot)


@dataclass(frozen=True, eq=False)
class _ConstantExpression(Expression):
    equal_to: Any
    capture: str | None
    where: Callable[[Array], object] | None

    def _at(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]:
        constants = Constants(spot.value.module)
        element = constants.element(spot.value)
        array = constants[spot.value] if element is None else element
        if array is None:
            search.fail(state, spot.value, "there is a computed value in place of a constant")
        elif self.equal_to is not None and not _equals_throughout(array, spot.value.shape, self.equal_to):
            found = abridged(str(array))
            search.fail(state, spot.value, f"the constant is {found} in place of {self.equal_to}")
        elif self.where and not self.where(array):
            search.fail(state, spot.value, f"the condition {_name_of(self.where)} is false")
        else:
            yield from search.capture(state, self.capture, array, spot)


@dataclass(frozen=True, eq=False)
class _Either(Expression):
    first: Expression
    second: Expression

    @property
    def root_names(self) -> tuple[str, ...]:
        first, second = self.first.root_names, self.second.root_names
        return tuple(dict.fromkeys(first + second)) if first and second else ()

    def _fewest_ops(self) -> int:
        return min(self.first._fewest_ops(), self.second._fewest_ops())

    def _may_match(self, value: Value) -> bool:
        return self.first._may_match(value) or self.second._may_match(value)

    def _may_match_at(self, op: Op) -> bool:
        return self.first._may_match_at(op) or self.second._may_match_at(op)

    def _at(self, spot: Spot, state: _Progress, search: _Attempt) -> Iterator[_Progress]:
        yield from self.first._at(spot, state, search)
        yield from self.second._at(spot, state, search)


def _all_of(
    expressions: Sequence[Expression], spots: Sequence[Spot], state: _Progress, search: _Attempt
) -> Iterator[_Progress]:
    if not expressions:
        yield state
        return
    for further in expressions[0]._behind(spots[0], state, search):
        yield from _all_of(expressions[1:], spots[1:], further, search)


def _equals_throughout(array: Array, shape: tuple[int, ...], wanted: Any) -> bool:
    try:
        return bool((array == (np.broadcast_to(wanted, shape) if np.ndim(wanted) else wanted)).all())
    except ValueError:  # It is of another shape.
        return False


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) or isinstance(b, Value):
        return isinstance(a, Value) and isinstance(b, Value) and bool(a == b)
    return bool(np.array_equal(a, b))


def _name_of(condition: Callable[..., object]) -> str:
    code = getattr(condition, "__code__", None)
    if code is not None and code.co_name == "<lambda>":
        return f"on line {code.co_firstlineno}"
    return getattr(condition, "__name__", repr(condition))
