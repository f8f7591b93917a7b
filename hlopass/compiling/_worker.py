"""Runs the compiler for hardware that is not attached in a process of its own.

Such a compiler reads its settings once, aborts on some inputs, cannot be interrupted, and would contend with
a torch_xla in the same process.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from hlopass.compiling._job import Job
from hlopass.compiling._refusals import CompilerRefusal
from hlopass.compiling._report import from_json, to_json
from hlopass.compiling._settings import JAX_DEFAULTS
from hlopass.errors import HlopassError
from hlopass.support import describe_crash, reporting_os_errors
from hlopass.targets import PLATFORMS

T = TypeVar("T")
_JOB, _MODULE, _RESULT, _FAILURE, _LOG = "job.json", "module.mlirbc", "result", "failure.json", "log"
_MAIN = f"from {__name__} import _main; _main()"


def in_worker(
    task: Callable[[Job, bytes, Path], None],
    read: Callable[[Path], T],
    job: Job,
    bytecode: bytes,
    *,
    verbose: bool,
) -> T:
    """Have a new process import `task` and call it. It writes its result to a path, which goes to `read`."""
    with (
        reporting_os_errors(tempfile.gettempdir(), "write"),
        tempfile.TemporaryDirectory(prefix="hlopass-") as name,
    ):
        folder = Path(name)
        (folder / _JOB).write_text(json.dumps(to_json(job)))
        (folder / _MODULE).write_bytes(bytecode)
        status = _run_worker([task.__module__, task.__name__], job, folder, verbose=verbose)
        if (folder / _FAILURE).exists():
            failure = json.loads((folder / _FAILURE).read_text())
            raise HlopassError(**failure) if "notes" in failure else CompilerRefusal(**failure)
        if status:
            raise CompilerRefusal(f"it {describe_crash(status, (folder / _LOG).read_bytes())}")
        return read(folder / _RESULT)


def _run_worker(task: list[str], job: Job, folder: Path, *, verbose: bool) -> int:
    environment = {
        "TPU_LOG_DIR": str(folder),
        **{name: text for name, text in os.environ.items() if name.lower() not in JAX_DEFAULTS},
        **{name.upper(): str(value) for name, value in job.jax_settings.items()},
        **PLATFORMS[job.target.platform].offline_environment,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-P", "-c", _MAIN, str(folder), *task]
    with (folder / _LOG).open("wb") as log:
        output = 2 if verbose else log
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as worker:
            try:
                return worker.wait()
            finally:
                worker.kill()


def _exit_with_parent(folder: Path) -> None:
    os.read(0, 1)  # Returns when the parent's end of the pipe closes, however the parent ends.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    folder, (home, name) = Path(sys.argv[1]), sys.argv[2:]
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    try:
        job = from_json(Job, json.loads((folder / _JOB).read_text()))
        getattr(import_module(home), name)(job, (folder / _MODULE).read_bytes(), folder / _RESULT)
    except HlopassError as error:
        (folder / _FAILURE).write_text(json.dumps({"message": error.message, "notes": error.notes}))
    except CompilerRefusal as error:
        (folder / _FAILURE).write_text(json.dumps({"message": str(error), "device_kind": error.device_kind}))
    os._exit(0)  # Tearing the compiler down takes seconds.
