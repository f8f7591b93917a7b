"""Puts stand-ins into the modules and optimizers of a state, for as long as a function is traced."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from hlopass.analysis import Role
from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.support import replacing_attribute
from hlopass.torch.state import (
    LEARNING_RATE,
    Hyperparameter,
    State,
    Tree,
    hyperparameters,
    initial_states,
    uninterrupted,
    weights_of,
)
from hlopass.torch.tracing._leftovers import ONE_CALL, Gradients
from hlopass.torch.tracing._operands import Operands
from hlopass.torch.tracing._stand_ins import Input, StandIns

_STEP_OUTSIDE = "step the scheduler between the calls"


class TracedState(ExitStack):
    """On leaving it, the user's objects are as they were."""

    def __init__(self, state: State, stand_ins: StandIns, operands: Operands) -> None:
        super().__init__()
        self._state, self._stand_ins, self._operands = state, stand_ins, operands
        self._initial = {optimizer: initial_states(optimizer) for optimizer in state.optimizers}
        self._names: dict[int, str] = {}
        self._varying: list[tuple[Hyperparameter, Any]] = []
        self._attributes = [(path, each, dict(vars(each))) for path, each in state.modules()]
        self._weights: list[Any] = []
        self._gradients = Gradients(stand_ins, operands)
        self.new_state: list[tuple[Any, Any]] = []
        """The weights that get their first state, each after its optimizer."""
        self.scheduler_steps: list[Any] = []
        """The schedulers that the function steps.

        That is Python's work, so it is left for after each call.
        """

    def __exit__(self, *details: Any) -> None:
        """A stand-in that stayed in a module would take the place of its trained weight."""
        uninterrupted(self.close)

    def close(self) -> None:
        super().__exit__(None, None, None)

    def swap_in(
        self, donated: Collection[str], varying: Collection[str], *, is_kept: bool, is_frozen: bool
    ) -> None:
        self.callback(self._restore_attributes)
        for container in (each for tree in self._state.trees() for each in tree.containers):
            self.callback(_refill, container, container.copy())
        for optimizer in self._state.optimizers:
            self._copy_contents(optimizer)
        for entry in self._state.entries():
            tensor, self._names[id(entry.tensor)] = pytorch.plain_tensor(entry.tensor), entry.name
            input = Input(
                entry.names, tensor, entry.role, entry.name in donated, is_frozen, is_kept, entry.weight
            )
            stand_in = self._stand_ins.add(input, next(iter(entry.holders), None))
            self._operands.stand_ins[id(entry.tensor)] = stand_in
            if entry.is_gradient:
                self._gradients.give(self._operands.stand_ins[id(entry.weight)], stand_in)
            elif tensor.requires_grad and tensor.is_leaf:
                self._weights.append(stand_in)
                for handle in self._gradients.follow(stand_in, tensor):
                    self.enter_context(handle)
            for holder, key in entry.holders:
                self.callback(holder.__setitem__, key, entry.tensor)
                holder[key] = stand_in
        for each in list(hyperparameters(self._state)):
            if each.key == LEARNING_RATE or each.name in varying:
                self._make_argument(each)
        self._watch_calls()

    def _copy_contents(self, optimizer: Any) -> None:
        """Have the optimizer work on copies, one weight at a time, and without reading a step count."""
        # Adam's capturable step divides by the learning rate, which gives NaN at the start of a warm-up.
        settings = {
            "foreach": False,
            "fused": False,
            "capturable": not isinstance(optimizer, torch.optim.Adam),
        }
        groups = [
            {key: settings.get(key, each) for key, each in group.items()} for group in optimizer.param_groups
        ]
        state = defaultdict(dict, {weight: dict(each) for weight, each in optimizer.state.items()})
        self.enter_context(replacing_attribute(optimizer, "param_groups", groups))
        self.enter_context(replacing_attribute(optimizer, "state", state))
        self.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _make_argument(self, hyperparameter: Hyperparameter) -> None:
        if (value := hyperparameter.value) is not None:
            stand_in = self._stand_ins.add(
                Input([hyperparameter.name], torch.zeros((), dtype=torch.float32), Role.OTHER)
            )
            hyperparameter.replace_with(stand_in)
            self._varying.append((hyperparameter, stand_in))
            self._operands.signs |= {} if hyperparameter.key == LEARNING_RATE else {id(stand_in): value}

    def _watch_calls(self) -> None:
        optimizers = self._state.optimizers
        if not optimizers:
            return
        for each in [*optimizers, *self._state.roots.values()]:
            self.enter_context(
                replacing_attribute(each, "zero_grad", partial(self._zero_grad, each, each.zero_grad))
            )
        for each in gc.get_objects():
            if issubclass(type(each), LRScheduler) and getattr(each, "optimizer", None) in optimizers:
                self.enter_context(replacing_attribute(each, "step", partial(self._step_scheduler, each)))

    def _zero_grad(self, owner: Any, as_ever: Any, *args: Any, **kwargs: Any) -> None:
        is_module = isinstance(owner, torch.nn.Module)
        self._gradients.note_cleared(owner.parameters() if is_module else self._trained_by(owner))
        as_ever(*args, **kwargs)

    def _trained_by(self, *optimizers: Any) -> list[Any]:
        return [
            self._operands.stand_ins[id(each)] for optimizer in optimizers for each in weights_of(optimizer)
        ]

    def _step_scheduler(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if args or kwargs:
            raise HlopassError("a scheduler's step with arguments cannot be traced", notes=[_STEP_OUTSIDE])
        self.scheduler_steps.append(scheduler)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Only now is it known which weights have gradients, and so which get a state."""
        if any(each.optimizer is optimizer for each in self.scheduler_steps):
            raise HlopassError("the function steps a scheduler before its optimizer", notes=[_STEP_OUTSIDE])
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        stepped = [each for each in weights_of(optimizer) if has_closure or each.grad is not None]
        if not stepped:
            notes = [] if self._state.has_gradients else [ONE_CALL]
            raise HlopassError("the function steps an optimizer whose weights have no gradient", notes=notes)
        for weight in stepped:
            for key, tensor in (initial := self._initial[optimizer].pop(id(weight), {})).items():
                input = Input(
                    [f"{self._names[id(weight)]}.{key}"],
                    tensor,
                    Role.OPTIMIZER_STATE,
                    is_state=True,
                    weight=weight,
                )
                optimizer.state[weight][key] = self._stand_ins.add(input, (optimizer.state[weight], key))
            self.new_state += [(optimizer, weight)] * bool(initial)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._gradients.note_applied(self._trained_by(optimizer))

    def replaced_gradients(self) -> dict[int, Any]:
        """Return the gradients to put in the weights after each call, by the numbers of those inputs."""
        if self._state.has_gradients:
            return self._gradients.replaced(self._weights)
        self._gradients.require_none_dropped(self._trained_by(*self._state.optimizers))
        return {}

    def require_nothing_lost(self) -> None:
        """Refuse a function whose next call would depend on something that is not among its results."""
        for hyperparameter, stand_in in self._varying:
            if hyperparameter.value is not stand_in:
                raise HlopassError(
                    f"the function sets {hyperparameter.name}", notes=["set it between the calls"]
                )
        for path, module, before in self._attributes:
            for name, value in before.items():
                if self._stand_ins.tracer.has_read(value) and vars(module).get(name) is not value:
                    raise HlopassError(
                        f"the function reads and replaces '{name}' of {path or 'the module'}",
                        notes=["register it as a buffer"],
                    )

    def _restore_attributes(self) -> None:
        """A traced tensor that stayed in a module could never be computed."""
        for _, module, before in self._attributes:
            for name, value in list(vars(module).items()):
                if value is not before.get(name) and any(
                    self._stand_ins.tracer.is_traced(each.value) for each in Tree(value, name).tensors
                ):
                    del vars(module)[name]
                    vars(module).update({name: before[name]} if name in before else {})


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)
