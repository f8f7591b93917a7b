"""Follows the gradients of a state through a trace, to tell which of them outlast the call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from hlopass.compat import tensors
from hlopass.errors import HlopassError
from hlopass.torch.tracing._operands import Operands
from hlopass.torch.tracing._stand_ins import StandIns

ONE_CALL = "gradients do not last from one call of an export to the next; loop inside the function"


class Gradients:
    """All weights here are stand-ins."""

    def __init__(self, stand_ins: StandIns, operands: Operands) -> None:
        self._stand_ins, self._operands = stand_ins, operands
        self._given: dict[int, Any] = {}
        self._applied: dict[int, Any] = {}
        self._cleared: set[int] = set()

    def follow(self, weight: Any, original: Any) -> Iterator[Any]:
        """Give the weight the hooks of the tensor that it stands for, and yield the handles of its hooks.

        They must be removed, since the garbage collector does not see what a hook keeps alive.
        """
        before, after = tensors.gradient_hooks(original)
        for hook in before.values():
            yield weight.register_hook(partial(self._in_trace, hook))
        yield weight.register_post_accumulate_grad_hook(self._note_accumulated)
        for hook in after.values():
            yield weight.register_post_accumulate_grad_hook(partial(self._in_trace, hook))

    def give(self, weight: Any, gradient: Any) -> None:
        weight.grad = self._given[id(weight)] = gradient

    def note_applied(self, weights: Iterable[Any]) -> None:
        self._applied |= {id(each): each.grad for each in weights}

    def note_cleared(self, weights: Iterable[Any]) -> None:
        self._cleared.update(map(id, weights))

    def replaced(self, weights: Sequence[Any]) -> dict[int, Any]:
        """Return each gradient that is now another tensor, or None, by the number of its weight's input.

        One that the optimizer has applied, and that the next call would clear, is not worth its memory.
        """
        own, found = set(map(id, weights)), dict[int, Any]()
        for number, weight in enumerate(self._stand_ins.tensors):
            given = self._given.get(id(weight))
            if id(weight) not in own:
                self._require_read(number)
            elif (left := weight.grad) is not given:
                is_spent = id(weight) in self._cleared and self._applied.get(id(weight)) is left
                found |= {} if is_spent and given is None else {number: None if is_spent else left}
        return found

    def require_none_dropped(self, trained: Sequence[Any]) -> None:
        """An export has nowhere to leave a gradient. `trained` are the weights of its optimizers."""
        if not self._cleared and any(each.grad is not None for each in trained):
            raise HlopassError("the function leaves gradients, and never calls zero_grad", notes=[ONE_CALL])
        for number in () if self._operands.gradients_read else range(len(self._stand_ins.tensors)):
            self._require_read(number)

    def _require_read(self, number: int) -> None:
        tensor = self._stand_ins.tensors[number]
        if tensor.is_leaf and tensor.grad is not None and id(tensor) not in self._operands.gradients_read:
            name = self._stand_ins.inputs[number].name
            raise HlopassError(
                f"the function leaves a gradient in '{name}', which would be dropped",
                notes=["return it, or detach that tensor"],
            )

    def _note_accumulated(self, weight: Any) -> None:
        self._applied.pop(id(weight), None)

    def _in_trace(self, hook: Callable[[Any], Any], tensor: Any) -> Any:
        """The backward pass runs outside every function mode."""
        with self._operands:
            return hook(tensor)
