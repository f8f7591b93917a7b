"""What differs between the compilers of the platforms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple


class Platform(NamedTuple):
    attached: str
    """The target that stands for its attached devices."""
    own_calls: re.Pattern[str]
    """The custom calls that no other platform's compiler knows."""
    example: str = ""
    """A target of this platform that needs no hardware."""
    offline_environment: Mapping[str, str] = {}
    """What a process needs in order to compile with no hardware."""
    advised_options: Mapping[str, str | int] = {}
    """The compiler options that its makers recommend for training."""


PLATFORMS = {
    "cpu": Platform("cpu", re.compile(r"lapack_.*|blas_.*|cpu_.*")),
    "cuda": Platform(
        "gpu",
        re.compile(
            r"cu(solver|blas|sparse|dnn)?_.*|__(gpu|cudnn|cublas)\$.*|mosaic_gpu.*|triton_kernel_call"
        ),
        "h100:8",
        advised_options={
            "optimization_level": "O1",  # It hides collectives behind the compute, also in loops.
            # These are large enough for one collective to carry a whole layer's weights.
            "xla_gpu_all_gather_combine_threshold_bytes": 1 << 30,
            "xla_gpu_all_reduce_combine_threshold_bytes": 1 << 30,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": 128 << 20,
        },
    ),
    "tpu": Platform(
        "tpu",
        re.compile("tpu_custom_call"),
        "v5e:2x4",
        {
            "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server what is attached.
            "TPU_ACCELERATOR_TYPE": "v5litepod-8",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        },
    ),
}
