"""Numbers the distinct ops and types of a module, so that a large graph is labelled with integers alone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from hlopass.analysis import Effects, EqualOps
from hlopass.dialects import ir
from hlopass.ir import Module, Op


class Kind(NamedTuple):
    """What equal ops have in common."""

    number: int | None
    """It is None for an op that equals no other."""
    result_types: list[int]
    has_effect: bool


class Kinds:
    def __init__(self, module: Module) -> None:
        self._equal, self._effects = EqualOps(module), Effects(module)
        self._kinds: dict[Hashable, Kind] = {}
        self._types: dict[ir.Type, int] = {}

    def number_of(self, type: ir.Type) -> int:
        return self._types.setdefault(type, len(self._types))

    def of_plumbing(self, op: Op) -> Kind:
        """What this pass made is never matched, which spares reading its attributes."""
        return Kind(None, list(map(self.number_of, op.result_types)), has_effect=False)

    def of(self, op: Op) -> Kind:
        key = self._equal.key(op)
        if key is None or (kind := self._kinds.get(key)) is None:
            number = None if key is None else len(self._kinds)
            kind = self._kinds[key] = Kind(
                number, list(map(self.number_of, op.result_types)), op in self._effects
            )
        return kind
