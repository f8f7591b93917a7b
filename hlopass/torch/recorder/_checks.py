"""What eager PyTorch demands of an op's values, such as that an index is in range. XLA demands nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hlopass.torch.recorder.lowerings import entry_for


class Check(NamedTuple):
    condition: Callable[..., Any]
    """It takes the op's arguments, and gives a tensor whose elements must all be true, or None."""
    error: type[Exception]
    """The class that eager PyTorch raises."""
    message: str


def _within(index: Tensor, size: int, *, may_be_negative: bool = False) -> Tensor:
    return (index >= (-size if may_be_negative else 0)) & (index < size)


def _along(x: Tensor, dim: int, index: Tensor, *_: Any, may_be_negative: bool = False, **__: Any) -> Tensor:
    return _within(index, x.shape[dim] if x.ndim else 1, may_be_negative=may_be_negative)


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _subscripts(x: Tensor, indices: Sequence[Any], *_: Any) -> Any:
    if any(map(is_mask, indices)):
        return None
    pairs = [(index, size) for index, size in zip(indices, x.shape) if index is not None]
    return reduce(torch.logical_and, [_within(*pair, may_be_negative=True).all() for pair in pairs])


def _labels(scores: Tensor, labels: Tensor, _weight: Any, _reduction: int, ignored: int) -> Tensor:
    return _within(labels.long(), scores.shape[min(scores.ndim - 1, 1)]) | (labels.long() == ignored)


def _divisor(left: Any, right: Any, *, rounding_mode: str | None = "floor") -> Any:
    dtype = torch.result_type(left, right)
    are_integers = not (dtype.is_floating_point or dtype.is_complex)
    return torch.as_tensor(right) != 0 if are_integers and rounding_mode else None


def _chances(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return ((x >= 0) & (x < torch.inf)).all(-1) & (x.sum(-1) > 0)


def _is_share(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return (x >= 0) & (x <= 1)


_INDEX = "an index is out of range"
_ROWS = {
    "embedding _embedding_bag _embedding_bag_forward_only": Check(
        lambda table, index, *_: _within(index, len(table)), IndexError, "index out of range in self"
    ),
    "nll_loss_forward nll_loss2d_forward": Check(_labels, IndexError, "a target is out of bounds"),
    "index index_put index_put_ _index_put_impl_": Check(_subscripts, IndexError, _INDEX),
    "index_select index_add index_add_ index_copy index_copy_ index_reduce index_reduce_": Check(
        _along, IndexError, _INDEX
    ),
    "index_fill index_fill_": Check(lambda *given: _along(*given, may_be_negative=True), IndexError, _INDEX),
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_": Check(
        _along, RuntimeError, "an index is out of bounds"
    ),
    "take put put_": Check(
        lambda x, index, *_: _within(index, x.numel(), may_be_negative=True), IndexError, _INDEX
    ),
    """div.Tensor_mode div_.Tensor_mode floor_divide floor_divide_ fmod fmod_ remainder remainder_""": Check(
        _divisor, RuntimeError, "ZeroDivisionError"
    ),
    "multinomial": Check(
        _chances, RuntimeError, "probability tensor contains either inf, nan or element < 0"
    ),
    "binary_cross_entropy": Check(_is_share, RuntimeError, "all elements of input should be between 0 and 1"),
    "bernoulli.default": Check(_is_share, RuntimeError, "a probability is not between 0 and 1"),
    "masked_scatter masked_scatter_": Check(
        lambda x, mask, source: (
            mask.expand(torch.broadcast_shapes(x.shape, mask.shape)).sum() <= source.numel()
        ),
        RuntimeError,
        "the source has fewer elements than the mask selects",
    ),
    "_assert_async": Check(lambda x, *_: x != 0, RuntimeError, "an assertion about a tensor failed"),
    "_linalg_check_errors": Check(
        lambda status, *_, **__: status == 0,
        torch.linalg.LinAlgError,
        "the matrix is singular, or is not positive-definite",
    ),
}
_CHECKS = {name: check for names, check in _ROWS.items() for name in names.split()}


def check_of(op: Any) -> Check | None:
    return entry_for(_CHECKS, op)
