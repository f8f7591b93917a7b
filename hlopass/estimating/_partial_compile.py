"""Runs the compiler as far as its buffer assignment, and reads what it has dumped by then."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from hlopass.compat import xla
from hlopass.compiling import CompilerRefusal, Job
from hlopass.compiling.xla import (
    capacity_of,
    devices_for,
    devices_of,
    in_partition_order,
    needs_stand_ins,
    with_stand_ins,
)
from hlopass.errors import HlopassError
from hlopass.estimating.dumps import Devices, Ledger, finished_dump, read_ledger
from hlopass.targets import CARDS_PER_HOST, Target, cpu_row

_POLL_SECONDS = 0.02


def ledger_of(job: Job, bytecode: bytes, folder: Path, *, to_the_end: bool = False) -> Ledger:
    """Start a compile, and read its dump as soon as that is there.

    The compiler cannot be interrupted. Unless it runs to the end, the process has to exit on return.
    """
    target, devices = job.target, in_partition_order(devices_for(job), job.device_order)
    if needs_stand_ins(bytecode, target):
        bytecode = with_stand_ins(bytecode)
    dumping = {**job.all_options, "xla_dump_to": str(folder)}
    options = xla.Options(job.partitioner == "shardy", dumping, job.free_arguments, job.free_results)
    compiling = ThreadPoolExecutor(1).submit(
        xla.compile_bytecode, bytecode, devices, options, load=not target.is_offline
    )
    while wait([compiling], None if to_the_end else _POLL_SECONDS).not_done:
        if stem := finished_dump(folder, target.platform, has_stopped=False):
            return read_ledger(stem, _described(job), target.platform)
    if (error := compiling.exception()) and not finished_dump(folder, target.platform, has_stopped=True):
        raise CompilerRefusal(str(error), devices[0].device_kind)
    return read_dump(job, folder)


def read_dump(job: Job, folder: Path) -> Ledger:
    """Read what a compile that is over has left in a folder."""
    if stem := finished_dump(folder, job.target.platform, has_stopped=True):
        return read_ledger(stem, _described(job), job.target.platform)
    raise HlopassError("this compiler's dump is not what hlopass expects: it has no memory usage report")


def _described(job: Job) -> Devices:
    target, devices = job.target, in_partition_order(devices_for(job), job.device_order)
    if target.name == "cpu":  # The simulated devices share this machine.
        return Devices("cpu", cpu_row().memory // len(devices), 1 / len(devices), ((0,),) * len(devices))
    share, places = 1.0, tuple(_place(device, target) for device in devices)
    if target.is_offline and target.platform == "tpu":
        chips = math.prod(target.sides) * target.slices
        share = min(share, chips / len(devices_of(target, job.device_count)))
    return Devices(devices[0].device_kind, capacity_of(devices[0], target) or 0, share, places)


def _place(device: Any, target: Target) -> tuple[int, ...]:
    if target.platform == "tpu":
        return getattr(device, "slice_index", 0), *device.coords
    return (device.id // CARDS_PER_HOST,)
