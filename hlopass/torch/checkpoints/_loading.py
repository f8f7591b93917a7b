"""Checks all of a checkpoint against the state, and only then gives the state its values."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from hlopass.compat import tensors
from hlopass.compat.dispatch_keys import plainly
from hlopass.errors import HlopassError, SourceLocation, abridged
from hlopass.ir import dtype_named
from hlopass.runtime import to_torch
from hlopass.support import StrPath, reporting_os_errors
from hlopass.torch.checkpoints._files import File, Stored, dtype_name
from hlopass.torch.checkpoints._index import Index, decode
from hlopass.torch.checkpoints._job import Peers, between_steps
from hlopass.torch.checkpoints._members import Members, Stateful
from hlopass.torch.checkpoints._transformers import computed_buffers
from hlopass.torch.state import (
    CPU,
    Contents,
    Entry,
    Type,
    bring_home,
    dense,
    interruptible,
    memory_of,
    new_blank,
)
from hlopass.torch.tape import install


def load(state: Any, folder: StrPath) -> None:
    """Give modules, optimizers, schedulers and tensors the values that `save` or `save_pretrained` wrote.

    A tensor on the meta device or on the devices is read at its next use, straight into the shards that
    the program wants, so the mesh may be another. Every process of a job must call it. If it fails, it has
    changed nothing.
    """
    with between_steps() as job, reporting_os_errors(folder, "read"):
        install()
        loading = _Loading(Path(folder))
        job.everywhere(lambda: loading.plan(state))
        job.everywhere(lambda: loading.verify(job))
        with ExitStack() as undo:
            job.everywhere(lambda: loading.assign(undo))
            undo.pop_all()
        job.everywhere(loading.copy_the_rest)


class _Loading:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, Stored] = {}
        self._sources: list[tuple[Any, Any]] = []
        """Each tensor that gets a value, with the `Stored` or the ordinary tensor that has it."""

    def _error(self, message: str, *notes: str) -> HlopassError:
        return HlopassError(message, SourceLocation(str(self._folder)), notes)

    def plan(self, state: Any) -> None:
        """Open the files, and find a value for all of the state."""
        members = self._members = Members(state)
        index = self._index = Index.read(self._folder)
        for name, record in index.files.items():
            if members.state.optimizers or not (record and name.startswith("optimizer")):
                self._stored |= File(self._folder / name).tensors(record)
        self._require_no_other_weights()
        self._require_no_meta_attributes()
        wanted = [entry for entry in members.entries if entry.tensor.is_meta or not members.is_derived(entry)]
        # A configuration may have changed since the save, as a rotary embedding's does for longer sequences.
        derived = [entry.name for entry in wanted if members.is_derived(entry)]
        computed = computed_buffers(members.state, derived)
        self._sources = [
            (entry.tensor, computed[entry.name] if entry.name in computed else self._source_of(entry))
            for entry in wanted
        ]
        for name, stateful in members.objects.items():
            if name not in index.objects:
                raise self._error(f"the checkpoint has no '{name}'", "leave it out to load only the rest")
            if (saved := index.objects[name]["class"]) != stateful.kind:
                raise self._error(f"'{name}' is a {stateful.kind}, and was saved from a {saved}")

    def _require_no_other_weights(self) -> None:
        """Refuse a checkpoint of a larger model, whose first layers would load without a word."""
        known = {name for entry in self._members.entries for name in entry.names}
        prefixes = tuple(prefix and f"{prefix}." for prefix in self._members.state.roots)
        others = [
            name
            for name, stored in self._stored.items()
            if name not in known and name.startswith(prefixes)
            if not self._index.files[stored.file.path.name] or stored.file.path.name.startswith("model")
        ]
        if others:
            raise self._error(
                f"the checkpoint has weights that the model lacks: {abridged(', '.join(others))}"
            )

    def _require_no_meta_attributes(self) -> None:
        for path, module in self._members.state.modules():
            for key, value in vars(module).items():
                if isinstance(value, torch.Tensor) and value.is_meta and value.is_leaf:
                    name = f"{path}.{key}".lstrip(".")
                    raise self._error(f"'{name}' would stay on the meta device, since it is no buffer")
        metas = [entry for entry in self._members.entries if entry.tensor.is_meta]
        firsts: dict[Any, Entry] = {}
        for entry in metas:
            if (first := firsts.setdefault(entry.tensor.untyped_storage(), entry)) is not entry:
                message = f"'{first.name}' and '{entry.name}' share a meta storage, and would be parted"
                raise self._error(message, "tie them by assigning one parameter to both")

    def _source_of(self, entry: Entry) -> Stored:
        tensor = entry.tensor
        if not (tensor.is_meta or tensors.is_ordinary(tensor)):
            raise self._error(f"cannot load '{entry.name}', which is no dense tensor on the CPU or a GPU")
        names = dict.fromkeys(self._index.aliases.get(name, name) for name in entry.names)
        found = [self._stored[name] for name in names if name in self._stored]
        if not found:
            notes = ["give this buffer its value before loading"] if self._members.is_derived(entry) else []
            raise self._error(f"the checkpoint has no '{entry.name}'", *notes)
        first, *others = found
        if first.shape != tensor.shape:
            message = (
                f"'{entry.name}' has the shape {list(tensor.shape)}, and was saved as {list(first.shape)}"
            )
            raise self._error(message)
        for other in others:
            if not _are_equal(first, other):
                raise self._error(
                    f"'{first.name}' and '{other.name}' are tied, and were saved with two values"
                )
        return _read_as(first, tensor)

    def verify(self, job: Peers) -> None:
        """Check this process's share of the blocks. No process knows yet which shards it will need."""
        blocks = [(stored, block) for stored in self._stored.values() for block in stored.blocks]
        with interruptible():
            for stored, block in blocks[job.rank :: job.size]:
                if block.checksum is not None:
                    stored.read_block(block)

    def assign(self, undo: ExitStack) -> None:
        """Make the changes that can be undone, which are all but the copies into PyTorch's own memory."""
        self._sources = [pair for pair in self._sources if not _point_at(*pair, undo)]
        for name, stateful in self._members.objects.items():
            data, before = self._index.objects[name]["data"], stateful.get()
            if stateful.is_optimizer:
                data = self._optimizer_state(name, stateful, data)
            else:  # Unlike an optimizer, it may copy into the tensors that it has.
                data, before = self._decoded(data), copy.deepcopy(before)
            undo.callback(stateful.set, before)
            stateful.set(data)

    def copy_the_rest(self) -> None:
        for tensor, source in self._sources:
            bring_home(tensor)
            with tensors.in_mode_of(tensor), torch.no_grad():
                tensor.copy_(_on_host(source))

    def _decoded(self, data: Any) -> Any:
        return decode(data, lambda name: _on_host(self._stored[name]))

    def _optimizer_state(self, name: str, stateful: Stateful, data: Any) -> dict[str, Any]:
        """Return the `state_dict()` for an optimizer, which may list its weights in another order."""
        groups = self._members.weights_by_name(stateful.owner)
        weights = {name: weight for group in groups for name, weight in group.items()}
        numbers = {name: number for number, name in enumerate(weights)}
        fields = dict(data["dict"])
        states = [(self._decoded(key), value) for key, value in fields.pop("state")["dict"]]
        found = {key: self._decoded(value) for key, value in fields.items()}
        if [set(group["params"]) for group in found["param_groups"]] != list(map(set, groups)):
            raise self._error(f"'{name}' was saved with other weights in its groups")
        for saved, own in zip(found["param_groups"], groups):
            saved["params"] = [numbers[name] for name in own]
            saved.pop("param_names", None)
        found["state"] = {
            numbers.get(key, key): decode(value, functools.partial(self._state_tensor, key, weights.get(key)))
            for key, value in states
        }
        return found

    def _state_tensor(self, weight_name: str, weight: Any, name: str) -> torch.Tensor:
        """Return a tensor of an optimizer's state. A number, such as a count of steps, stays on the host."""
        stored = self._stored[name]
        if weight is None or not stored.shape:
            return _on_host(stored)
        saved_weight = self._stored.get(self._index.aliases.get(weight_name, weight_name))
        if saved_weight and saved_weight.dtype == stored.dtype:
            stored = _read_as(stored, weight)
        return _unread_tensor(stored, weight.stride() if weight.shape == stored.shape else (), weight.device)


def _point_at(tensor: torch.Tensor, source: Any, undo: ExitStack) -> bool:
    """Give a tensor its value without copying it, unless PyTorch has memory for it. Return whether it did."""
    if tensor.is_meta:
        is_unread = isinstance(source, Stored) and tensor.ndim
        real = (
            _unread_tensor(source, tensor.stride(), CPU) if is_unread else _on_host(source).to(tensor.dtype)
        )
        _exchange(tensor, real.requires_grad_(tensor.requires_grad))
        undo.callback(_exchange, tensor, real)
        return True
    if (memory := memory_of(tensor)) and memory.segment:
        memory.segment.flush()
    if not ((memory := memory_of(tensor)) and memory.real is None and memory.is_filled_by(tensor)):
        return False
    undo.callback(setattr, memory, "contents", memory.contents)
    memory.contents = Contents(array=source)
    torch.autograd.graph.increment_version(tensor)
    return True


def _exchange(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Swap two tensors' contents. The first keeps its identity, and so its ties, optimizers and hooks."""
    tensors.exchange_contents(tensor, other)
    tensors.attach_hooks_again(tensor)


def _unread_tensor(stored: Stored, strides: Collection[int], device: torch.device) -> torch.Tensor:
    geometry = dense(Type(stored.shape, getattr(torch, stored.dtype.name)), tuple(strides))
    with plainly():
        return new_blank(geometry, device, Contents(array=stored))


def _read_as(stored: Stored, tensor: torch.Tensor) -> Stored:
    return dataclasses.replace(stored, dtype=dtype_named(dtype_name(tensor)))


def _on_host(source: Any) -> torch.Tensor:
    return to_torch(source.read()) if isinstance(source, Stored) else source


def _are_equal(first: Stored, second: Stored) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    whole = first.read()
    return all(whole[block.box].tobytes() == second.read_block(block).tobytes() for block in second.blocks)
