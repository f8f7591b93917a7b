"""What one program must know of the others that use its state: their shardings, and the memory they keep.

A script's update is often a program of its own. It sees no data to choose shardings by, and the program of
the backward pass does not see the optimizer's state that lies beside it on the devices.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hlopass.analysis import Role
from hlopass.ir import Module
from hlopass.sharding import Mesh, Sharding, Style, declare_mesh, set_shardings, sharding_of
from hlopass.torch.state import memory_of
from hlopass.torch.tracing import Input

# An optimizer that has not stepped yet is taken to be Adam, which keeps so many numbers for each of a weight.
_MOMENTS = 2
# Weights, gradients and moments may take so much of a device's memory. The rest is for the activations.
_MOST_FOR_STATE = 0.85


class _Choice(NamedTuple):
    mesh: Mesh
    sharding: Sharding
    is_for_training: bool
    """A choice for inference gives way, since training needs more memory."""


_CHOICES = WeakIdKeyDictionary()


class Residents:
    """The state that is on the devices while one program runs."""

    def __init__(
        self, inputs: Sequence[Input], unused: Sequence[Input], updated: Collection[int], *, is_training: bool
    ) -> None:
        """`unused` are the named tensors that the program neither takes nor makes."""
        self._inputs, self._is_training = inputs, is_training
        self._weights = [input.tensor for input in (*inputs, *unused) if input.role is Role.WEIGHT]
        absent = [input for input in unused if input.is_state and not _is_offloaded(input.tensor)]
        self._absent = [(input.tensor.nbytes, input.leader) for input in absent if not _is_moment(input)]
        """The bytes of each tensor that the program does not see, with the one whose sharding it has."""
        self._moments = [(input.tensor.nbytes, input.leader) for input in absent if _is_moment(input)]
        """The same for the optimizer's state, which may be on the host."""
        optimized = {id(input.weight) for input in (*inputs, *unused) if _is_moment(input)}
        self._moments += [
            (_MOMENTS * input.tensor.nbytes, input.tensor)
            for number, input in enumerate(inputs)
            if is_training and input.role is Role.WEIGHT and input.tensor.requires_grad
            if number not in updated and id(input.tensor) not in optimized
        ]

    def write_earlier_choices(self, module: Module, mesh: Mesh) -> None:
        """Give the state the shardings that `auto-shard` has chosen for it in other programs."""
        declare_mesh(module, mesh)
        with module.scope(), module.main.batch():
            for port, input in zip(module.main.inputs, self._inputs):
                choice = _CHOICES.get(input.leader) if input.is_state else None
                if choice and choice.mesh == mesh and choice.is_for_training >= self._is_training:
                    set_shardings(port, [choice.sharding], Style.SHARDY)

    def remember_choices(self, module: Module, mesh: Mesh) -> None:
        for port, input in zip(module.main.inputs, self._inputs):
            if input.is_state and input.leader is input.tensor and (sharding := sharding_of(port)):
                earlier = _CHOICES.get(input.tensor)
                if self._is_training or not (earlier and earlier.mesh == mesh):
                    _CHOICES[input.tensor] = _Choice(mesh, sharding, self._is_training)

    def share_of(self, memory: int) -> int:
        """Return the program's part of a device's bytes, before the state has shardings."""
        own = sum(
            input.tensor.nbytes * (1 + (self._is_training and input.role is Role.WEIGHT))
            for input in self._inputs
            if input.is_state
        )
        others = sum(size for size, _ in (*self._absent, *self._moments))
        return memory * own // (own + others) if own else memory

    def absent_bytes(self, module: Module, *, with_moments: bool) -> int:
        """Return how many of a device's bytes hold state that this program does not see."""
        sizes = self._absent + self._moments if with_moments else self._absent
        return self._bytes_on_a_device(module, sizes)

    def has_room_for_moments(self, module: Module, memory: int) -> bool:
        """Whether the optimizer's state can stay on the devices between programs.

        It goes by the weights alone, so that the backward pass and the update come to the same answer.
        """
        sizes = [
            ((2 + _MOMENTS if weight.requires_grad else 1) * weight.nbytes, weight)
            for weight in self._weights
        ]
        return self._bytes_on_a_device(module, sizes) <= _MOST_FOR_STATE * memory

    def _bytes_on_a_device(self, module: Module, sizes: Sequence[tuple[int, torch.Tensor]]) -> int:
        pairs = zip(self._inputs, map(sharding_of, module.main.inputs))
        tiles = {id(input.tensor): math.prod(sharding.tiles) for input, sharding in pairs if sharding}

        def count_tiles(tensor: torch.Tensor) -> int:
            choice = _CHOICES.get(tensor)
            return tiles.get(id(tensor), math.prod(choice.sharding.tiles) if choice else 1)

        return sum(size // count_tiles(leader) for size, leader in sizes)


def _is_offloaded(tensor: torch.Tensor) -> bool:
    memory = memory_of(tensor)
    return memory is not None and memory.contents.is_offloaded


def _is_moment(input: Input) -> bool:
    """Whether an input is an optimizer's state. A gradient has the same role."""
    return input.weight is not None and not input.name.endswith(".grad")
