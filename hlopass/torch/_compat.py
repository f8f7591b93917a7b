"""Every private torch and torch_xla name that hlopass.torch uses."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree
from torch_xla import _XLAC
from torch_xla.core import xla_builder

from hlopass.ir._types import dtype_named, tensor_type

__all__ = ["pytree"]
_TAG = "__hlopass_"

computation_from_proto = xla_builder.computation_from_module_proto
call_computation = _XLAC._xla_user_computation
sharding_text = _XLAC._get_xla_sharding_spec


def numpy_dtype(dtype: Any) -> Any:
    return dtype_named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: Any) -> Any:
    return getattr(torch, dtype.name)


def type_of(tensor: Any, context: Any) -> Any:
    return tensor_type(tensor.shape, numpy_dtype(tensor.dtype), context)


def plain_tensor(tensor: Any) -> Any:
    """What `mark_sharding` returns is a wrapper."""
    return getattr(tensor, "global_tensor", tensor)


def custom_call(
    target: str,
    operands: Sequence[Any],
    results: Sequence[tuple[Any, Any]],
    config: str,
    *,
    is_tagged: bool = True,
) -> list[Any]:
    """torch_xla caches shapes by a hash that omits a custom call's own, so a tag on the target adds them."""
    shapes, dtypes = [list(shape) for shape, _ in results], [dtype for _, dtype in results]
    tag = _TAG + sha256(repr((shapes, dtypes)).encode()).hexdigest()[:16] if is_tagged else ""
    return list(_XLAC._xla_custom_call(list(operands), target + tag, shapes, dtypes, False, config, 1, {}))


def untagged(target: str) -> str:
    return target.partition(_TAG)[0]


def graph_bytecode(outputs: Sequence[Any]) -> bytes:
    return bytes(_XLAC._get_stablehlo(list(outputs), str(torch_xla.device()), [], True))


def graph_inputs(outputs: Sequence[Any]) -> list[tuple[int, Any]]:
    """The id and tensor behind each argument of the graph of `outputs`, in order."""
    return list(zip(*_XLAC._get_tensors_xla_device_data_node(list(outputs))))


def random_seed_id() -> int:
    return int(_XLAC._get_seed_info_id())
