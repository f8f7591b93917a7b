"""Notices an optimizer whose state an exported module would forget from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.torch.state import State, weights_of
from hlopass.torch.tracing._refusals import PUT_IN_STATE


def outer_optimizer() -> HlopassError:
    return HlopassError("the function steps an optimizer that was made outside it", notes=[PUT_IN_STATE])


class OptimizerWatch(ExitStack):
    """While it is entered, it notes the state that each optimizer has before its first step."""

    def __init__(self, state: State, is_traced: Callable[[Any], bool]) -> None:
        super().__init__()
        self._known, self._is_traced = state.optimizers, is_traced
        self._outer = {id(entry.tensor) for entry in state.entries()}
        self._before: dict[Any, dict[tuple[int, str], tuple[Any, Any]]] = {}
        self.enter_context(register_optimizer_step_pre_hook(self._note))

    def _note(self, optimizer: Any, *_: Any) -> None:
        weights = weights_of(optimizer)
        if all(weight.is_meta for weight in weights) and not any(map(self._is_traced, weights)):
            return  # It is a copy that shows its first state.
        if optimizer not in self._known and not all(
            self._is_traced(each) and id(each) not in self._outer for each in weights
        ):
            raise outer_optimizer()
        if optimizer not in self._before:
            self._before[optimizer] = {key: (value, _version(value)) for key, value in _state_of(optimizer)}

    def require_state_among(self, outputs: Sequence[Any]) -> None:
        """Whatever a step changed must leave the module, as a result or as an input that is updated."""
        kept = {id(each) for output in outputs for each in (output, pytorch.plain_tensor(output))}
        for optimizer, before in self._before.items():
            for key, value in _state_of(optimizer):
                old, version = before.get(key, (None, None))
                is_changed = value is not old or _version(value) != version
                if is_changed and kept.isdisjoint(map(id, _with_its_base(value))):
                    raise HlopassError(
                        f"the optimizer {type(optimizer).__name__} would lose its '{key[1]}' between calls",
                        notes=[
                            "pass each tensor of its state as an argument, and put it in optimizer.state",
                            "a step count must be such a tensor too, which needs capturable=True",
                        ],
                    )


def _state_of(optimizer: Any) -> Iterator[tuple[tuple[int, str], Any]]:
    for parameter, state in optimizer.state.items():
        yield from (((id(parameter), name), value) for name, value in state.items())


def _version(value: Any) -> int | None:
    return pytorch.version_of(value) if isinstance(value, torch.Tensor) else None


def _with_its_base(value: Any) -> list[Any]:
    base = pytorch.base_of(value) if isinstance(value, torch.Tensor) else None
    return [value] if base is None else [value, base]
