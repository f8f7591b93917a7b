"""The ops whose recording depends on more than the types of their operands: on strides, or on producers.

A rule records its op in terms of others, or returns `NotImplemented` to have it recorded as any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hlopass.compat import dispatching
from hlopass.torch.recorder import _fused_ops
from hlopass.torch.recorder._checks import is_mask
from hlopass.torch.recorder._traced_tensor import arguments_of, become, owning
from hlopass.torch.recorder._views import assign, whole_memory
from hlopass.torch.tracing import NeedsValuesError

aten = torch.ops.aten
_ROUNDING = ("ceil", "floor", "trunc", "_to_copy")


def _clone(tensor: Tensor, *, memory_format: Any = None) -> Tensor:
    like = torch.empty_like(tensor, memory_format=memory_format or torch.preserve_format)
    return owning(tensor.alias.read(), like.geometry)


def _split(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"the sizes {sizes} do not add up to {tensor.shape[dim]}")
    return [aten.slice(tensor, dim, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]


def _as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    start = tensor.storage_offset() if offset is None else offset
    flat = whole_memory(tensor, size, stride, start)
    return NotImplemented if flat.geometry == tensor.geometry else flat.as_strided(size, stride, start)


def _as_strided_scatter(tensor: Tensor, source: Tensor, *geometry: Any) -> Tensor:
    copy = whole_memory(tensor, tensor.shape, tensor.stride(), tensor.storage_offset()).clone()
    result = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    result.as_strided(*geometry).copy_(source)
    return result


def _resize(tensor: Tensor, size: Sequence[int], **_: Any) -> Tensor:
    """Give a tensor new elements. A decomposition resizes only an `out` that it then fills."""
    become(tensor, tensor.new_empty(size))
    return tensor


def _index(tensor: Tensor, indices: Sequence[Any]) -> Any:
    if any(map(is_mask, indices)):
        raise NeedsValuesError
    return NotImplemented


def _index_put(tensor: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Record `x[mask] = value` as a choice, if the value is the same for all that the mask selects."""
    if not any(map(is_mask, indices)):
        return NotImplemented
    [(start, mask), *others] = [pair for pair in enumerate(indices) if pair[1] is not None]
    after = tensor.ndim - start - mask.ndim
    if others or (values.ndim > after and values.shape[-after - 1] != 1):
        raise NeedsValuesError
    if values.ndim > after:
        values = values.reshape(
            *values.shape[: -after - 1], *[1] * mask.ndim, *values.shape[values.ndim - after :]
        )
    chosen = mask.bool().reshape((*mask.shape, *[1] * after))
    return torch.where(chosen, tensor + values if accumulate else values, tensor).to(tensor.dtype)


def _index_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    """Multiply by a factor that varies first, since PyTorch's decomposition would read it."""
    return tensor.index_add(dim, index, source * alpha) if isinstance(alpha, Tensor) else NotImplemented


def _rounding(op: Any, tensor: Tensor, **options: Any) -> Any:
    """Round a quotient exactly. XLA divides by a constant through its reciprocal, so 61 / 61 is below 1."""
    division = arguments_of("div", tensor) if tensor.is_floating_point() else None
    keeps_fractions = op is aten._to_copy and (options.get("dtype") or tensor.dtype).is_floating_point
    if not division or keeps_fractions or tensor.element_size() < 4:
        return NotImplemented
    nearest = tensor.round()
    return op(torch.where(nearest * division[1] == division[0], nearest, tensor), **options)


def _vector_norm(tensor: Tensor, order: Any = 2, dims: Any = None, *rest: Any, **options: Any) -> Any:
    """Count the dimensions from 0. PyTorch 2.9 would keep one of size 1 that is counted from the end."""
    if not tensor.ndim or min(dims or [0]) >= 0:
        return NotImplemented
    return aten.linalg_vector_norm(tensor, order, [dim % tensor.ndim for dim in dims], *rest, **options)


def _factors(name: str, matrix: Tensor) -> tuple[Any, ...]:
    """Return the LU factors that this op's gradient expects, and whether they are of the transpose."""
    is_turned = matrix.is_contiguous() and not matrix.is_complex() and dispatching.factors_the_transpose(name)
    return *torch.linalg.lu_factor_ex(matrix.mT if is_turned else matrix), is_turned


def _determinant_terms(name: str, matrix: Tensor) -> tuple[Any, ...]:
    factors, pivots, *_ = _factors(name, matrix)
    signs = torch.where(pivots == torch.arange(1, pivots.shape[-1] + 1), 1, -1)
    return factors.diagonal(0, -2, -1) * signs, factors, pivots


def _determinant(matrix: Tensor) -> Any:
    terms, *saved = _determinant_terms("_linalg_det", matrix)
    return terms.prod(-1), *saved


def _signed_log_determinant(matrix: Tensor) -> Any:
    terms, *saved = _determinant_terms("_linalg_slogdet", matrix)
    return terms.sgn().prod(-1), terms.abs().log().sum(-1), *saved


def _solve(matrix: Tensor, sides: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    *saved, status, is_turned = _factors("_linalg_solve_ex", matrix)
    is_vector = sides.ndim == 1 or sides.shape == matrix.shape[:-1]
    columns = sides[..., None] if is_vector else sides
    found = torch.linalg.lu_solve(*saved, columns, left=left, adjoint=is_turned)
    return found[..., 0] if is_vector else found, *saved, status


RULES: dict[str, Callable[..., Any]] = {
    "clone": _clone,
    "copy_": assign,
    "resize_": _resize,
    "lift_fresh": lambda tensor: tensor.detach(),
    # PyTorch's decomposition of this one goes through `as_strided`.
    "split_with_sizes": _split,
    "as_strided": _as_strided,
    "as_strided_copy.default": lambda tensor, *geometry: tensor.as_strided(*geometry).contiguous().clone(),
    "as_strided_scatter.default": _as_strided_scatter,
    "index_add.default": _index_add,
    "index.Tensor": _index,
    "index_put.default": _index_put,
    "_index_put_impl_": lambda tensor, *args: aten.index_put_(tensor, *args[:3]),
    **{f"{name}.default": partial(_rounding, getattr(aten, name)) for name in _ROUNDING},
    "linalg_vector_norm.default": _vector_norm,
    "_linalg_det.default": _determinant,
    "_linalg_slogdet.default": _signed_log_determinant,
    "_linalg_solve_ex.default": _solve,
    "_scaled_dot_product_flash_attention_for_cpu": _fused_ops.attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _fused_ops.attention_backward,
    "hlopass::barrier": _fused_ops.record_barrier,
    "hlopass::site": _fused_ops.record_site,
    "nll_loss_forward.default": _fused_ops.loss_of_log_softmax,
    "_log_softmax_backward_data.default": _fused_ops.log_softmax_backward_of_loss,
}
