"""The private names of torch_xla, and the workarounds for what it gets wrong."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from itertools import islice
from typing import Any

import torch
import torch_xla
from torch_xla import _XLAC
from torch_xla.core import xla_builder

from hlopass.compat.pytorch import plain_tensor
from hlopass.compat.torch_tracing import setting
from hlopass.errors import HlopassError

_TAG = "__hlopass_"
_NARROWING_SETTINGS = {
    "XLA_USE_BF16": {torch.float32, torch.float64},
    "XLA_DOWNCAST_BF16": {torch.float32, torch.float64},
    "XLA_USE_32BIT_LONG": {torch.int64, torch.uint64},
}
computation_from_proto = xla_builder.computation_from_module_proto
sharding_text = _XLAC._get_xla_sharding_spec


def custom_call(
    target: str,
    operands: Sequence[torch.Tensor],
    results: Sequence[tuple[Any, Any]],
    config: str,
    *,
    is_tagged: bool = True,
) -> list[Any]:
    """Add a custom call. A tag on its target has its shapes, which torch_xla's own hash leaves out."""
    shapes, dtypes = [list(shape) for shape, _ in results], [dtype for _, dtype in results]
    tag = _TAG + sha256(repr((shapes, dtypes)).encode()).hexdigest()[:16] if is_tagged else ""
    made = _XLAC._xla_custom_call(list(operands), target + tag, shapes, dtypes, False, config, 1, {})
    return list(map(_as_ordinary_tensor, made, dtypes))


def call_computation(computation: Any, operands: Sequence[torch.Tensor], dtypes: Sequence[Any]) -> list[Any]:
    made = _XLAC._xla_user_computation("xla::hlopass", operands, computation)
    return list(map(_as_ordinary_tensor, made, dtypes))


def _as_ordinary_tensor(result: Any, dtype: torch.dtype) -> Any:
    """Mend a result of a node whose own shape is a tuple.

    An op that takes an index reads the node's shape in place of the result's, and aborts on a tuple. A view
    is a node with the right shape, and lowers to nothing. torch_xla also calls every wide integer signed.
    """
    view = torch.view_copy(result, result.shape)
    return view if view.dtype is dtype else view.to(dtype)


def with_usable_indices(returned: Any) -> Any:
    """Mend in the same way the indices that an op such as `sort` returns beside its values."""
    if "indices" not in getattr(type(returned), "__match_args__", ()) or not returned.indices.is_xla:
        return returned
    return type(returned)([returned.values, _as_ordinary_tensor(returned.indices, returned.indices.dtype)])


def within_bounds(index: Any, shape: Sequence[int]) -> Any:
    """Return an equal index with no slice that starts before the first element. torch_xla refuses those."""
    entries = list(index) if isinstance(index, tuple) else [index]
    counts = list(map(_indexed_dimensions, entries))
    sizes = iter(shape)
    for position, (entry, count) in enumerate(zip(entries, counts)):
        taken = list(islice(sizes, max(len(shape) - sum(counts), 0) if entry is ... else count))
        if isinstance(entry, slice) and taken:
            start, stop = (
                max(end, -taken[0]) if isinstance(end, int) else end for end in (entry.start, entry.stop)
            )
            entries[position] = slice(start, stop, entry.step)
    return tuple(entries) if isinstance(index, tuple) else entries[0]


def _indexed_dimensions(entry: Any) -> int:
    if isinstance(entry, torch.Tensor) and entry.dtype is torch.bool:
        return int(entry.ndim)
    return int(entry is not None and entry is not ... and not isinstance(entry, bool))


def require_exact_dtypes(dtypes: Iterable[Any] | None = None) -> None:
    """Refuse the settings under which a tensor's dtype is not that of its data. None stands for any dtype."""
    for variable, narrowed in _NARROWING_SETTINGS.items():
        is_set = os.environ.get(variable, "0").lower() not in ("", "0", "false")
        if is_set and (dtypes is None or not narrowed.isdisjoint(dtypes)):
            raise HlopassError(
                f"{variable} makes torch_xla hold tensors in other dtypes than they report",
                notes=["unset it, and convert the tensors themselves, as model.bfloat16() does"],
            )


def untagged(target: str) -> str:
    return target.partition(_TAG)[0]


def as_graph_output(tensor: torch.Tensor) -> Any:
    """Return a tensor as the result of an op, since torch_xla leaves any other out of a graph."""
    on_device = plain_tensor(tensor).to(torch_xla.device())
    [is_made] = _XLAC._check_tensor_need_materialization([on_device])
    return on_device if is_made else torch.view_copy(on_device, on_device.shape)


def graph_bytecode(outputs: Sequence[torch.Tensor]) -> bytes:
    return bytes(_XLAC._get_stablehlo(list(outputs), str(torch_xla.device()), [], True))


def graph_inputs(outputs: Sequence[torch.Tensor]) -> list[tuple[int, Any]]:
    """Return the id and tensor behind each argument of the graph of `outputs`, in order."""
    return list(zip(*_XLAC._get_tensors_xla_device_data_node(list(outputs))))


def random_seed_id() -> int:
    return int(_XLAC._get_seed_info_id())


def stored_sharding_text(tensor: torch.Tensor) -> str | None:
    """Compute the tensor, and return its data's sharding. Data that was never marked tells it only so."""
    _XLAC._xla_sync_multi([tensor], [], wait=True)
    stored = re.search(r"OpSharding: (\{.*\})", _XLAC._get_xla_tensor_debug_info(tensor))
    return stored[1] if stored else None


def keeping_scopes() -> AbstractContextManager[None]:
    """Have torch_xla write each node's scope into the graph's locations."""
    return setting(_XLAC._get_ir_debug, _XLAC._set_ir_debug, True)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Put the nodes that this thread makes in a scope. It lasts until its object is freed."""
    pusher = _XLAC.profiler.scope_pusher(name)
    try:
        yield
    finally:
        del pusher


def has_started() -> bool:
    """Whether torch_xla has opened its devices."""
    return bool(_XLAC._xla_runtime_is_initialized())
