"""The shapes of GPU clusters, and the description of a card from which XLA compiles."""

from __future__ import annotations

from hlopass.errors import HlopassError
from hlopass.targets._chips import Chip, Gpu

CARDS_PER_HOST = 8
# The driver keeps this much of a core's shared memory for each block.
_RESERVED_SHARED_BYTES = 1024


def card_count(name: str, chip: Chip, size: str) -> int:
    if ":" not in name or not size.isdigit():
        raise HlopassError(f"a target of GPUs gives their number, as in {chip.name}:16")
    if int(size) > CARDS_PER_HOST and int(size) % CARDS_PER_HOST:
        raise HlopassError(f"a host has {CARDS_PER_HOST} GPUs, so '{name}' is not a whole number of hosts")
    return int(size)


def target_config(chip: Chip, gpu: Gpu, cuda: int, cudnn: tuple[int, int]) -> str:
    """Return XLA's `GpuTargetConfigProto` as text. The limits that are written out hold for every card."""
    return f"""
        platform_name: "CUDA" device_description_str: "{chip.kind}"
        runtime_version {{ major: {cuda} }} dnn_version_info {{ major: {cudnn[0]} minor: {cudnn[1]} }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.capability} }}
          core_count: {gpu.cores} fpus_per_core: {gpu.lanes_per_core} clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {chip.memory} memory_bandwidth: {int(chip.bandwidth)}
          l2_cache_size: {gpu.cache_bytes} shared_memory_per_core: {gpu.shared_bytes_per_core}
          shared_memory_per_block_optin: {gpu.shared_bytes_per_core - _RESERVED_SHARED_BYTES}
          shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
