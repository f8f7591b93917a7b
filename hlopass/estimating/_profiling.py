"""Runs the TPU compiler as far as its buffer assignment, and reads what it has dumped by then."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from hlopass.compat import xla
from hlopass.compiling import CompilerRefusal, Job
from hlopass.compiling.xla import assign, capacity_of, devices_of, in_partition_order
from hlopass.errors import HlopassError
from hlopass.estimating.dumps import Devices, Profile, finished_dump, read_profile
from hlopass.targets import Target

_POLL_SECONDS = 0.02


def profile_job(job: Job, bytecode: bytes, folder: Path) -> Profile:
    """The compiler cannot be interrupted, and may still be running on return.

    The process has to exit then.
    """
    target = Target(job.target, job.slices)
    available = devices_of(target, job.device_count)
    devices = in_partition_order(assign(available, job.device_count, job.mesh_shape), job.device_order)
    kind, devices_per_chip = (
        devices[0].device_kind,
        len(available) // (math.prod(target.sides) * target.slices),
    )
    chip = Devices(kind, capacity_of(devices[0], target) or 0, len(devices), max(1, devices_per_chip))
    dumping = {**job.options, "xla_dump_to": str(folder)}
    options = xla.Options(job.partitioner == "shardy", dumping, job.free_arguments, job.free_results)
    compiling = ThreadPoolExecutor(1).submit(xla.compile_bytecode, bytecode, devices, options, load=False)
    while True:
        is_over = not wait([compiling], _POLL_SECONDS).not_done
        if stem := finished_dump(folder, has_stopped=is_over):
            return read_profile(stem, chip)
        if is_over and (error := compiling.exception()):
            raise CompilerRefusal(str(error), kind)
        if is_over:
            raise HlopassError(
                "this libtpu's dump is not what hlopass expects: it has no memory usage report"
            )
