"""Ops that PyTorch has no decomposition for, or none that traces, written in other ops."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hlopass.torch.recorder._recipes import pull_back

aten = torch.ops.aten
Sizes = Sequence[int]
_BAG_MODES = ("sum", "mean", "amax")


def _upsampling_backward(forward: Any, gradient: Any, size: Sizes, input_size: Sizes, *rest: Any) -> Any:
    return pull_back(lambda x: forward(x, size, *rest), [gradient.new_zeros(input_size)], gradient)[0]


def _pooling_backward(forward: Any, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return pull_back(lambda x: forward(x, *rest), [x], gradient)[0]


def _adaptive_pooling_backward(forward: Any, rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _pooling_backward(forward, gradient, x, gradient.shape[-rank:])


def _max_pooling_backward(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Add each gradient at its maximum, with the channels last, which is fastest beside convolutions."""
    arrays = [array.movedim(-rank - 1, -1) for array in (x, rest[-1], gradient)]
    flat, places, gradient = (array.flatten(-rank - 1, -2) for array in arrays)
    sums = x.new_zeros(flat.shape).scatter_add(-2, places, gradient)
    return sums.view(arrays[0].shape).movedim(-1, -rank - 1)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *rest: Any) -> Any:
    *settings, wanted = rest
    found = pull_back(lambda x, weight: aten.convolution(x, weight, None, *settings), [x, weight], gradient)
    found.append(gradient.sum([0, *range(2, gradient.ndim)]))
    return tuple(part if is_wanted else None for part, is_wanted in zip(found, wanted))


def _grid_sampling_backward(gradient: Tensor, x: Tensor, grid: Tensor, *rest: Any) -> Any:
    return tuple(pull_back(lambda x, grid: aten.grid_sampler_2d(x, grid, *rest[:-1]), [x, grid], gradient))


def _distances(first: Tensor, second: Tensor, p: float, _mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, -1)


def _distances_backward(gradient: Any, first: Any, second: Any, p: float, distances: Any) -> Any:
    differences, distances = first.unsqueeze(-2) - second.unsqueeze(-3), distances.unsqueeze(-1)
    sizes = differences.abs()
    slopes = sizes == distances if p == torch.inf else (sizes / distances) ** (p - 1) * (p != 0)
    return (torch.where(sizes == 0, 0, differences.sign() * slopes) * gradient.unsqueeze(-1)).sum(-2)


def _pairwise_distances(rows: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(rows), len(rows), 1)
    return torch.linalg.vector_norm(rows[first] - rows[second], p, -1)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(x.shape)
    return torch.where(mask, source.flatten()[positions], x) if source.numel() else x


def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    mask, flat = mask.expand(gradient.shape).flatten(), gradient.new_zeros(shape).flatten()
    positions = (mask.cumsum(0) - 1).clamp(min=0)
    return flat.index_add(0, positions, torch.where(mask, gradient.flatten(), 0)).view(shape)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    along = [-1 if axis == dim % max(x.ndim, 1) else 1 for axis in range(x.ndim)]
    places = index.view(along).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


def _repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    size = int(repeats.sum()) if output_size is None else output_size
    return torch.searchsorted(repeats.cumsum(0), torch.arange(size), right=True).to(repeats.dtype)


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    pair = x.sort(dim=dim, stable=True)
    chosen = (ordered.narrow(dim, k - 1, 1) if x.ndim else ordered for ordered in pair)
    return tuple(part if keepdim else part.squeeze(dim) for part in chosen)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0, skips_nan=skips_nan)[0] if x.numel() else x.new_full((), torch.nan)
    numbers = (~x.isnan()).sum(dim, keepdim=True)  # NaNs sort last.
    middle = (numbers - 1).clamp(min=0) // 2
    if not skips_nan and x.ndim:
        middle = torch.where(numbers < x.shape[dim], numbers, middle)
    chosen = (ordered.gather(dim, middle) for ordered in x.sort(dim=dim, stable=True))
    return tuple(part if keepdim else part.squeeze(dim) for part in chosen)


def histogram(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    numbers = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    low, high = min, max
    if min == max:
        least, most = numbers.min(), numbers.max()
        low, high = least - (least == most).float(), most + (least == most).float()
    chosen = torch.div((numbers - low) * bins, high - low, rounding_mode="trunc").int().clamp(max=bins - 1)
    is_inside = (numbers >= low) & (numbers <= high)
    counted = (chosen[:, None] == torch.arange(bins, device=values.device)) & is_inside[:, None]
    return counted.sum(0).to(values.dtype)


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales: bool = False,
    mode: int = 0,
    _is_sparse: bool = False,
    factors: Tensor | None = None,
    has_last: bool = False,
    padding: int = -1,
) -> Any:
    """Return each bag's value, each index's bag, each bag's size, and the row that each maximum is from."""
    count, width = len(offsets) - has_last, weight.shape[1]
    bags = torch.searchsorted(offsets, torch.arange(len(indices), dtype=offsets.dtype), right=True) - 1
    bags = torch.where(indices == padding, count, bags)  # One more bag takes what belongs to none.
    rows = weight[indices] if factors is None else weight[indices] * factors[:, None]
    places = bags[:, None].expand(rows.shape)
    values = weight.new_zeros(count + 1, width).scatter_reduce(
        0, places, rows, _BAG_MODES[mode], include_self=False
    )
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
    winners = torch.where(rows == values[bags], indices[:, None].long(), len(weight))
    sources = winners.new_full(values.shape, -1).scatter_reduce(
        0, places, winners, "amin", include_self=False
    )
    return values[:count], bags, sizes[:count], sources[:count]


def _bags_backward(
    gradient: Any, indices: Any, _offsets: Any, bags: Any, sizes: Any, sources: Any, *rest: Any
) -> Any:
    count, scales_by_frequency, mode, is_sparse, factors = rest[:5]
    if scales_by_frequency or is_sparse:
        raise NotImplementedError("sparse or scaled gradients")
    zeros = gradient.new_zeros(count, gradient.shape[1])
    if _BAG_MODES[mode] == "amax":
        return zeros.scatter_add(0, sources.clamp(min=0), gradient * (sources >= 0))
    shares = gradient / sizes.clamp(min=1)[:, None] if _BAG_MODES[mode] == "mean" else gradient
    rows = functional.pad(shares, (0, 0, 0, 1))[bags]
    return zeros.index_add(0, indices, rows if factors is None else rows * factors[:, None])


def _trilinear(*given: Any) -> Tensor:
    """Multiply three tensors, each with new dimensions in the places that are listed for it, and sum."""
    letters = string.ascii_letters[: given[0].ndim + len(given[3])]
    *operands, result = (
        "".join(letter for dim, letter in enumerate(letters) if dim not in dims) for dims in given[3:7]
    )
    return torch.einsum(f"{','.join(operands)}->{result}", *given[:3])


def _pseudoinverse(x: Any, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    u, values, vh = torch.linalg.svd(x.tril() + x.tril(-1).mH if hermitian else x, full_matrices=False)
    atol = values.new_zeros(()) if atol is None else atol
    rtol = (atol <= 0) * torch.finfo(values.dtype).eps * max(x.shape[-2:]) if rtol is None else rtol
    is_kept = values > torch.maximum(atol[..., None], rtol[..., None] * values[..., :1])
    return (vh.mH * torch.where(is_kept, 1 / values, 0).unsqueeze(-2)) @ u.mH


def _weight_norm_backward(gradient: Any, direction: Any, length: Any, _norms: Any, dim: int) -> Any:
    return tuple(
        pull_back(lambda *pair: aten._weight_norm_interface(*pair, dim)[0], [direction, length], gradient)
    )


def _huber_loss(x: Tensor, target: Tensor, reduction: int = 1, delta: Any = 1.0) -> Tensor:
    distance = (x - target).abs()
    losses = torch.where(distance < delta, distance.square() / 2, (distance - delta / 2) * delta)
    return (lambda value: value, torch.mean, torch.sum)[reduction](losses)


def _nothing(*_: Any, **__: Any) -> None:
    """Compute nothing, for an op that only checks values. `_checks` has its condition."""


_UPSAMPLINGS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_POOLS_AND_PADS = """
    avg_pool2d avg_pool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d
"""
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{
        f"{name}_backward": partial(backward, getattr(aten, name).default)
        for names, backward in ((_UPSAMPLINGS, _upsampling_backward), (_POOLS_AND_PADS, _pooling_backward))
        for name in names.split()
    },
    "_adaptive_avg_pool2d_backward": partial(_adaptive_pooling_backward, aten._adaptive_avg_pool2d, 2),
    "_adaptive_avg_pool3d_backward": partial(_adaptive_pooling_backward, aten._adaptive_avg_pool3d, 3),
    **{
        name.format(rank): partial(_max_pooling_backward, rank)
        for name in ("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward")
        for rank in (2, 3)
    },
    "convolution_backward": _convolution_backward,
    "grid_sampler_2d_backward": _grid_sampling_backward,
    "_cdist_forward": _distances,
    "_cdist_backward": _distances_backward,
    "_pdist_forward": _pairwise_distances,
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
    "put": _put,
    "index_reduce": _index_reduce,
    "repeat_interleave.Tensor": _repeated_positions,
    "kthvalue": _kth_value,
    "median": _median,
    "nanmedian": partial(_median, skips_nan=True),
    "huber_loss.default": _huber_loss,
    "histc": histogram,
    **dict.fromkeys(["_embedding_bag", "_embedding_bag_forward_only"], _bags),
    "_embedding_bag_backward": _bags_backward,
    **dict.fromkeys(
        ["hardshrink_backward", "softshrink_backward"],
        lambda gradient, x, limit: torch.where(x.abs() <= limit, 0, gradient),
    ),
    "_weight_norm_interface_backward": _weight_norm_backward,
    "_sample_dirichlet": lambda x, *_: functional.normalize(aten._standard_gamma(x), 1, -1, 0),
    "_trilinear": _trilinear,
    "linalg_pinv.atol_rtol_tensor": _pseudoinverse,
    "linalg_lu": lambda x, **options: torch.lu_unpack(*torch.linalg.lu_factor(x, **options)),
    "addbmm": lambda x, left, right, **factors: torch.addmm(
        x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors
    ),
    "_unsafe_index": aten.index,
    "_unsafe_index_put": aten.index_put,
    **dict.fromkeys(["_assert_async", "_assert_tensor_metadata", "_linalg_check_errors"], _nothing),
}
