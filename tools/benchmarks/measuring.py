"""Times whole processes."""

import importlib
import io
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

HLOPASS = Path(sysconfig.get_path("scripts"), "hlopass")


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: bytes


def print_table(rows):
    """Print Markdown, each row as it comes. The first is the heading."""
    for index, row in enumerate(rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def peer(name, *arguments):
    return [sys.executable, Path(__file__).with_name(f"peer_{name}.py"), *arguments]


def once(command, expected_status=0):
    """The memory is the peak of the largest process in the command's tree."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if expected_status is not None and process.returncode != expected_status:
            sys.exit(f"{command} failed:\n{err.read().decode()}")
        return Cost(seconds, usage.ru_maxrss / 1024, out.read(1 << 22))


def means(*commands, rounds=7):
    """The commands take turns, so that a change in the machine's load reaches them all.

    A shared machine switches between a fast and a slow state, and so a median would jump between the two.
    """
    # A child starts with this process's peak memory, so only the outputs of the first, untimed round are
    # kept.
    outputs = [once(command).output for command in commands]
    samples = [[once(command)._replace(output=b"") for command in commands] for _ in range(rounds)]
    return [
        Cost(
            statistics.fmean(each.seconds for each in costs),
            max(each.megabytes for each in costs),
            output,
        )
        for costs, output in zip(zip(*samples), outputs)
    ]


def workloads_beside(corpus):
    sys.path.append(str(corpus.parent))
    return importlib.import_module("workloads")


def export_workload(workloads, work, path):
    """Return the step's useful FLOPs."""
    with redirect_stdout(io.StringIO()) as said:
        workloads.export(work, path)
    return json.loads(said.getvalue())["useful_flops"]


def bridge_command(case, pipeline="bridge"):
    settings = json.loads((case / "case.json").read_text())
    flags = [
        *settings.get("flags", []),
        *(f"--bind={name}={case / kernel}" for name, kernel in settings["bind"].items()),
    ]
    if settings["mesh"]:
        flags.append(f"--mesh={settings['mesh']}")
    if settings["device_ids"]:
        flags.append(f"--device-ids={','.join(map(str, settings['device_ids']))}")
    return [HLOPASS, "run", next(case.glob("in.*")), "--pipeline", pipeline, *flags]
