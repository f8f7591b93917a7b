"""Times whole processes."""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HLOPASS = Path(sysconfig.get_path("scripts"), "hlopass")
TOOLS = Path(__file__).resolve().parents[1]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: bytes


def print_table(rows):
    """Print Markdown, each row as it comes. The first is the heading."""
    for index, row in enumerate(rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def script(name, *arguments):
    """Return the command that runs a module of this package."""
    return [sys.executable, "-m", f"benchmarks.{name}", *arguments]


def peer(name, *arguments):
    """Return the command of a baseline, which does a job of hlopass's without it."""
    return script(f"peer_{name}", *arguments)


def once(command, expected_status=0):
    """Run a command in tools/, and return its cost. The memory is the peak of its largest process."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=TOOLS, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if expected_status is not None and process.returncode != expected_status:
            sys.exit(f"{command} failed:\n{err.read().decode()}")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read(1 << 22))


def means(*commands, rounds=7):
    """Return each command's mean cost. They take turns, so that a change in the load reaches them all.

    A shared machine switches between a fast and a slow state, and so a median would jump between the two.
    """
    # A child starts with this process's peak memory, so only the outputs of the first, untimed round are
    # kept.
    outputs = [once(command).output for command in commands]
    samples = [[once(command)._replace(output=b"") for command in commands] for _ in range(rounds)]
    return [
        Cost(
            statistics.fmean(cost.seconds for cost in costs),
            statistics.fmean(cost.cpu_seconds for cost in costs),
            max(cost.megabytes for cost in costs),
            output,
        )
        for costs, output in zip(zip(*samples), outputs)
    ]


def least_cpu_seconds(function, rounds=5):
    times = []
    for _ in range(rounds):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)
