"""An optimizer in an export: its first state, its rate as a tensor, and state that the module would lose."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from hlopass.compat import pytorch
from hlopass.compat.dispatch_keys import unnoticed
from hlopass.compat.tensors import as_plain
from hlopass.errors import HlopassError
from hlopass.torch.state import State, weights_of
from hlopass.torch.tracing._refusals import PUT_IN_STATE

_READ_GRADIENT = torch.Tensor.grad.__get__
# Each of these options multiplies the second operand.
_FACTORS = {
    **dict.fromkeys(["add", "add_", "sub", "sub_"], "alpha"),
    **dict.fromkeys(["addcdiv", "addcdiv_", "addcmul", "addcmul_"], "value"),
}


def outer_optimizer() -> HlopassError:
    return HlopassError("the function steps an optimizer that was made outside it", notes=[PUT_IN_STATE])


class OptimizerWatch(ExitStack):
    """Notes, while it is entered, the state that each optimizer has before its first step."""

    def __init__(self, state: State, is_traced: Callable[[Any], bool]) -> None:
        super().__init__()
        self._known, self._is_traced = state.optimizers, is_traced
        self._outer = {id(entry.tensor) for entry in state.entries()}
        self._before: dict[Any, dict[tuple[int, str], tuple[Any, Any]]] = {}
        self.enter_context(register_optimizer_step_pre_hook(self._note))

    def _note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = weights_of(optimizer)
        if all(weight.is_meta for weight in weights) and not any(map(self._is_traced, weights)):
            return  # It is a copy that shows its first state.
        if optimizer not in self._known and not all(
            self._is_traced(weight) and id(weight) not in self._outer for weight in weights
        ):
            raise outer_optimizer()
        if optimizer not in self._before:
            self._before[optimizer] = {key: (value, _version(value)) for key, value in _state_of(optimizer)}

    def require_state_among(self, outputs: Sequence[torch.Tensor]) -> None:
        """Raise unless all that a step changed leaves the module, as a result or as an updated input."""
        kept = {id(tensor) for output in outputs for tensor in (output, pytorch.plain_tensor(output))}
        for optimizer, before in self._before.items():
            for key, value in _state_of(optimizer):
                old, version = before.get(key, (None, None))
                is_changed = value is not old or _version(value) != version
                if is_changed and not _is_among(value, kept):
                    raise HlopassError(
                        f"the optimizer {type(optimizer).__name__} would lose its '{key[1]}' between calls",
                        notes=[
                            "pass each tensor of its state as an argument, and put it in optimizer.state",
                            "a step count must be such a tensor too, which needs capturable=True",
                        ],
                    )


def _state_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[tuple[int, str], Any]]:
    for parameter, state in optimizer.state.items():
        yield from (((id(parameter), name), value) for name, value in state.items())


def _version(value: Any) -> int | None:
    return pytorch.version_of(value) if isinstance(value, torch.Tensor) else None


def _is_among(value: Any, ids: set[int]) -> bool:
    """Whether these ids have a value's, or that of the tensor which it is a view of."""
    return id(value) in ids or (isinstance(value, torch.Tensor) and id(pytorch.root_of(value)) in ids)


def first_state(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], weight: Any) -> dict[str, Any]:
    """Return the state that a copy of the optimizer gives a meta tensor like this weight."""
    name = type(optimizer).__name__
    if group.get("dampening") and group.get("momentum"):
        raise HlopassError(
            f"the first step of this {name} is another computation than its later ones",
            notes=["take one step eagerly, so that it has its state"],
        )
    with unnoticed(), as_plain():  # The mode that traces with torch_xla would take the twin for a weight.
        twin, rehearsal = torch.empty(weight.shape, dtype=weight.dtype, device="meta"), copy.copy(optimizer)
        twin.requires_grad_().grad = torch.empty_like(twin)
        # A copy lacks the attributes of a subclass. It must lack `step`, which a scheduler has bound to the
        # original.
        vars(rehearsal).update(
            {key: value for key, value in vars(optimizer).items() if not hasattr(rehearsal, key)}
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


class TensorFactors(TorchFunctionMode):  # type: ignore[misc]
    """Lets a tensor stand where an op takes a factor, as a traced learning rate does in `add_(alpha=)`."""

    def __init__(self) -> None:
        super().__init__()
        self.gradients_read: set[int] = set()
        """The ids of the tensors whose `grad` the function has read."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if function == _READ_GRADIENT:
            self.gradients_read.add(id(args[0]))
        elif name == "__deepcopy__":  # PyTorch would copy the storage, which has no data.
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        elif name in _FACTORS and isinstance(kwargs.get(_FACTORS[name]), torch.Tensor) and len(args) > 1:
            args = (args[0], args[1] * kwargs.pop(_FACTORS[name]), *args[2:])
        return function(*args, **kwargs)
