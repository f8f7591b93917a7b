"""Runs the command in a child process, so that a native abort is a message and Ctrl-C always works.

Any standard stream may be closed. Results go to stdout, so failing to write there fails the command, while
stderr only comments on the work.
"""

from __future__ import annotations

import io
import os
import signal
import sys
import tempfile
import threading
from typing import IO, Any, NoReturn, TextIO

from hlopass.support import describe_crash

INTERRUPTED = 128 + signal.SIGINT
# Python sees Ctrl-C only between native calls, and a compile is one long call.
_GRACE_SECONDS = 2


def fork_supervisor(*, verbose: bool) -> None:
    """Fork, and return in the child. What native code writes to stderr is held back unless `verbose`."""
    with tempfile.TemporaryFile() as native_log:
        lifeline, held_end = os.pipe()
        if child := os.fork():
            _supervise(child, native_log)
        os.close(held_end)
        exit_with_parent(lifeline)
        signal.signal(signal.SIGINT, _interrupt_once)
        sys.stderr = lossy_stream(os.dup(2))
        if not verbose:
            os.dup2(native_log.fileno(), 2)


def _interrupt_once(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It comes from both the terminal and the supervisor.
    raise KeyboardInterrupt


def exit_with_parent(lifeline: int) -> None:
    """End this process when the parent's end of a pipe closes, which it does however the parent ends."""

    def watch() -> NoReturn:
        os.read(lifeline, 1)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()


def _supervise(child: int, native_log: IO[bytes]) -> NoReturn:
    sys.stderr = lossy_stream(2)
    interruptions = []

    def interrupt(number: int, _: object) -> None:
        interruptions.append(number)
        os.kill(child, signal.SIGINT)
        signal.alarm(_GRACE_SECONDS)

    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == INTERRUPTED or (interruptions and status):
        print("hlopass: interrupted", file=sys.stderr)
        os._exit(128 + (interruptions or [signal.SIGINT])[0])
    if status < 0:
        native_log.seek(0)
        cause = describe_crash(status, native_log.read()).replace("\n", "\n  ")
        print(f"error: hlopass {' '.join(sys.argv[1:])}: native code {cause}", file=sys.stderr)
    os._exit(status if status >= 0 else 2)


def reopen_closed_streams() -> None:
    """Reopen closed streams. Python would drop what is printed, and the next file would take the number."""
    for number, name, mode in ((0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)  # It is read-only, so that writing fails.
            setattr(sys, name, os.fdopen(number, mode))


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or 0
        except OSError:
            return len(data)


def lossy_stream(descriptor: int) -> TextIO:
    """Return a text stream that drops whatever it cannot write."""
    file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, errors="backslashreplace", line_buffering=True)
