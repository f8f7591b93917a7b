"""Stands in for cuDNN's attention when a GPU is named, and not attached.

From jaxlib 0.12 on, XLA wants a card in order to build cuDNN's graphs. Memory and time depend only on the
call's types, layouts and configuration, so a call under another name gives the same figures. Its code is
never kept: an executable for a named GPU is compiled again, from the module, on the card that runs it.
"""

from __future__ import annotations

import ctypes

import jax
import jaxlib.version

from hlopass.compiling._job import STAND_IN_PREFIX
from hlopass.formats import parse
from hlopass.targets import Target

_ATTENTION = "__cudnn$fmha"
_CUDNN_NEEDS_A_CARD = jaxlib.version.__version_info__ >= (0, 12)


def needs_stand_ins(bytecode: bytes, target: Target) -> bool:
    is_named_gpu = target.is_offline and target.platform == "cuda"
    return _CUDNN_NEEDS_A_CARD and is_named_gpu and _ATTENTION.encode() in bytecode


def with_stand_ins(bytecode: bytes) -> bytes:
    """Rename the calls, and tell this process's XLA of the new names. Only a worker does so."""
    module = parse(bytecode)
    calls = [op for op in module.find("stablehlo.custom_call") if str(op.target).startswith(_ATTENTION)]
    for name in {f"{STAND_IN_PREFIX}{op.target}" for op in calls}:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CDLL(None).abort), "CUDA", api_version=0)
    for op in calls:
        op.attributes["call_target_name"] = f"{STAND_IN_PREFIX}{op.target}"
    return module._native_bytecode()
