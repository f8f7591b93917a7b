"""Exchanges tensors with PyTorch on a GPU through DLPack, so that their values never cross to the host."""

from __future__ import annotations

from typing import Any

import jax

from hlopass.compat.tracing import x64_enabled
from hlopass.runtime._arrays import to_torch
from hlopass.runtime.devices._host_copies import to_host


def is_on_a_card(tensor: Any) -> bool:
    return bool(getattr(tensor, "is_cuda", False))


def can_reach(tensor: Any, sharding: jax.sharding.Sharding) -> bool:
    """Whether a value is a tensor on a card, and the devices of this sharding are cards of this process."""
    if not (is_on_a_card(tensor) and sharding.is_fully_addressable):
        return False
    return bool((next(iter(sharding.device_set)).platform == "cpu") == tensor.is_cpu)


def from_card(tensor: Any, sharding: jax.sharding.Sharding) -> Any:
    """Return a copy of a tensor that XLA owns, and so may donate. It does not wait for either library."""
    with _on_card(tensor.device), x64_enabled(True):
        # The clone is made on the caller's stream, so the caller may change the tensor at once.
        clone = tensor.detach().resolve_conj().resolve_neg().reshape(-1).clone().view(tensor.shape)
        return jax.device_put(jax.dlpack.from_dlpack(clone), sharding, may_alias=False)


def as_tensor_on(device: Any, array: Any) -> Any:
    """Return an array's values as a tensor on one of PyTorch's devices.

    On a card the tensor is in XLA's own memory, and may be the array itself. XLA keeps most of a card for
    good, so a large state would not fit into what is left for PyTorch.
    """
    import torch

    if isinstance(array, jax.Array) and can_reach(torch.empty(0, device=device), array.sharding):
        cards = next(iter(array.devices())).client.local_devices()
        card = next((card for card in cards if card.local_hardware_id == device.index), cards[0])
        with _on_card(device), x64_enabled(True):
            return torch.from_dlpack(jax.device_put(array, card))
    [values] = to_host([array])
    return to_torch(values).to(device)


def _on_card(device: Any) -> Any:
    """Make a card current in a block, as DLPack needs. An index of -1 changes nothing."""
    import torch

    return torch.cuda.device(device if device.type == "cuda" else -1)
