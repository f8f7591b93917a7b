"""Finds the state that an optimizer starts from, so that its first step is the same program as the others.

An optimizer makes its state during its first step. So a copy of it takes a step on a tiny weight, and is
watched.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hlopass.errors import HlopassError


class _Recipe(NamedTuple):
    """A tensor of state that is filled with one value."""

    value: Any
    dtype: Any
    shape: tuple[int, ...]
    """It is given for the tiny weight, whose dimension `d` has the size `d + 2`."""

    def made_for(self, weight: Any) -> Any:
        shape = [1 if size == 1 else weight.shape[size - 2] for size in self.shape]
        device = "meta" if weight.is_meta else "cpu"
        return torch.full((), self.value, dtype=self.dtype, device=device).expand(shape)


def initial_states(optimizer: Any) -> dict[int, dict[str, Any]]:
    """Return the state of each weight that has none yet, by the weight's id. The tensors take no memory."""
    states = {}
    for group in optimizer.param_groups:
        recipes: dict[tuple[int, Any], dict[str, _Recipe]] = {}
        for weight in group["params"]:
            if weight.requires_grad and not optimizer.state.get(weight):
                if (kind := (weight.ndim, weight.dtype)) not in recipes:
                    with torch.device("cpu"):
                        recipes[kind] = _recipes(optimizer, group, *kind)
                states[id(weight)] = {key: each.made_for(weight) for key, each in recipes[kind].items()}
    return states


class _FirstValues(dict[str, Any]):
    def __init__(self) -> None:
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self.first.setdefault(key, value.clone() if isinstance(value, torch.Tensor) else value)
        super().__setitem__(key, value)


def _recipes(optimizer: Any, group: Mapping[str, Any], rank: int, dtype: Any) -> dict[str, _Recipe]:
    zeros, watched = torch.zeros([size + 2 for size in range(rank)], dtype=dtype), _FirstValues()
    _step(optimizer, group, zeros, watched)
    for key, value in (first := watched.first).items():
        if not isinstance(value, torch.Tensor):
            raise HlopassError(f"{type(optimizer).__name__} keeps its '{key}' in Python, and not in a tensor")
    recipes = {
        key: _Recipe(each.flatten()[0].item(), each.dtype, tuple(each.shape)) for key, each in first.items()
    }
    if group.get("lr") == 0:  # At the start of a warm-up any two steps are alike, so try another rate.
        _recipes(optimizer, {**group, "lr": 1.0}, rank, dtype)
    given = {key: recipe.made_for(zeros).clone() for key, recipe in recipes.items()}
    if not torch.equal(_step(optimizer, group, zeros + 1, {}), _step(optimizer, group, zeros + 1, given)):
        raise HlopassError(
            f"the first step of this {type(optimizer).__name__} is another computation than its later ones",
            notes=["take one step eagerly, so that it has its state"],
        )
    return recipes


def _step(optimizer: Any, group: Mapping[str, Any], value: Any, state: dict[str, Any]) -> Any:
    """Return the weight after a step, in which both it and its gradient are `value`."""
    weight, probe = value.clone().requires_grad_(), copy.copy(optimizer)
    weight.grad = value.clone()
    # A copy lacks the attributes of a subclass. It must lack `step`, which a scheduler has bound to the
    # original.
    vars(probe).update({name: each for name, each in vars(optimizer).items() if not hasattr(probe, name)})
    probe.param_groups = [{**group, "params": [weight]}]
    probe.state = defaultdict(dict, {weight: state})
    probe.step(lambda: value.sum())  # Some optimizers need a closure.
    return weight.detach()
