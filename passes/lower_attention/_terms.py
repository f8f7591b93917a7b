"""The composites for an attention whose masks and biases are operands, which are called its *terms*."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hlopass.ir import Op

BIASED_FORWARD, BIASED_BACKWARD = "hlopass.biased_attention", "hlopass.biased_attention_backward"


class Term(enum.StrEnum):
    """What is done to the logits."""

    ADD = "add"
    """They become `logits + bias`."""
    ADD_WHERE = "add_where"
    """They become `logits + where(mask, bias, fill)`."""
    KEEP = "keep"
    """They become `where(mask, logits, fill)`."""


@dataclass(frozen=True)
class Terms:
    """The attributes of both composites. One that is None is left out."""

    terms: tuple[Term, ...]
    fills: tuple[float, ...]
    cap: float | None = None
    is_safe: bool = False
    """Whether a row of minus infinities has weights of zero, and not NaN."""
    precision: str | None = None
    gradient_of: int | None = None
    """The number of the term whose bias gets a gradient."""
    summed: tuple[int, ...] | None = None
    """The dimensions of the scores that this gradient is summed over."""

    @classmethod
    def of(cls, composite: Op) -> Terms:
        try:
            given = dict(composite.attributes.get("composite_attributes", {}))
            given |= {name: tuple(given[name]) for name in ("fills", "summed") if name in given}
            return cls(tuple(map(Term, given.pop("terms"))), **given)
        except (KeyError, TypeError, ValueError) as error:
            raise composite.error(f"these are not the attributes of {composite.target}: {error}") from None

    def attributes(self) -> dict[str, Any]:
        given = asdict(self) | {"terms": [each.value for each in self.terms]}
        return {name: value for name, value in given.items() if value not in (None, ())}

    def with_operands(self, operands: Sequence[Any]) -> Iterator[tuple[Term, Any, Any, float]]:
        """Yield each term with its mask, its bias and its fill. It has None for an operand that it lacks."""
        remaining = iter(operands)
        for term, fill in zip(self.terms, self.fills, strict=True):
            mask = None if term is Term.ADD else next(remaining)
            yield term, mask, None if term is Term.KEEP else next(remaining), fill
