"""Keeps the values of the user's tensors on the devices between calls.

A *holding* is one array there, with the value of one tensor or of a stack of them. It belongs to those
tensors and to no function, so it lives as long as they do, and every compiled function finds it. A tensor is
either held and watched, or is *at home* as an ordinary tensor. Any use by eager code brings it home, and the
next call takes it to the devices again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from networkx.utils import UnionFind

from hlopass.compat import pytorch, tensors
from hlopass.compat.forks import inherited_jax
from hlopass.errors import HlopassError
from hlopass.runtime import from_torch, to_torch
from hlopass.runtime.devices import is_readable_here, others_arrive, to_host
from hlopass.torch.state._turns import uninterrupted
from hlopass.torch.state._watching import can_watch, hide, release, watch, watch_of

_PATIENCE_SECONDS = 30
_ALL_PROCESSES_ASK: ContextVar[bool] = ContextVar("all_processes_ask", default=False)


class Group(NamedTuple):
    """The tensors that make up one argument of an executable."""

    tensors: Sequence[Any]
    is_stacked: bool

    def on_host(self) -> Any:
        if any(each.is_meta for each in self.tensors):
            raise HlopassError(
                "a tensor on the meta device has no values to run on", notes=["export needs none"]
            )
        # It is a copy, because a CPU device would otherwise share the tensor's memory.
        return np.stack([from_torch(each) for each in self.tensors])[... if self.is_stacked else (0, ...)]


class Holding:
    def __init__(self, group: Group) -> None:
        self.array = group.on_host()
        self._is_stacked, self._ids = group.is_stacked, list(map(id, group.tensors))
        self._memories = [each.detach() for each in group.tensors]
        self._versions = self._current_versions()
        self._update: str | None = None
        """If the array has values that the memories lack, all processes know them by this name."""

    def holds(self, group: Group) -> bool:
        return (
            self.array is not None
            and (group.is_stacked, list(map(id, group.tensors))) == (self._is_stacked, self._ids)
            # Native code may change a tensor that still has its memory.
            and (self._update is not None or self._current_versions() == self._versions)
        )

    def update(self, group: Group, array: Any, name: str) -> None:
        was_current, self.array, self._update = self._update is None, array, name
        for tensor in _with_bases(group.tensors) if was_current else ():
            hide(tensor)

    def require_readable(self) -> None:
        if self._update is None:
            return
        if inherited_jax():
            raise HlopassError(
                "a forked process cannot read a tensor whose value is on the devices",
                notes=["call sync() before the fork"],
            )
        is_readable = _ALL_PROCESSES_ASK.get() or is_readable_here(self.array)
        if not (is_readable or others_arrive(self._update, _PATIENCE_SECONDS)):
            raise HlopassError(
                "a tensor that is sharded over several processes is read by only some of them",
                notes=["call sync() in every process first"],
            )

    def write_back(self) -> None:
        array, update, self.array, self._update = self.array, self._update, None, None
        memories, self._memories = self._memories, []
        if update is not None:
            try:
                values = to_torch(*to_host([array]))
            except (HlopassError, RuntimeError) as error:
                raise HlopassError(
                    f"the newest value of {update} was lost in a step that failed on the devices",
                    notes=[str(error), "the tensor now has its last value on the host; load a checkpoint"],
                ) from None
            for memory, value in zip(memories, values if self._is_stacked else [values]):
                overwrite(memory, value)

    def _current_versions(self) -> list[int]:
        return [0 if each.is_inference() else pytorch.version_of(each) for each in self._memories]


def overwrite(tensor: Any, value: Any) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(value)


def holding_of(group: Group) -> Holding | None:
    holding = found.holding if (found := watch_of(group.tensors[0])) else None
    is_whole = all((found := watch_of(each)) and found.holding is holding for each in group.tensors[1:])
    return holding if holding and is_whole and holding.holds(group) else None


def bring_home(values: Iterable[Any]) -> None:
    """Every process of a job must call this at the same point."""

    def work() -> None:
        token = _ALL_PROCESSES_ASK.set(True)
        try:
            release(*values)
        finally:
            _ALL_PROCESSES_ASK.reset(token)

    uninterrupted(work)


def take_to_devices(groups: Mapping[int, Group]) -> dict[int, Holding]:
    """Give a holding to each of these groups that can have one. Their tensors must be at home.

    A tensor with an alias that is not among them stays at home, since that alias could not be watched.
    """
    groups = {key: each for key, each in groups.items() if all(map(can_watch, _with_bases(each.tensors)))}
    families, holdings = UnionFind(groups), dict[int, Holding]()
    for key, group in groups.items():
        families.union(key, *(("storage", tensors.storage_id(each)) for each in group.tensors))
    for family in families.to_sets():
        holdings |= _take_family({key: groups[key] for key in family if key in groups})
    return holdings


def _take_family(groups: Mapping[int, Group]) -> dict[int, Holding]:
    """These groups share storages, so they go to the devices together, and come home together."""
    members = _with_bases([each for group in groups.values() for each in group.tensors])
    holdings: dict[int, Holding] = {}
    fetch = functools.partial(_fetch, holdings)
    with tensors.as_plain():
        # They are watched before their aliases are counted, so that no other thread can add one after.
        # Each watch has an alias of its own.
        watches = {id(tensor): watch(tensor, fetch) for tensor in members}
        by_storage = {tensors.storage_id(each): each for each in members}
        if sum(map(tensors.tensors_on_storage_of, by_storage.values())) == 2 * len(members):
            holdings |= {key: Holding(group) for key, group in groups.items()}
    for key, holding in holdings.items():
        for tensor in groups[key].tensors:
            watches[id(tensor)].holding = holding
    if not holdings:
        release(*members)
    return holdings


def _fetch(family: Mapping[int, Holding]) -> None:
    for holding in family.values():
        holding.require_readable()
    for holding in family.values():
        holding.write_back()


def _with_bases(values: Sequence[Any]) -> list[Any]:
    """A view keeps the tensor that it is of alive, and the user may hold that too."""
    with tensors.as_plain():
        bases = filter(torch.is_tensor, map(pytorch.base_of, values))
        return list({id(each): each for each in (*values, *bases)}.values())
