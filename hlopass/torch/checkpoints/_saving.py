"""Writes a checkpoint beside the last one, and then replaces that in one step."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from hlopass.compat import tensors
from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir import Array
from hlopass.runtime import from_torch
from hlopass.runtime.devices import own_shards
from hlopass.support import StrPath, reporting_os_errors
from hlopass.torch.checkpoints._files import CODES, Block, File, NewFile, dtype_name
from hlopass.torch.checkpoints._index import (
    Index,
    encode,
    file_name,
    require_no_other_model,
    sweep,
    write_durably,
)
from hlopass.torch.checkpoints._job import Peers, between_steps
from hlopass.torch.checkpoints._members import Members, Stateful, unused
from hlopass.torch.checkpoints._transformers import configuration_files
from hlopass.torch.state import all_processes_asking, interruptible, memory_of, peek

_FILE_BYTES = 4 << 30
_LOCK = ".lock"
_SHARED_FOLDER = "all processes must be able to write to one file in this folder at once"


def save(state: Any, folder: StrPath) -> None:
    """Write modules, optimizers, schedulers and tensors to a folder, as safetensors.

    Values on the devices stay there. Every process of a job must call it, and each writes its own shards.
    The folder's last checkpoint stays whole until the new one is.
    """
    with between_steps() as job, reporting_os_errors(folder, "write"), ExitStack() as cleanup:
        saving = _Saving(job, Path(folder))
        if len(set(map(str, job.everywhere(lambda: saving.plan(state))))) > 1:
            raise HlopassError("the processes of this job are saving different tensors")
        names = job.first(lambda: saving.create_files(cleanup))
        written = job.everywhere(lambda: saving.write(names))
        records = saving.records(names, written)
        if job.size > 1:
            job.everywhere(lambda: _read_back(saving.folder, records, written[job.rank]))
        job.first(lambda: saving.commit(records, cleanup))


class _Saving:
    def __init__(self, job: Peers, folder: Path) -> None:
        self._job, self.folder = job, folder
        self._tensors: dict[str, dict[str, Any]] = {"model": {}, "optimizer": {}, "state": {}}
        """By the kind of their file, and then by name."""
        self._names: set[str] = set()

    def plan(self, state: Any) -> list[int]:
        """Find all that is to be saved, and return the checksums of the files' headers."""
        members = Members(state)
        self._aliases = {alias: entry.name for entry in members.entries for alias in entry.names[1:]}
        for entry in members.entries:
            self._store("model" if members.is_in_model(entry) else "state", entry.name, entry.tensor)
        self._objects = {name: self._encoded(members, name, item) for name, item in members.objects.items()}
        self._configuration = configuration_files(members.state.roots.get(""))
        self._files = [(kind, NewFile(part)) for kind, own in self._tensors.items() for part in _batched(own)]
        return [file.header_checksum for _, file in self._files]

    def _store(self, kind: str, name: str, tensor: torch.Tensor) -> str:
        if tensor.is_meta:
            raise HlopassError(f"cannot save '{name}', which is on the meta device and has no value")
        if not tensors.is_ordinary(tensor):
            raise HlopassError(f"cannot save '{name}', which is no dense tensor on the CPU or a GPU")
        if dtype_name(tensor) not in CODES:
            raise HlopassError(f"cannot save '{name}', since safetensors has no {dtype_name(tensor)}")
        self._names.add(name := unused(name, self._names))
        self._tensors[kind][name] = tensor
        return name

    def _encoded(self, members: Members, name: str, stateful: Stateful) -> dict[str, Any]:
        data, kind = stateful.get(), "state"
        if stateful.is_optimizer:
            data, kind = _by_weight_names(data, members.weights_by_name(stateful.owner)), "optimizer"
        return {"class": stateful.kind, "data": encode(data, name, lambda *named: self._store(kind, *named))}

    def create_files(self, cleanup: ExitStack) -> list[str]:
        """Take the folder, make the files with their headers, and return their names."""
        if not self.folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(_remove_if_empty, self.folder)
        require_no_other_model(self.folder)
        cleanup.enter_context(FileLock(self.folder / _LOCK))  # Another save would sweep these files away.
        sweep(self.folder)
        cleanup.callback(sweep, self.folder)
        own = os.urandom(6).hex()
        names = [file_name(kind, own, number) for number, (kind, _) in enumerate(self._files, 1)]
        for name, (_, file) in zip(names, self._files):
            file.create(self.folder / name)
        return names

    def write(self, names: Sequence[str]) -> dict[str, list[Block]]:
        """Write this process's shards, and return their blocks by the tensor's name."""
        written = {}
        for path, (_, file) in zip(map(self.folder.joinpath, names), self._files):
            if not path.exists():
                raise HlopassError("cannot find the new file", SourceLocation(str(path)), [_SHARED_FOLDER])
            with (
                interruptible(),
                reporting_os_errors(path, "write"),
                os.fdopen(os.open(path, os.O_WRONLY), "wb") as stream,
            ):
                for name, tensor in file.tensors.items():
                    written[name] = file.write(stream, name, _own_parts(name, tensor, self._job))
                stream.flush()
                os.fsync(stream.fileno())
        return written

    def records(self, names: Sequence[str], written: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return what the index says of each file, from the blocks that each process wrote."""
        records = {}
        for path, (_, file) in zip(names, self._files):
            blocks = {
                name: [Block(*block) for own in written for block in own[name]] for name in file.tensors
            }
            for name, tensor in file.tensors.items():
                if sum(math.prod(block.shape) for block in blocks[name]) != tensor.numel():
                    raise HlopassError(f"the processes of this job disagree on how '{name}' is sharded")
            records[path] = {"header": file.header_checksum, "blocks": blocks}
        return records

    def commit(self, records: dict[str, Any], cleanup: ExitStack) -> None:
        for name, text in self._configuration.items():
            write_durably(self.folder / name, text)
        weights = self._tensors["model"]
        weight_map = {name: path for path in records for name in records[path]["blocks"] if name in weights}
        total_size = sum(tensor.nbytes for tensor in weights.values())
        Index(records, self._aliases, self._objects).commit(self.folder, weight_map, total_size)
        cleanup.close()


def _by_weight_names(data: dict[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return an optimizer's state with its weights' names in place of their numbers."""
    pairs = list(zip(data["param_groups"], groups, strict=True))
    names = {number: name for group, own in pairs for number, name in zip(group["params"], own, strict=True)}
    return data | {
        "state": {names.get(key, key): value for key, value in data["state"].items()},
        "param_groups": [group | {"params": list(own)} for group, own in pairs],
    }


def _batched(named: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the tensors of each file."""
    batch: dict[str, Any] = {}
    size = 0
    for name, tensor in named.items():
        batch[name] = tensor
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _own_parts(name: str, tensor: torch.Tensor, job: Peers) -> Iterator[tuple[Sequence[int], Array]]:
    """Yield the parts of a tensor that this process writes, and leave its value where it is."""
    if (memory := memory_of(tensor)) and memory.segment:
        memory.segment.flush()
    if memory := memory_of(tensor):
        if memory.is_lost:
            raise HlopassError(f"cannot save '{name}', whose value was lost in a call that failed")
        array, row = memory.contents.locate()
        if array is not None and memory.is_filled_by(tensor):
            yield from own_shards(array, row, is_first=job.is_first)
            return
    with all_processes_asking():
        value = peek(tensor)
    if memory:
        memory.contents.free_host()
    if job.is_first:
        yield (0,) * tensor.ndim, from_torch(value)


def _read_back(folder: Path, records: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Check this process's blocks, since some network file systems lose one of two writes to a file."""
    try:
        for path, record in records.items():
            for name, stored in File(folder / path).tensors(record).items():
                for block in own[name]:
                    stored.read_block(Block(*block))
    except HlopassError as error:
        error.notes.append(_SHARED_FOLDER)
        raise


def _remove_if_empty(folder: Path) -> None:
    if {path.name for path in folder.iterdir()} <= {_LOCK}:
        shutil.rmtree(folder)
