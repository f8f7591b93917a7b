"""Lets one thread at a time work on the state, and lets no interrupt stop that work halfway.

Python runs signal handlers, and so raises `KeyboardInterrupt`, only in the main thread. Work that must be
done whole is therefore handed to a thread of its own, the *keeper*, while the caller waits.
"""

from __future__ import annotations

import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class _Job:
    """It waits on a bare lock, since an interrupt can leave Python's `Event` and `Future` locked."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work, self.done = work, threading.Lock()
        self.result: Any = None
        self.errors: list[BaseException] = []
        self.done.acquire()

    def run(self) -> None:
        try:
            self.result = self.work()
        except BaseException as error:
            self.errors.append(error)
        del self.work  # The keeper holds its last job, which must not keep the user's tensors alive.
        self.done.release()


class _Keeper:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        # It is a daemon, so that it still serves a checkpoint that is saved at exit.
        self.thread = threading.Thread(target=self._serve, name="hlopass-state", daemon=True)

    def finish(self, job: _Job) -> None:
        if self.thread.ident is None:
            self.thread.start()
        self._jobs.put(job)
        job.done.acquire()

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()


_keeper = _Keeper()


def _replace_keeper() -> None:
    global _keeper
    _keeper = _Keeper()


os.register_at_fork(after_in_child=_replace_keeper)


def turn() -> AbstractContextManager[Any]:
    """Return the lock to hold while using the state. The keeper works in the turn of its caller."""
    return nullcontext() if threading.current_thread() is _keeper.thread else _keeper.lock


def uninterrupted(work: Callable[[], T]) -> T:
    """Do all of `work` or none of it. An interrupt is raised once it is done, and a second one at once."""
    if threading.current_thread() is _keeper.thread:
        return work()
    job = _Job(work)
    with _keeper.lock:
        try:
            _keeper.finish(job)
        except BaseException:
            _keeper.finish(_Job(lambda: None))  # Jobs are done in order.
            raise
    if job.errors:
        raise job.errors.pop()
    result: T = job.result
    return result


@contextmanager
def postponing_signals() -> Iterator[None]:
    """Run the user's signal handlers after the block, since one may save the state. Ctrl-C stays as it is."""
    arrived: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}

    def deliver() -> None:
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        for number, handler in handlers.items():
            if callable(handler) and handler is not signal.default_int_handler:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
