"""Exchanges tensors with PyTorch on a GPU through DLPack, so that their values never cross to the host."""

from __future__ import annotations

from typing import Any

import jax

from hlopass.compat.tracing import x64_enabled
from hlopass.runtime._arrays import to_torch
from hlopass.runtime.devices._processes import to_host


def is_on_a_card(tensor: Any) -> bool:
    return bool(getattr(tensor, "is_cuda", False))


def can_reach(tensor: Any, sharding: Any) -> bool:
    """Whether a value is a tensor on a card, and the devices of this sharding are cards of this process."""
    if not (is_on_a_card(tensor) and sharding.is_fully_addressable):
        return False
    return bool((next(iter(sharding.device_set)).platform == "cpu") == tensor.is_cpu)


def from_card(tensor: Any, sharding: Any) -> Any:
    """Return a copy of a tensor that XLA owns, and so may donate. It does not wait for either library."""
    # The clone is made on PyTorch's stream, so the caller may change the tensor at once.
    clone = tensor.detach().resolve_conj().resolve_neg().reshape(-1).clone().view(tensor.shape)
    with x64_enabled(True):
        return jax.device_put(jax.dlpack.from_dlpack(clone), sharding, may_alias=False)


def as_tensor_for(destination: Any, array: Any) -> Any:
    """Return an array's values as a tensor to copy into `destination`. It may share the array's memory."""
    import torch

    if not (isinstance(array, jax.Array) and can_reach(destination, array.sharding)):
        return to_torch(*to_host([array]))
    with x64_enabled(True):
        return torch.from_dlpack(jax.device_put(array, min(array.devices(), key=lambda each: each.id)))
