"""Keeps the values of the user's tensors on the devices between calls.

A *holding* is one array there, with the value of one tensor or of a stack of them. It belongs to those
tensors and to no function, so it lives as long as they do, and every compiled function finds it. A tensor is
either held and watched, or is *at home* as an ordinary tensor. Any use by eager code brings it home, and the
next call takes it to the devices again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from networkx.utils import UnionFind

from hlopass.compat import pytorch, tensors, xla
from hlopass.compat.forks import inherited_jax
from hlopass.errors import HlopassError
from hlopass.runtime.devices import as_tensor_for, is_on_a_card, is_readable_here, layers_of, others_arrive
from hlopass.torch.state._snapshots import are_same
from hlopass.torch.state._turns import uninterrupted
from hlopass.torch.state._watching import Watch, can_watch, hide, release, watch, watch_of

_PATIENCE_SECONDS = 30
_ALL_PROCESSES_ASK: ContextVar[bool] = ContextVar("all_processes_ask", default=False)


class Group(NamedTuple):
    """The tensors that make up one argument of an executable."""

    tensors: Sequence[Any]
    is_stacked: bool


class Holding:
    def __init__(self, watches: Sequence[Watch], array: Any, *, is_stacked: bool) -> None:
        self._shelf, self._key, self.is_stacked = {0: array}, 0, is_stacked
        self.is_alone = False
        """Whether each tensor is the only one on its storage, so that it may move to another holding."""
        self.memories = [each.memory for each in watches]
        self._watches = list(map(weakref.ref, watches))
        self._unwritten = [each.memory for each in watches if not each.has_had_a_value]
        self._versions = tensors.versions_of(self.memories)
        self._update: str | None = None
        """If the array has values that the memories lack, all processes know them by this name."""
        for each in watches:
            each.holding = self

    @property
    def array(self) -> Any:
        """It is None once the values are home. Setting it takes the holding off its `Shelf`."""
        return self._shelf[self._key]

    @array.setter
    def array(self, array: Any) -> None:
        del self._shelf[self._key]
        self._shelf, self._key = {0: array}, 0

    def move_to(self, shelf: Shelf, key: int) -> None:
        shelf[key] = self._shelf.pop(self._key)
        self._shelf, self._key = shelf, key

    @property
    def is_ahead(self) -> bool:
        """Whether the array has values that the host lacks."""
        return self._update is not None

    @property
    def is_valid(self) -> bool:
        # Native code may change a tensor that still has its memory.
        return self.array is not None and (
            self.is_ahead or tensors.versions_of(self.memories) == self._versions
        )

    def holds(self, group: Group) -> bool:
        is_same = are_same(list(map(watch_of, group.tensors)), [each() for each in self._watches])
        return is_same and group.is_stacked == self.is_stacked and self.is_valid

    def mark_ahead(self, group: Group, name: str) -> None:
        was_ahead, self._update = self.is_ahead, name
        for tensor in () if was_ahead else _with_bases(group.tensors):
            hide(tensor)

    def free_the_cards(self, group: Group, name: str) -> None:
        """Give up PyTorch's own memory of tensors that live on a card, which would hold them twice."""
        storages = [each.untyped_storage() for each in self.memories if is_on_a_card(each)]
        sizes = [each.nbytes() for each in storages if each.resizable()]
        if self.is_alone and sizes == [each.nbytes for each in self.memories]:
            self.mark_ahead(group, name)
            for storage in storages:
                storage.resize_(0)

    def split(self) -> None:
        """Give each tensor of a stack a holding of its own, without leaving the devices."""
        watches, update, layers = [each() for each in self._watches], self._update, layers_of(self.array)
        self.drop()
        for each, layer in zip(watches, layers):
            if each:
                _alone(Holding([each], layer, is_stacked=False), [each])._update = update

    def drop(self) -> None:
        self.array = self._update = None
        self.memories, self._unwritten = [], []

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
        array, update, memories, unwritten = self.array, self._update, self.memories, self._unwritten
        self.drop()
        if update is None:
            return
        for memory in memories:
            if not (storage := memory.untyped_storage()).nbytes():
                storage.resize_(memory.nbytes)
                unwritten.append(memory)
        try:
            values = as_tensor_for(memories[0], array)
        except (HlopassError, RuntimeError) as error:
            for memory in unwritten:
                overwrite(memory, torch.tensor(torch.nan if memory.is_floating_point() else 0))
            raise HlopassError(
                f"the newest value of {update} was lost in a step that failed on the devices",
                notes=[
                    str(error),
                    "the tensor now has an earlier value, or NaNs if it had none; load a checkpoint",
                ],
            ) from None
        for memory, value in zip(memories, values if self.is_stacked else [values]):
            overwrite(memory, value)


class Shelf(dict[int, Any]):
    """The arrays of some holdings, which a step can then read and replace with no Python run for each.

    A holding's key leaves the shelf when its values go home or to another shelf, and when it is freed.
    """

    def __init__(self, holdings: Mapping[int, Holding]) -> None:
        for key, holding in holdings.items():
            holding.move_to(self, key)
        self._references = [
            weakref.ref(holding, functools.partial(self.pop, key)) for key, holding in holdings.items()
        ]


def _alone(holding: Holding, watches: Sequence[Watch]) -> Holding:
    holding.is_alone = True
    for each in watches:
        each.fetch = functools.partial(_fetch, {0: holding})
    return holding


def overwrite(tensor: Any, value: Any) -> None:
    with tensors.in_mode_of(tensor):
        tensor.detach().copy_(value)


def holding_of(group: Group) -> Holding | None:
    holding: Holding | None = found.holding if (found := watch_of(group.tensors[0])) else None
    return holding if holding and holding.holds(group) else None


def born_on_the_devices(
    array: Any, dtype: Any, home: Any, name: str, *, is_stacked: bool = False
) -> list[Any]:
    """Return new tensors whose values are in an array. Once read, they use the device `home`'s memory."""
    count, shape = (len(array), array.shape[1:]) if is_stacked else (1, array.shape)
    group = Group([torch.empty(shape, dtype=dtype, device=home) for _ in range(count)], is_stacked)
    with tensors.as_plain():
        watches = [watch(each, lambda: None) for each in group.tensors]
    for each in watches:
        each.has_had_a_value = False
    holding = _alone(Holding(watches, array, is_stacked=is_stacked), watches)
    holding.mark_ahead(group, name)
    holding.free_the_cards(group, name)
    return list(group.tensors)


def regroup(group: Group, name: str, load: Callable[[Sequence[Any]], Any]) -> Holding | None:
    """Give one holding to tensors that are on the devices but stacked otherwise. `load` joins arrays."""
    watches = list(filter(None, map(watch_of, group.tensors)))
    if len(set(watches)) < len(group.tensors) or not all(map(_can_move, watches)):
        return None
    for each in watches:
        if each.holding.is_stacked:
            each.holding.split()
    parts = [each.holding for each in watches]
    joined = _alone(
        Holding(watches, load([each.array for each in parts]), is_stacked=group.is_stacked), watches
    )
    if any(each.is_ahead for each in parts):
        joined.mark_ahead(group, name)
    for each in parts:
        each.drop()
    return joined


def _can_move(found: Watch) -> bool:
    holding = found.holding
    is_movable = holding and holding.is_alone and holding.is_valid
    return bool(
        is_movable and holding.array.shape[holding.is_stacked :] == found.memory.shape
    )  # Or it is padded.


def bring_home(values: Iterable[Any]) -> None:
    """Every process of a job must call this at the same point."""

    def work() -> None:
        token = _ALL_PROCESSES_ASK.set(True)
        try:
            release(*values)
        finally:
            _ALL_PROCESSES_ASK.reset(token)

    uninterrupted(work)


def take_to_devices(
    groups: Mapping[int, Group], load: Callable[[int, Sequence[Any]], Any], name_of: Callable[[int], str]
) -> dict[int, Holding]:
    """Give a holding to each of these groups that can have one. Their tensors must be at home.

    A tensor with an alias that is not among them stays at home, since that alias could not be watched.
    `load` makes the array of one group, from its key and its values.
    """
    xla.drop_sent_arrays()  # They would count as aliases.
    groups = {key: each for key, each in groups.items() if all(map(can_watch, _with_bases(each.tensors)))}
    families, holdings = UnionFind(groups), dict[int, Holding]()
    for key, group in groups.items():
        families.union(key, *(("storage", tensors.storage_id(each)) for each in group.tensors))
    for family in families.to_sets():
        for key, holding in _take_family({key: groups[key] for key in family if key in groups}, load).items():
            holdings[key] = holding
            holding.free_the_cards(groups[key], name_of(key))
    if groups:
        torch.cuda.empty_cache()  # PyTorch would keep what was freed from XLA.
    return holdings


def _take_family(
    groups: Mapping[int, Group], load: Callable[[int, Sequence[Any]], Any]
) -> dict[int, Holding]:
    """These groups share storages, so they go to the devices together, and come home together."""
    members = _with_bases([each for group in groups.values() for each in group.tensors])
    holdings: dict[int, Holding] = {}
    fetch = functools.partial(_fetch, holdings)
    with tensors.as_plain():
        # They are watched before their aliases are counted, so that no other thread can add one after.
        # Each watch has an alias of its own.
        watches = {id(tensor): watch(tensor, fetch) for tensor in members}
        by_storage = {tensors.storage_id(each): each for each in members}
        has_aliases = sum(map(tensors.tensors_on_storage_of, by_storage.values())) != 2 * len(members)
    try:
        for key, group in () if has_aliases else groups.items():
            own = [watches[id(each)] for each in group.tensors]
            holdings[key] = Holding(
                own, load(key, [each.memory for each in own]), is_stacked=group.is_stacked
            )
            holdings[key].is_alone = len(groups) == 1 and len(by_storage) == len(members) == len(own)
    finally:
        if len(holdings) < len(groups):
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
