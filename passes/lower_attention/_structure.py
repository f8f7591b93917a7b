"""The two composites, whose attributes say all that is known of an attention before it runs."""

from __future__ import annotations

import enum
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hlopass.ir import Op

FORWARD, BACKWARD = "hlopass.attention", "hlopass.attention_backward"
LOWEST = float(np.finfo(np.float32).min)
"""The log-sum-exp of a query that sees no key is near this."""


class EmptyRows(enum.StrEnum):
    """What the program gives for a query that sees no key."""

    IMPOSSIBLE = "impossible"
    ZERO = "zero"
    NAN = "nan"
    GATED_NAN = "gated_nan"
    """It is NaN, and so is the values' gradient, but no gradient reaches the scores."""
    MEAN = "mean"
    """It is the mean of all values, and no gradient reaches the scores."""
    MEAN_WITH_GRADIENT = "mean_with_gradient"


@dataclass(frozen=True)
class Structure:
    """The attributes of both composites. One that is None is left out."""

    behind: int | None = None
    """The most that a query's position may exceed that of a key which it sees."""
    ahead: int | None = None
    """The most that a key's position may exceed the query's. It is 0 for a causal mask."""
    cap: float | None = None
    empty_rows: EmptyRows = EmptyRows.IMPOSSIBLE
    precision: str | None = None

    @classmethod
    def of(cls, composite: Op) -> Structure:
        try:
            given = dict(composite.attributes.get("composite_attributes", {}))
            empty_rows = EmptyRows(given.pop("empty_rows", cls.empty_rows))
            return cls(**given, empty_rows=empty_rows)
        except (TypeError, ValueError) as error:
            raise composite.error(f"these are not the attributes of {composite.target}: {error}") from None

    def attributes(self) -> dict[str, Any]:
        given = asdict(self) | {"empty_rows": self.empty_rows.value}
        return {name: value for name, value in given.items() if value is not None}
