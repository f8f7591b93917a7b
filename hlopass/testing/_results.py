"""The assertion that a rewrite kept a program's meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import hlopass

if TYPE_CHECKING:
    from hlopass.ir import Module
    from hlopass.runtime.checking import Adapted


def assert_same_results(
    before: Module,
    after: Module | Adapted,
    inputs: Sequence[Any] | None = None,
    *,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run both modules as `hlopass.check` does. A comparison that says nothing fails too."""
    __tracebackhide__ = True
    comparison = hlopass.check(before, after, inputs, seed=seed, rtol=rtol, atol=atol)
    if not comparison:
        problem = (
            "the modules compute different results" if comparison.differs else "the comparison says nothing"
        )
        raise AssertionError(f"{problem}:\n{comparison}")
