"""Finds and names the state of a step: the tensors that it keeps from one call to the next.

They are the weights and buffers of its modules, the state of its optimizers, the tensors in its plain
objects, such as a cache of keys and values, and any tensors given by themselves.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from hlopass.analysis import Role
from hlopass.compat import pytorch
from hlopass.compat.pytorch import pytree
from hlopass.errors import HlopassError
from hlopass.torch.state._trees import Tree


@dataclass
class Entry:
    """One tensor of the state."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    """A tied weight has several. The first is the one that the module uses."""
    holders: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """The dictionaries in which its owners keep it, each with the key."""
    weight: Any = None
    """If it is a gradient or an optimizer's state, the weight that it is about."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def role(self) -> Role:
        """What the tensor is to the step. A buffer, such as a rotary embedding's table, is no weight."""
        if self.weight is not None:
            return Role.OPTIMIZER_STATE
        is_weight = self.tensor.requires_grad or isinstance(self.tensor, torch.nn.Parameter)
        return Role.WEIGHT if is_weight else Role.OTHER


class State:
    """The modules, optimizers, tensors and plain objects that the user gave as `state`."""

    def __init__(self, members: Any, function: Callable[..., Any] | None = None) -> None:
        """The traced `function` is a member too, if it is a module."""
        self.optimizers: list[torch.optim.Optimizer] = []
        self.objects: dict[str, Any] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        modules: dict[str, torch.nn.Module] = {}
        for path, member in pytree.tree_leaves_with_path(members):
            name = pytree.keystr(path).translate({ord("["): ".", ord("]"): "", ord("'"): ""})[1:]
            if isinstance(member, torch.nn.Module):
                if member is not function:
                    modules[name] = member
            elif isinstance(member, torch.optim.Optimizer):
                self.optimizers.append(member)
            elif isinstance(member, torch.Tensor):
                self._tensors[f"state.{name}".rstrip(".")] = member
            elif Tree(member, name).objects:
                self.objects[f"state.{name}".rstrip(".")] = member
            elif not isinstance(member, LRScheduler | None):
                raise HlopassError(
                    f"state takes modules, optimizers, tensors and objects, not a {type(member).__name__}"
                )
        if isinstance(function, torch.nn.Module):
            modules = {"": function, **modules}
        elif len(modules) == 1:
            modules = {"": next(iter(modules.values()))}
        self.roots = modules
        """The modules by the prefix of their weights' names. One alone has none."""

    def modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for prefix, root in self.roots.items():
            yield from root.named_modules(prefix=prefix, remove_duplicate=False)

    def groups(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each optimizer's parameter groups, with their names."""
        for number, optimizer in enumerate(self.optimizers):
            for index, group in enumerate(optimizer.param_groups):
                yield f"optimizer{number or ''}.param_groups[{index}]", group

    def trees(self) -> list[Tree]:
        """Return what the plain objects hold now."""
        return [Tree(member, name) for name, member in self.objects.items()]

    def tree_of(self, value: Any, name: str) -> Tree:
        """Take a value apart, but leave the state's objects whole, since their tensors are the state's."""
        return Tree(value, name, list(map(id, self.objects.values())))

    def module_paths(self) -> dict[int, str]:
        """Return each module's first path, by its id."""
        return {id(module): path for path, module in reversed(list(self.modules()))}

    def joined_by(self, modules: Iterable[Any], optimizers: Iterable[Any]) -> State:
        """Return the state with those of these modules and optimizers that it lacks."""
        joined, known = copy.copy(self), self.module_paths()
        joined.optimizers = self.optimizers + [other for other in optimizers if other not in self.optimizers]
        others = [module for module in modules if id(module) not in known]
        joined.roots = dict(self.roots)
        for module in others:
            names = ["" if len(others) == 1 and not self.roots else type(module).__name__]
            names += [f"{type(module).__name__}{number}" for number in range(1, len(joined.roots) + 1)]
            joined.roots[next(name for name in names if name not in joined.roots)] = module
        return joined

    def entries(self, *, has_gradients: bool = False) -> list[Entry]:
        """Return the tensors. They are found afresh, since loading a checkpoint replaces an optimizer's."""
        found: dict[int, Entry] = {}

        def note(name: str, tensor: torch.Tensor, weight: torch.Tensor | None = None) -> Entry:
            entry = found.setdefault(id(tensor), Entry(tensor, weight=weight))
            entry.names.append(name)
            return entry

        modules = list(self.modules())
        for holder_of in (pytorch.parameters_of, pytorch.buffers_of):
            for path, module in modules:
                for key, tensor in (holder := holder_of(module)).items():
                    if tensor is not None:
                        note(f"{path}.{key}" if path else key, tensor).holders.append((holder, key))
        for name, tensor in self._tensors.items():
            note(name, tensor)
        for leaf in (leaf for tree in self.trees() for leaf in tree.tensors):
            note(leaf.name, leaf.value)
        for name, group in self.groups():
            for index, weight in enumerate(group["params"]):
                if id(weight) not in found:
                    note(f"{name}.params[{index}]", weight)
        for optimizer in self.optimizers:
            for weight in weights_of(optimizer):
                for key, tensor in (holder := optimizer.state.get(weight, {})).items():
                    if isinstance(tensor, torch.Tensor):
                        note(f"{found[id(weight)].name}.{key}", tensor, weight).holders.append((holder, key))
        if has_gradients:
            for entry in list(found.values()):
                if entry.tensor.requires_grad and entry.tensor.is_leaf and entry.tensor.grad is not None:
                    note(f"{entry.name}.grad", entry.tensor.grad, entry.tensor)
        return list(found.values())


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
