"""Keeps an export from touching the caller's own tensors."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.torch.state import watch_of, weights_of

_ADVICE = "pass it in state, as in state=(model, optimizer), or as an argument"


@contextmanager
def protecting_live_tensors(inputs: Sequence[Any], optimizers: Sequence[Any]) -> Iterator[None]:
    """The next sync computes every live tensor, and cannot compute one that depends on a stand-in."""
    existing = [each for each in gc.get_objects() if _is_plain_tensor(each)]
    live = [each for each in existing if each.is_xla]
    gradients = [(each, each.grad) for each in live if each.is_leaf and each.requires_grad]
    saved = [
        (each, pytorch.version_of(each), each.detach().clone()) for each in live if not each.is_inference()
    ]
    outer = set(map(id, [*inputs, *(each for each in existing if not each.is_xla)]))

    def refuse_outer_optimizer(optimizer: Any, *_: Any) -> None:
        if optimizer not in optimizers and not outer.isdisjoint(map(id, weights_of(optimizer))):
            raise HlopassError("the function steps an optimizer that was made outside it", notes=[_ADVICE])

    for tensor, _ in gradients:
        tensor.grad = None
    try:
        with register_optimizer_step_pre_hook(refuse_outer_optimizer):
            yield
    except Exception as error:
        _drop_locals(error)
        raise
    finally:
        changed = [
            (tensor, value) for tensor, version, value in saved if pytorch.version_of(tensor) != version
        ]
        with torch.no_grad():
            for tensor, value in changed:
                tensor.copy_(value)
        for tensor, gradient in gradients:
            tensor.grad = gradient
        gc.collect()
    if changed:
        raise HlopassError("the function changes a tensor that is not among its inputs", notes=[_ADVICE])


def _is_plain_tensor(value: Any) -> bool:
    kind = type(value)
    return kind in (torch.Tensor, torch.nn.Parameter) or (
        issubclass(kind, torch.Tensor) and bool(watch_of(value))
    )


def _drop_locals(error: BaseException | None) -> None:
    """A notebook keeps the last exception, whose frames would keep the traced tensors alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
