"""Runs XLA in this process, and reads a report off what it makes."""

from __future__ import annotations

import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlopass.compat import scratch, xla
from hlopass.compiling._artifact import Artifact
from hlopass.compiling._job import Job
from hlopass.compiling._refusals import CompilerRefusal
from hlopass.compiling._report import Buffer, Memory, Report
from hlopass.compiling.xla._devices import capacity_of, devices_for, in_partition_order, pod_shape
from hlopass.compiling.xla._hlo_collectives import count_collectives
from hlopass.compiling.xla._stand_ins import needs_stand_ins, with_stand_ins
from hlopass.formats import parse
from hlopass.ir import tensor_type
from hlopass.manager import run_built_in
from hlopass.sharding import GSPMD, Mesh, parse_gspmd, to_gspmd
from hlopass.sharding import parse as parse_sharding
from hlopass.support import format_bytes


def run_job(job: Job, bytecode: bytes) -> Artifact:
    target, assigned = job.target, devices_for(job)
    devices = in_partition_order(assigned, job.device_order)
    capacity = capacity_of(devices[0], target)
    if capacity is not None and job.least_argument_bytes > capacity:  # XLA takes minutes to find that out.
        need, have = format_bytes(job.least_argument_bytes), format_bytes(capacity)
        raise CompilerRefusal(
            f"RESOURCE_EXHAUSTED: its arguments alone need {need} on each device, which has {have}",
            devices[0].device_kind,
        )
    started, load, is_sharded = time.perf_counter(), not target.is_offline, len(devices) > 1
    if has_stand_ins := needs_stand_ins(bytecode, target):
        bytecode = with_stand_ins(bytecode)
    free_arguments = job.free_arguments
    if job.has_scratch:
        bytecode, free_arguments = _with_placeholder(bytecode), (*free_arguments, False)

    def build(bytecode: bytes, fixed_results: Container[int] = ()) -> tuple[Any, tuple[Buffer, ...]]:
        free_results = [
            is_free and index not in fixed_results for index, is_free in enumerate(job.free_results)
        ]
        options = xla.Options(job.partitioner == "shardy", job.all_options, free_arguments, free_results)
        made = xla.compile_bytecode(bytecode, devices, options, load=load)
        return made, _with_shardings(job.results, made.get_output_shardings(), job)

    try:
        executable, results = build(bytecode)
        if job.partitioner == "gspmd" and (uneven := _uneven_free_results(job, results)):
            executable, results = build(_with_padded_results(bytecode, uneven), uneven)
        seconds = time.perf_counter() - started
        serialized = b"" if has_stand_ins else xla.serialize(executable, devices, is_loaded=load)
    except (RuntimeError, ValueError) as error:
        raise CompilerRefusal(str(error), devices[0].device_kind) from None
    report = Report(
        target=target.name,
        slices=target.slices,
        device_kind=devices[0].device_kind,
        num_devices=len(devices),
        device_assignment=tuple(device.id for device in assigned),
        mesh={},
        mesh_device_ids=None,
        hash=job.hash,
        cache="off",
        partitioner=job.partitioner,
        compiler=job.compiler,
        options=job.options,
        compile_seconds=seconds,
        flops=_flops(executable),
        memory=_memory(executable.get_compiled_memory_stats(), capacity, devices[0].platform),
        collectives=count_collectives(executable.hlo_modules()[0]) if is_sharded else (),
        arguments=_with_shardings(job.arguments, executable.get_parameter_shardings(), job),
        results=results,
        avoided_faults=job.avoided_faults,
    )
    environment = pod_shape(devices[0].client.devices()) if target.name == "tpu" else ""
    if job.has_scratch:
        serialized = scratch.with_scratch_argument(
            serialized, len(job.arguments), report.memory.temporaries + 1
        )
    return Artifact(report, serialized, environment, device_order=job.device_order)


def _with_placeholder(bytecode: bytes) -> bytes:
    module = parse(bytecode)
    module.main.add_inputs([tensor_type(scratch.PLACEHOLDER_SHAPE, "uint8", module.context)])
    return module._native_bytecode()


def _uneven_free_results(job: Job, results: Sequence[Buffer]) -> dict[int, str]:
    """Return the shardings that GSPMD chose by itself, and that do not divide their results."""
    return {
        index: result.sharding
        for index, result in enumerate(results)
        if job.free_results[index]
        and any(size % tiles for size, tiles in zip(result.shape, parse_sharding(result.sharding).tiles))
    }


def _with_padded_results(bytecode: bytes, shardings: Mapping[int, str]) -> bytes:
    module = parse(bytecode)
    outputs = module.main.outputs
    for index, sharding in shardings.items():
        outputs[index].attributes[GSPMD] = sharding
    run_built_in(module, "pad-signature")
    return module._native_bytecode()


def _with_shardings(
    buffers: tuple[Buffer, ...], protos: Sequence[Any] | None, job: Job
) -> tuple[Buffer, ...]:
    """Give buffers XLA's shardings. Those name partitions, and a report's name the module's devices."""
    parsed = map(parse_gspmd, xla.sharding_texts(protos) if job.device_count > 1 else ())
    leaves = [
        leaf for sharding in parsed for leaf in (sharding if isinstance(sharding, tuple) else [sharding])
    ]
    if not leaves or not buffers:
        return buffers
    line = Mesh({"d0": job.device_count})
    placed = (
        leaf.with_rank(len(buffer.shape)).on(line) if leaf.fully_unreduced else leaf
        for buffer, leaf in zip(buffers, leaves, strict=True)
    )
    moved = (leaf.moved(job.device_order) if job.device_order else leaf for leaf in placed)
    return tuple(replace(buffer, sharding=to_gspmd(leaf)) for buffer, leaf in zip(buffers, moved))


def _flops(executable: Any) -> float | None:
    try:
        flops = float(executable.cost_analysis().get("flops", 0))
    except xla.XlaError:
        return None
    return flops if flops >= 0 else None  # A custom call of unknown cost makes it negative.


def _memory(stats: Any, capacity: int | None, platform: str) -> Memory:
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
        peak=getattr(stats, "peak_memory_in_bytes", None) if platform == "tpu" else None,
    )
