"""What every kernel for Triton tells Pallas."""

from __future__ import annotations

from typing import Any


def triton_settings(*, interprets: bool) -> dict[str, Any]:
    """Return arguments for `pallas_call`. Interpreting needs no Triton, which the newest jax lacks."""
    if interprets:
        return {"interpret": True}
    from jax.experimental.pallas import triton

    return {"compiler_params": triton.CompilerParams(num_warps=4, num_stages=2)}
