"""Lets one process compile a program while the others wait, but never for a process that has stopped.

The lock only saves work. Entries are written atomically, so going ahead without it is always safe.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from hlopass.support import in_background

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 10.0
# A compile can hang in native code while the thread that beats goes on.
_LONGEST_WAIT_SECONDS = 1800.0


@contextmanager
def taking_turns(stem: Path) -> Iterator[None]:
    """Hold `STEM.lock`, and touch `STEM.alive` each second. The others wait for as long as that goes on."""
    heart = stem.with_suffix(".alive")
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(stem.with_suffix(".lock"))
            if _acquire(lock, heart):
                stack.callback(lock.release)
                stack.enter_context(in_background(partial(_beat, heart)))
        yield


def _acquire(lock: FileLock, heart: Path) -> bool:
    started = heard = time.monotonic()
    last_beat = None
    while (now := time.monotonic()) - heard < _SILENCE_SECONDS and now - started < _LONGEST_WAIT_SECONDS:
        with suppress(Timeout):
            lock.acquire(timeout=_BEAT_SECONDS)
            return True
        with suppress(FileNotFoundError):
            if (beat := heart.stat().st_mtime_ns) != last_beat:
                last_beat, heard = beat, time.monotonic()
    return False


def _beat(heart: Path, done: threading.Event) -> None:
    with suppress(OSError):
        while not done.wait(_BEAT_SECONDS):
            heart.touch()
        heart.unlink(missing_ok=True)
