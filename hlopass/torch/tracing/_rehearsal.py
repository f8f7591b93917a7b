"""Lets a function run on the user's own objects, which an export makes inputs, and then restores them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch.optim.lr_scheduler import LRScheduler

from hlopass.analysis import Role
from hlopass.compat import pytorch, tensors
from hlopass.errors import HlopassError
from hlopass.support import replacing_attribute
from hlopass.torch.state import State, weights_of
from hlopass.torch.tracing._optimizers import first_state
from hlopass.torch.tracing._tracer import Input, Tracer

_Holder = tuple[dict[str, Any], str]
_ONE_CALL = "gradients do not last from one call of an export to the next; loop inside the function"


class Rehearsal(ExitStack):
    """A block after which the state has the attributes, tensors and gradients that it had before."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def __enter__(self) -> Self:
        containers = [container for tree in self.state.trees() for container in tree.containers]
        for _, module in self.state.modules():
            containers += [vars(module), pytorch.parameters_of(module), pytorch.buffers_of(module)]
        for container in containers:
            self.callback(_refill, container, container.copy())
        for entry in self.state.entries():
            if entry.tensor.is_leaf and entry.tensor.requires_grad:
                self.callback(setattr, entry.tensor, "grad", entry.tensor.grad)
        for optimizer in self.state.optimizers:
            for container in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
                self.callback(_refill, container, container.copy())
        if any("initial_lr" in group for _, group in self.state.groups()):
            for scheduler in (found for found in gc.get_objects() if issubclass(type(found), LRScheduler)):
                if getattr(scheduler, "optimizer", None) in self.state.optimizers:
                    self.enter_context(replacing_attribute(scheduler, "step", lambda *_, **__: None))
        return self

    def lend(self, tensor: torch.Tensor, stand_in: torch.Tensor) -> None:
        """Make the user's tensor be this stand-in meanwhile, so that it keeps its identity and its hooks."""
        tensors.exchange_contents(tensor, stand_in.requires_grad_(tensor.requires_grad and tensor.is_leaf))
        self.callback(tensors.exchange_contents, tensor, stand_in)
        tensors.attach_hooks_again(tensor)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


class TracedState(Rehearsal):
    """The inputs of an export, each with its stand-in. The state's own tensors are theirs meanwhile."""

    def __init__(self, state: State, tracer: Tracer) -> None:
        super().__init__(state)
        self.tracer = tracer
        self.inputs: list[Input] = []
        self._tensors: list[torch.Tensor] = []
        self._holders: dict[int, _Holder] = {}
        """Where to look for the last value of an input that the function can assign to."""
        self._names: dict[int, str] = {}
        self._attributes = [(path, module, dict(vars(module))) for path, module in state.modules()]
        self._groups: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._has_cleared = False

    def add(self, input: Input, holder: _Holder | None = None, stands_as: Any = None) -> torch.Tensor:
        """Return a stand-in. `stands_as` is the user's tensor that will be it, if there is one."""
        stand_in = self.tracer.stand_in(input.tensor).requires_grad_(input.tensor.requires_grad)
        if holder:
            self._holders[len(self.inputs)] = holder
        self.inputs.append(input)
        self._tensors.append(stand_in if stands_as is None else stands_as)
        return stand_in

    def last_values(self) -> list[torch.Tensor]:
        values = list(self._tensors)
        for index, (holder, key) in self._holders.items():
            values[index] = holder[key]
        return values

    def make_inputs(self, donated: Collection[str], *, is_kept: bool, is_frozen: bool) -> None:
        """Make inputs of the state's tensors and of its learning rates."""
        for entry in self.state.entries():
            tensor, self._names[id(entry.tensor)] = pytorch.plain_tensor(entry.tensor), entry.name
            is_donated = entry.name in donated
            input = Input(entry.names, tensor, entry.role, is_donated, is_frozen, is_kept, entry.weight)
            self.lend(tensor, self.add(input, next(iter(entry.holders), None), stands_as=tensor))
        for name, group in self.state.groups():
            self._prepare(name, group)
        for optimizer in self.state.optimizers:
            self.enter_context(optimizer.register_step_pre_hook(self._before_step))
        if self.state.optimizers:
            for owner in (*self.state.optimizers, *self.state.roots.values()):
                clear = partial(self._clear, owner.zero_grad)
                self.enter_context(replacing_attribute(owner, "zero_grad", clear))

    def _prepare(self, name: str, group: dict[str, Any]) -> None:
        """Have the optimizer work on one weight at a time, without reading a rate or a step count."""
        # Adam's capturable step divides by the learning rate, which gives NaN at the start of a warm-up.
        settings = {"foreach": False, "fused": False, "capturable": "amsgrad" not in group}
        group.update({key: value for key, value in settings.items() if key in group})
        if group.get("lr") is not None:
            group["lr"] = self.add(Input([f"{name}.lr"], torch.zeros((), dtype=torch.float32), Role.OTHER))
        self._groups.append((name, group, dict(group)))

    def _clear(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_cleared = True
        zero_grad(*args, **kwargs)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """Make inputs of the optimizer's first state. Only now is it known which weights have gradients."""
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        if not (has_closure or any(weight.grad is not None for weight in weights_of(optimizer))):
            raise HlopassError(
                "the function steps an optimizer whose weights have no gradient", notes=[_ONE_CALL]
            )
        for group in optimizer.param_groups:
            states: dict[Any, dict[str, Any]] = {}
            for weight in group["params"]:
                is_stepped = weight.grad is not None or (has_closure and weight.requires_grad)
                if is_stepped and not optimizer.state.get(weight):
                    if (kind := (weight.shape, weight.dtype)) not in states:
                        states[kind] = first_state(optimizer, group, weight)
                    self._give_state(optimizer.state[weight], weight, states[kind])

    def _give_state(self, holder: dict[str, Any], weight: torch.Tensor, state: dict[str, Any]) -> None:
        for key, tensor in state.items():
            name = f"{self._names[id(weight)]}.{key}"
            input = Input([name], tensor, Role.OPTIMIZER_STATE, is_state=True, weight=weight)
            holder[key] = self.add(input, (holder, key))

    def require_nothing_lost(self, gradients_read: Collection[int]) -> None:
        """Refuse a function whose next call would depend on something that is not among its results."""
        for name, group, before in self._groups:
            for key in (key for key in group if not _is_same(group[key], before.get(key))):
                raise HlopassError(f"the function sets {name}.{key}", notes=["set it between the calls"])
        for path, module, attributes in self._attributes:
            for name, value in attributes.items():
                if self.tracer.has_read(value) and vars(module).get(name) is not value:
                    raise HlopassError(
                        f"the function reads and replaces '{name}' of {path or 'the module'}",
                        notes=["register it as a buffer"],
                    )
        trained = [weight for optimizer in self.state.optimizers for weight in weights_of(optimizer)]
        if not self._has_cleared and any(weight.grad is not None for weight in trained):
            raise HlopassError("the function leaves gradients, and never calls zero_grad", notes=[_ONE_CALL])
        for input, tensor in zip(self.inputs, self._tensors):
            if not gradients_read and tensor.is_leaf and tensor.grad is not None:
                raise HlopassError(
                    f"the function leaves a gradient in '{input.name}', which would be dropped",
                    notes=["return it, or detach that tensor"],
                )


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, int | float) and new == old)
