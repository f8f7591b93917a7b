"""The on-disk cache, and its keys. Whatever goes wrong with it costs a recompile, and nothing else."""

from __future__ import annotations

import gzip
import json
import logging
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from hlopass import __version__
from hlopass.compiling._artifact import Artifact, read_artifact, write_artifact
from hlopass.compiling._environment import digest_of, machine_digest
from hlopass.compiling._job import Job
from hlopass.compiling._program import Program
from hlopass.compiling._report import from_json, to_json
from hlopass.compiling._settings import compiler_flags
from hlopass.errors import HlopassError
from hlopass.pipeline import Size
from hlopass.support import PARTIAL_SUFFIX, atomic_write, reporting_os_errors
from hlopass.targets import Target

T = TypeVar("T")
LOG = logging.getLogger("hlopass.cache")
_FOLDER = "executables-v1"
# Raising this retires every entry in the cache. Raise it when a fault's remedy changes.
_KEY_SCHEME = 3
_DEFAULT_SIZE = "10G"
# The folder may be the user's own, so only files that are named like ours are ever deleted.
_OURS = re.compile(r"\.?[0-9a-f]{64}\.(lock|alive|(hlox|profile|rewritten)(\.[0-9a-f]+\.partial)?)")
_ENTRIES = (".hlox", ".profile", ".rewritten")
_ABANDONED_SECONDS = 24 * 3600


class CacheUsage(NamedTuple):
    folder: Path
    entries: int
    bytes: int
    limit: int


class Cache:
    def __init__(self) -> None:
        self.folder = _root() / _FOLDER
        try:
            self.limit = int(Size.parse(os.environ.get("HLOPASS_CACHE_SIZE") or _DEFAULT_SIZE))
        except HlopassError as error:
            raise HlopassError(f"HLOPASS_CACHE_SIZE: {error.message}") from None

    def get_or_compile(self, key: str, compile: Callable[[], Artifact]) -> tuple[Artifact, bool]:
        """Return the artifact, and whether it was there already. Of several processes, one compiles."""
        if found := self._read(key):
            return found, True
        from hlopass.compiling._compile_lock import taking_turns

        with taking_turns(self.folder / key):
            if found := self._read(key):
                return found, True
            artifact = compile()
            self._write(key, artifact)
        return artifact, False

    def read_data(self, key: str, suffix: str, kind: type[T], format: int) -> T | None:
        """Return an entry of plain data, if it is whole and states this format and this key."""
        path = self.folder / f"{key}{suffix}"
        with suppress(OSError, ValueError, TypeError, EOFError, zlib.error):
            label, stored = json.loads(gzip.decompress(path.read_bytes()))
            if label == {"format": format, "key": key}:
                os.utime(path)
                found: T = from_json(kind, stored)
                return found
        return None

    def write_data(self, key: str, suffix: str, data: object, format: int, description: str) -> None:
        labelled = [{"format": format, "key": key}, to_json(data)]
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self.folder / f"{key}{suffix}") as stream:
                stream.write(gzip.compress(json.dumps(labelled).encode(), 1))
            self._evict()
        except (HlopassError, OSError) as error:
            LOG.warning("warning: %s was not cached: %s", description, getattr(error, "message", error))

    def info(self) -> CacheUsage:
        sizes = [status.st_size for path, status in self._files() if path.suffix in _ENTRIES]
        return CacheUsage(self.folder, len(sizes), sum(sizes), self.limit)

    def clear(self) -> None:
        for path, _ in self._files():
            with reporting_os_errors(path, "delete"):
                path.unlink(missing_ok=True)

    def _read(self, key: str) -> Artifact | None:
        path = self.folder / f"{key}.hlox"
        try:
            artifact = read_artifact(path)
        except HlopassError:
            return None
        with suppress(OSError):
            os.utime(path)  # Eviction goes by last use.
        # An entry holds its key in place of a module, so one under the wrong name is not believed.
        return artifact._replace(module=b"") if artifact.module == key.encode() else None

    def _write(self, key: str, artifact: Artifact) -> None:
        try:
            if len(artifact.executable) <= self.limit:
                write_artifact(self.folder / f"{key}.hlox", artifact._replace(module=key.encode()))
            self._evict()
        except (HlopassError, OSError) as error:
            LOG.warning("warning: the executable was not cached: %s", getattr(error, "message", error))

    def _evict(self) -> None:
        kept = 0
        for path, status in sorted(self._files(), key=lambda file: -file[1].st_mtime_ns):
            if path.suffix in (".lock", ".alive", PARTIAL_SUFFIX):
                is_spent = time.time() - status.st_mtime > _ABANDONED_SECONDS
            else:
                kept += status.st_size
                is_spent = kept > self.limit
            if is_spent:
                path.unlink(missing_ok=True)

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):  # Another process evicted it.
                if _OURS.fullmatch(path.name):
                    files.append((path, path.stat()))
        return files


def cache_key(program: Program, job: Job) -> str:
    """Return a digest of all that decides the executable."""
    from importlib import metadata

    target = program.target
    settings = (job.all_options, job.avoided_faults, job.jax_settings, compiler_flags(target))
    versions = (_KEY_SCHEME, __version__, job.compiler, metadata.version("jax"))
    hardware = (machine_digest(target), _attached(target, job.device_count))
    return digest_of(program.identity, target, settings, versions, *hardware)


def _attached(target: Target, needed: int) -> list[str]:
    """Describe what `gpu` or `tpu` stands for on this machine."""
    if target.name not in ("gpu", "tpu"):
        return []
    from hlopass.compiling.xla import devices_of

    devices = devices_of(target, needed)
    return [devices[0].client.platform_version, *(f"{device.device_kind} {device!r}" for device in devices)]


def _root() -> Path:
    if chosen := os.environ.get("HLOPASS_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("hlopass")
