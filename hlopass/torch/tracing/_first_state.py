"""Finds the tensors that an optimizer makes in its first step, so that an exported module can take them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from hlopass.compat.dispatch_keys import unnoticed
from hlopass.errors import HlopassError


def first_state(optimizer: Any, group: Mapping[str, Any], weight: Any) -> dict[str, Any]:
    """Return the state that a copy of the optimizer gives a meta tensor like this weight."""
    name = type(optimizer).__name__
    if group.get("dampening") and group.get("momentum"):
        raise HlopassError(
            f"the first step of this {name} is another computation than its later ones",
            notes=["take one step eagerly, so that it has its state"],
        )
    with unnoticed():
        twin, rehearsal = torch.empty(weight.shape, dtype=weight.dtype, device="meta"), copy.copy(optimizer)
        twin.requires_grad_().grad = torch.empty_like(twin)
        # A copy lacks the attributes of a subclass. It must lack `step`, which a scheduler has bound to the
        # original.
        vars(rehearsal).update(
            {key: each for key, each in vars(optimizer).items() if not hasattr(rehearsal, key)}
        )
        rehearsal.param_groups, rehearsal.state = [{**group, "lr": 1.0, "params": [twin]}], defaultdict(dict)
        try:
            rehearsal.step(twin.sum)  # Some optimizers need a closure.
        except RuntimeError as error:
            if "meta tensor" not in str(error):
                raise
            raise HlopassError(
                f"{name} reads values, so it cannot be exported", notes=["jit runs it"]
            ) from None
    for key, value in (state := rehearsal.state[twin]).items():
        if not isinstance(value, torch.Tensor):
            raise HlopassError(f"{name} keeps its '{key}' in Python, and not in a tensor")
    return dict(state)
