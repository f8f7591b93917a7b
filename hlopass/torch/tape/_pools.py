"""Blanks that are handed out again. Most die before their call ends, and making one is slow."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from hlopass.compat import tensors
from hlopass.torch.state import PENDING, Layout, Memory, new_tensor

_is_inference_mode = torch.is_inference_mode_enabled


class Spare:
    """A pending memory, with one blank that keeps its storage alive and that the user never gets."""

    __slots__ = ("_count", "_storage", "home", "memory", "template")

    def __init__(self, layout: Layout, home: list[Spare]) -> None:
        self.template, self.memory = new_tensor(layout, PENDING)
        self.home = home
        """The list in which it waits."""
        self.template.is_spare = True
        self._storage = tensors.storage_of(self.template)
        self._count = tensors.counter_of_tensors_on(self._storage)

    def __call__(self) -> Memory | None:
        """Return the memory if the user has a tensor on it, as a weak reference would."""
        return self.memory if self._count() > tensors.ONE_TENSOR else None


class Pool:
    """The spares of one layout."""

    __slots__ = ("__weakref__", "_free", "layout")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._free: tuple[list[Spare], list[Spare]] = [], []  # Inference mode has tensors of its own.

    def take(self) -> Spare:
        free = self._free[_is_inference_mode()]
        return free.pop() if free else Spare(self.layout, free)


def living(references: list[Any]) -> list[Memory]:
    """Return the memories that are in use, and give the other spares back. Neither stays in the list."""
    memories = []
    for slot, reference in enumerate(references):
        if memory := reference():
            memories.append(memory)
            references[slot] = weakref.ref(memory)
        elif type(reference) is Spare:
            reference.memory.segment, references[slot] = None, no_memory
            reference.home.append(reference)
    return memories


def no_memory() -> None:
    return None
