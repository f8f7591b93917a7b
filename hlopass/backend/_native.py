"""Runs XLA in this process, and reads a report off what it makes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlopass.annotations._padding import pad_signature
from hlopass.backend import _xla
from hlopass.backend._artifact import Artifact
from hlopass.backend._devices import assign, capacity_of, devices_of
from hlopass.backend._hlo_collectives import count_collectives
from hlopass.backend._job import CompilerRefusal, Job
from hlopass.backend._report import Buffer, Memory, Report, format_bytes
from hlopass.backend._targets import Target
from hlopass.ir import parse
from hlopass.sharding._attributes import GSPMD
from hlopass.sharding._gspmd import parse_gspmd, to_gspmd
from hlopass.sharding._parsing import parse as parse_sharding


def run_job(job: Job, bytecode: bytes) -> Artifact:
    target = Target(job.target, job.slices)
    devices = assign(devices_of(target, job.device_count), job.device_count, job.mesh_shape)
    capacity = capacity_of(devices[0], target)
    if capacity is not None and job.least_argument_bytes > capacity:  # XLA takes minutes to find that out.
        need, have = format_bytes(job.least_argument_bytes), format_bytes(capacity)
        raise CompilerRefusal(
            f"RESOURCE_EXHAUSTED: its arguments alone need {need} on each device, which has {have}",
            devices[0].device_kind,
        )
    started, load, is_sharded = time.perf_counter(), not target.is_topology, len(devices) > 1

    def build(bytecode: bytes) -> tuple[Any, tuple[Buffer, ...]]:
        made = _xla.compile_bytecode(
            bytecode, devices, shardy=job.partitioner == "shardy", overrides=job.options, load=load
        )
        return made, _with_shardings(job.results, made.get_output_shardings() if is_sharded else None)

    try:
        executable, results = build(bytecode)
        if job.partitioner == "gspmd" and (padded := _with_padded_results(bytecode, results)):
            executable, results = build(padded)
        seconds = time.perf_counter() - started
        serialized = _xla.serialize(executable, devices, is_loaded=load)
    except (RuntimeError, ValueError) as error:
        raise CompilerRefusal(str(error), devices[0].device_kind) from None
    report = Report(
        target=target.name,
        slices=target.slices,
        device_kind=devices[0].device_kind,
        num_devices=len(devices),
        device_assignment=tuple(device.id for device in devices),
        mesh={},
        mesh_device_ids=None,
        hash=job.hash,
        cache="off",
        partitioner=job.partitioner,
        compiler=job.compiler,
        options=job.options,
        compile_seconds=seconds,
        flops=_flops(executable),
        memory=_memory(executable.get_compiled_memory_stats(), capacity),
        collectives=count_collectives(executable.hlo_modules()[0]) if is_sharded else (),
        arguments=_with_shardings(
            job.arguments, executable.get_parameter_shardings() if is_sharded else None
        ),
        results=results,
    )
    return Artifact(report, serialized)


def _with_padded_results(bytecode: bytes, results: Sequence[Buffer]) -> bytes | None:
    """The module again, if GSPMD chose by itself to shard a result unevenly."""
    uneven = {
        index: each.sharding
        for index, each in enumerate(results)
        if any(size % tiles for size, tiles in zip(each.shape, parse_sharding(each.sharding).tiles))
    }
    if not uneven:
        return None
    module = parse(bytecode)
    if not (
        ports := [
            port for port in module.main.outputs if port.index in uneven and GSPMD not in port.attributes
        ]
    ):
        return None
    for port in ports:
        port.attributes[GSPMD] = uneven[port.index]
    with module.scope():
        pad_signature(module)
    return module._native_bytecode()


def _with_shardings(buffers: tuple[Buffer, ...], protos: Sequence[Any] | None) -> tuple[Buffer, ...]:
    parsed = map(parse_gspmd, _xla.sharding_texts(protos))
    leaves = [leaf for each in parsed for leaf in (each if isinstance(each, tuple) else [each])]
    if not leaves or not buffers:
        return buffers
    return tuple(
        replace(buffer, sharding=to_gspmd(leaf)) for buffer, leaf in zip(buffers, leaves, strict=True)
    )


def _flops(executable: Any) -> float | None:
    try:
        flops = float(executable.cost_analysis().get("flops", 0))
    except _xla.XlaError:
        return None
    return flops if flops >= 0 else None  # A custom call of unknown cost makes it negative.


def _memory(stats: Any, capacity: int | None) -> Memory:
    on_host = (
        stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes + stats.host_temp_size_in_bytes
    )
    return Memory(
        arguments=stats.argument_size_in_bytes,
        outputs=stats.output_size_in_bytes,
        aliased=stats.alias_size_in_bytes,
        temporaries=stats.temp_size_in_bytes,
        code=stats.generated_code_size_in_bytes,
        host=on_host - stats.host_alias_size_in_bytes,
        capacity=capacity,
    )
