"""Finds and names what a checkpoint holds of the objects that `save` and `load` are given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch

from hlopass.compat import pytorch
from hlopass.compat.pytorch import pytree
from hlopass.errors import HlopassError
from hlopass.torch.state import Entry, State

_EXTRA_STATE = "_extra_state"


class Stateful(NamedTuple):
    """Anything whose state is plain data, with the two functions that get and set it."""

    owner: Any
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    @property
    def kind(self) -> str:
        """The name of its class. An optimizer counts as the one that it wraps."""
        inner = getattr(self.owner, "optimizer", self.owner) if self.is_optimizer else self.owner
        return type(inner).__name__

    @property
    def is_optimizer(self) -> bool:
        return isinstance(self.owner, torch.optim.Optimizer)


class Members:
    def __init__(self, given: Any) -> None:
        has_tensors = torch.nn.Module | torch.optim.Optimizer | torch.Tensor
        self.state = State(
            pytree.tree_map(lambda leaf: leaf if isinstance(leaf, has_tensors) else None, given)
        )
        self.entries = [entry for entry in self.state.entries() if entry.weight is None]
        """The weights, the buffers and the tensors that were given by themselves."""
        self.objects: dict[str, Stateful] = {}
        """They are named by their kind and not by their place, so that a load may take only some."""
        for leaf in pytree.tree_leaves(given):
            if not isinstance(leaf, torch.nn.Module | torch.Tensor | None):
                stateful = _stateful(leaf)
                name = unused("optimizer" if stateful.is_optimizer else stateful.kind, self.objects)
                self.objects[name] = stateful
        for path, module in self.state.modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                name = f"{path}.{_EXTRA_STATE}".lstrip(".")
                self.objects[name] = Stateful(module, module.get_extra_state, module.set_extra_state)
        self._names = {id(entry.tensor): entry.name for entry in self.entries}
        self._persistent = set(self._ids_in_state_dicts())
        if not (self.entries or self.objects):
            raise HlopassError("a checkpoint needs a module, an optimizer or a tensor, and was given none")

    def _ids_in_state_dicts(self) -> Iterator[int]:
        by_name = {name: entry.tensor for entry in self.entries for name in entry.names}
        for prefix, root in self.state.roots.items():
            for name, value in root.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True).items():
                if (known := id(by_name.get(name, value))) in self._names:
                    yield known
                elif not name.endswith(_EXTRA_STATE):
                    raise HlopassError(
                        f"'{name}' is in a module's state_dict(), and is no parameter or buffer"
                    )

    def is_in_model(self, entry: Entry) -> bool:
        """Whether it is one of the tensors that other libraries expect of a saved model."""
        is_parameter = bool(entry.holders) and isinstance(entry.tensor, torch.nn.Parameter)
        return is_parameter or id(entry.tensor) in self._persistent

    def is_derived(self, entry: Entry) -> bool:
        """Whether it is a buffer that is not persistent, which its module computes when it is built."""
        return bool(entry.holders) and not self.is_in_model(entry)

    def weights_by_name(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        """Return the weights of each of an optimizer's groups."""
        groups = optimizer.param_groups
        return [{self._names[id(weight)]: weight for weight in group["params"]} for group in groups]


def _stateful(member: Any) -> Stateful:
    if isinstance(member, pytorch.Generator):
        return Stateful(member, member.get_state, member.set_state)
    if hasattr(member, "state_dict") and hasattr(member, "load_state_dict"):
        return Stateful(member, member.state_dict, member.load_state_dict)
    raise HlopassError(
        f"a checkpoint cannot hold a {type(member).__name__}",
        notes=["it takes modules, tensors, generators, and objects with state_dict() and load_state_dict()"],
    )


def unused(name: str, taken: Container[str]) -> str:
    """Return the name, with a number after it if it is taken."""
    candidates = (f"{name}{number or ''}" for number in itertools.count())
    return next(candidate for candidate in candidates if candidate not in taken)
