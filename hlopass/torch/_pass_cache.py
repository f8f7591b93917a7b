"""Runs the passes on a recorded module, or takes their result from the cache."""

from __future__ import annotations

import base64
import enum
import functools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from hlopass.compiling import Cache, compiler_versions, digest_of, process_tie
from hlopass.formats import parse
from hlopass.ir import Module
from hlopass.pipeline import Context, PipelineSpec, build_pipeline, is_built_in
from hlopass.running import rewritten

_FORMAT, _SUFFIX = 1, ".rewritten"
_LIBRARIES = ("jax", "numpy")
_LOGGERS = tuple(map(logging.getLogger, ("hlopass.passes", "hlopass.patterns")))
_PACKAGE = Path(__file__).parent.parent
_IMPORTED_AT = time.time()


@dataclass(frozen=True)
class _Message:
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class _Entry:
    bytecode: str
    """The module after the passes, in base 64."""
    messages: tuple[_Message, ...]
    """What the passes logged, which a hit logs again."""


def rewrite_through_cache(settings: Context, pipeline: PipelineSpec) -> tuple[Module, bool]:
    """Return the settings' module after a pipeline, and whether it came from the cache."""
    if (key := _key_of(settings, pipeline)) is None:
        return rewritten(settings, pipeline), False
    cache = Cache()
    if entry := cache.read_data(key, _SUFFIX, _Entry, _FORMAT):
        for message in entry.messages:
            logging.getLogger(message.logger).log(message.level, "%s", message.text)
        return parse(base64.b64decode(entry.bytecode), settings.module.source), True
    with _overhearing() as messages:
        module = rewritten(settings, pipeline)
    if not process_tie(module):
        bytecode = base64.b64encode(module._native_bytecode()).decode()
        cache.write_data(key, _SUFFIX, _Entry(bytecode, tuple(messages)), _FORMAT, "the result of the passes")
    return module, False


def _key_of(settings: Context, pipeline: PipelineSpec) -> str | None:
    """Return a digest of all that the passes read, or None if some of that is the user's code.

    The module counts byte for byte. Its canonical hash leaves out names, roles and locations, and passes
    read phases and module paths from those.
    """
    passes, target = build_pipeline(pipeline), settings.target
    assert target is not None
    are_ours = all(is_built_in(type(step).__module__) for step in passes)
    options = [sorted(vars(step).items()) for step in passes if are_ours]
    if not are_ours or not _is_plain(options) or (code := _digest_of_code()) is None:
        return None
    return digest_of(
        sha256(settings.module._native_bytecode()).hexdigest(),
        settings.module.source,
        repr([*zip(map(type, passes), options)]),
        repr((target, settings.chip, settings.memory, settings.requested_memory)),
        (code, compiler_versions(target), jax.config.jax_enable_x64),
        [logger.getEffectiveLevel() for logger in _LOGGERS],
    )


def _is_plain(option: Any) -> bool:
    """Whether the repr of an option says all that there is to it."""
    if isinstance(option, tuple | list):
        return all(map(_is_plain, option))
    return isinstance(option, int | float | str | enum.Enum | None)


@functools.cache
def _digest_of_code() -> str | None:
    """Hash hlopass's files, as a checkout changes under one version. It is None if this process is stale."""
    digest = sha256(repr([metadata.version(library) for library in _LIBRARIES]).encode())
    for folder, _, names in sorted(os.walk(_PACKAGE, followlinks=True)):
        if Path(folder).name == "__pycache__":
            continue
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.stat().st_mtime > _IMPORTED_AT:
                return None
            digest.update(os.fsencode(path.relative_to(_PACKAGE)) + sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@contextmanager
def _overhearing() -> Iterator[list[_Message]]:
    """Note what the passes log. A handler would not do, since any handler silences Python's default one."""
    messages: list[_Message] = []

    def note(record: logging.LogRecord) -> bool:
        messages.append(_Message(record.name, record.levelno, record.getMessage()))
        return True

    with ExitStack() as stack:
        for logger in _LOGGERS:
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield messages
