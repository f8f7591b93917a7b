"""Many inputs: each task runs in a forked process, so that not even a native crash stops the others."""

from __future__ import annotations

import gc
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hlopass.cli._failures import Failure, failure_of
from hlopass.cli._inputs import read_module
from hlopass.cli._supervisor import exit_with_parent
from hlopass.compat.forks import runs_jax
from hlopass.errors import HlopassError, SourceLocation
from hlopass.support import describe_crash, progress, reporting_os_errors
from hlopass.targets import core_count

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from hlopass.ir import Module

T = TypeVar("T")
R = TypeVar("R")


def attempt(work: Callable[[T], R], item: T) -> R | Failure:
    try:
        return work(item)
    except BrokenPipeError:
        raise
    except Exception as error:
        return failure_of(error)


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], jobs: int | None, activity: str
) -> list[R | Failure]:
    if "-" in items and len(items) > 1:
        raise HlopassError("stdin cannot be one of several inputs")
    if len(items) == 1 or runs_jax():  # A plugin may have started JAX.
        return [attempt(work, item) for item in items]
    import multiprocessing
    from multiprocessing.connection import wait

    def serve(item: T, pipe: Connection) -> None:
        gc.freeze()  # Freeing what a compiler has left in the parent can crash, without that one's threads.
        exit_with_parent(fork.parent_process().sentinel)  # type: ignore[union-attr]
        try:
            pipe.send(attempt(work, item))
        except (KeyboardInterrupt, BrokenPipeError):
            os._exit(1)

    jobs = jobs or math.ceil(core_count())
    fork = multiprocessing.get_context("fork")
    waiting, results = list(enumerate(items))[::-1], dict[int, R | Failure]()
    running: dict[Any, tuple[int, Any]] = {}
    sys.stdout.flush()
    with progress(lambda: f"{activity}: {len(results)} of {len(items)} done"):
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    index, item = waiting.pop()
                    reader, writer = fork.Pipe(duplex=False)
                    running[reader] = (index, fork.Process(target=serve, args=(item, writer)))
                    running[reader][1].start()
                    writer.close()
                for ready in wait(list(running)):
                    index, process = running.pop(ready)
                    results[index] = _collect(ready, process, items[index])
        finally:
            for _, process in running.values():
                process.kill()
    return [results[index] for index in range(len(items))]


def _collect(pipe: Any, process: Any, item: object) -> Any:
    with pipe:
        try:
            return pipe.recv()
        except EOFError:
            process.join()
            return Failure(f"{item}: error: native code {describe_crash(process.exitcode)}")
        finally:
            process.join()


def keys_of(paths: Sequence[str], key: Callable[[Module], R], jobs: int | None) -> list[R | Failure]:
    import hlopass.hashing  # noqa: F401  It is imported once, before forking.

    return in_parallel(lambda path: key(read_module(path)), paths, jobs, "hashing")


def for_each_class(
    paths: Sequence[str],
    key: Callable[[Module], Hashable],
    work: Callable[[list[str]], R],
    jobs: int | None,
    activity: str,
) -> tuple[list[R], int]:
    """Run `work` once on each list of inputs with equal keys. Returns its results, and the exit status."""
    keys = keys_of(paths, key, jobs)
    classes: dict[Hashable, list[str]] = {}
    for path, identity in zip(paths, keys):
        if not isinstance(identity, Failure):
            classes.setdefault(identity, []).append(path)
    results = in_parallel(work, list(classes.values()), jobs, activity)
    print(f"{len(paths)} inputs, {len(classes)} distinct programs", file=sys.stderr)
    finished = [result for result in results if not isinstance(result, Failure)]
    return finished, report_failures([*keys, *results])


def report_failures(outcomes: Iterable[object]) -> int:
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    for failure in failures:
        print(failure.message, file=sys.stderr)
    return max((failure.status for failure in failures), default=0)


def output_paths(inputs: Sequence[str], folder: str, suffix: str) -> dict[str, str]:
    """Return where each of several inputs goes: its path below their common folder, with another suffix."""
    sources = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100  A link keeps its name.
    common = os.path.commonpath([source.parent for source in sources])
    outputs: dict[str, Path] = {}
    for source in sources:
        output = str(Path(folder, source.relative_to(common)).with_suffix(suffix))
        if output in outputs:
            raise HlopassError(
                f"{outputs[output]} and {source} would both be written here", SourceLocation(output)
            )
        outputs[output] = source
    return dict(zip(inputs, outputs))


def make_parent(path: str) -> None:
    with reporting_os_errors(path, "write"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
