"""The fused kernels of PyTorch's optimizers and of its gradient scaler, as plain ops for XLA to fuse."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _store(found_inf: Any, *pairs: tuple[Any, Any]) -> None:
    """Give each tensor its new value, unless the scaler has found a gradient that is not finite."""
    for tensor, value in pairs:
        tensor.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) == 1, tensor, value))


def _slope(gradient: Tensor, grad_scale: Any, found_inf: Any, *, maximize: bool) -> Tensor:
    """Return the gradient to descend along. One that was scaled is unscaled in place."""
    slope = _wide(gradient)
    if grad_scale is not None:
        _store(found_inf, (gradient, slope := slope / grad_scale.reshape(())))
    return -slope if maximize else slope


def _adam(
    *lists: Sequence[Any],
    is_decoupled: bool,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for weight, gradient, mean, square, largest, step in itertools.zip_longest(*lists):
        slope, value = _slope(gradient, grad_scale, found_inf, maximize=maximize), _wide(weight)
        if weight_decay and is_decoupled:
            value = value * (1 - lr * weight_decay)
        elif weight_decay:
            slope = slope + value * weight_decay
        new_mean = _wide(mean).lerp(slope, 1 - beta1)
        new_square = divisor = (_wide(square) * beta2).addcmul(slope, slope, value=1 - beta2)
        if amsgrad:
            _store(found_inf, (largest, divisor := torch.maximum(_wide(largest), new_square)))
        first, second = (1 - beta ** step.double() for beta in (beta1, beta2))
        change = (
            new_mean * (lr / first).to(value.dtype) / (divisor.sqrt() / second.sqrt().to(value.dtype) + eps)
        )
        _store(found_inf, (weight, value - change), (mean, new_mean), (square, new_square))


def _sgd(
    *lists: Sequence[Any],
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for weight, gradient, velocity in itertools.zip_longest(*lists):
        slope = _slope(gradient, grad_scale, found_inf, maximize=maximize)
        slope = slope + _wide(weight) * weight_decay if weight_decay else slope
        if velocity is not None:
            new_velocity = slope if is_first_step else _wide(velocity) * momentum + slope * (1 - dampening)
            _store(found_inf, (velocity, new_velocity))
            slope = slope + new_velocity * momentum if nesterov else new_velocity
        _store(found_inf, (weight, _wide(weight) - slope * lr))


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if gradients:
        found_inf.masked_fill_(~torch.stack([gradient.isfinite().all() for gradient in gradients]).all(), 1)
    for gradient in gradients:
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed = found_inf.reshape(()) != 0
    is_due, grown = streak + 1 == interval, scale * growth
    new_scale = torch.where(has_failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale))
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(new_scale)


UPDATES: dict[str, Callable[..., Any]] = {
    "_fused_adam_": functools.partial(_adam, is_decoupled=False),
    "_fused_adamw_": functools.partial(_adam, is_decoupled=True),
    "_fused_sgd_": _sgd,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
}
