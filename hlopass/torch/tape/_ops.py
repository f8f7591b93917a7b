"""What deferring needs to know of an op: what its schema says, and which calls its kernel would refuse."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.compat.dispatch_keys import overload_named
from hlopass.compat.tensors import storage_of
from hlopass.torch.recorder import lowering_of
from hlopass.torch.state import Geometry, tensors_in

# These change their running statistics, although their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(["native_batch_norm", "cudnn_batch_norm"], (3, 4))
_SCALARWISE = ("clone", "copy_", "fill_", "zero_", "_to_copy", "ones_like", "zeros_like")
_SHAPED_BY_NUMBERS = ("arange", "range")
_NUMBER_TYPES = ("Tensor", "number", "Optional[number]", "List[number]")
# These integers choose elements, and no shape depends on them.
_POSITIONS = {
    **dict.fromkeys(["tril", "tril_", "triu", "triu_"], ("diagonal",)),
    "roll": ("shifts",),
    "select_backward": ("index",),
    "slice_backward": ("start", "end"),
}


class ArgumentKind(enum.Enum):
    WRITTEN = enum.auto()
    OPERAND = enum.auto()
    """An integer here is a number to compute with."""
    SETTING = enum.auto()
    """An integer here is a size or a dimension."""


class AtenOp:
    def __init__(self, qualified_name: str) -> None:
        self.qualified_name = qualified_name
        self.name = qualified_name.partition("::")[2].partition(".")[0]

    @cached_property
    def overload(self) -> Any:
        return overload_named(self.qualified_name)

    @cached_property
    def _arguments(self) -> list[Any]:
        return list(dispatching.schema_of(self.overload).arguments)

    @cached_property
    def kinds(self) -> list[ArgumentKind]:
        """The kind of each argument, by position."""
        return [self._kind_of(*pair) for pair in enumerate(self._arguments)]

    @cached_property
    def named_kinds(self) -> dict[str, ArgumentKind]:
        return {argument.name: kind for argument, kind in zip(self._arguments, self.kinds)}

    def _kind_of(self, position: int, argument: Any) -> ArgumentKind:
        if position in self.written:
            return ArgumentKind.WRITTEN
        is_number = argument.name in _POSITIONS.get(self.name, ()) or str(argument.type) in _NUMBER_TYPES
        return ArgumentKind.OPERAND if is_number else ArgumentKind.SETTING

    @cached_property
    def may_multiply(self) -> bool:
        """Whether the op may hold a matmul or a convolution, so that the settings of float32 count."""
        is_plain = lowering_of(self.overload) and "mm" not in self.name and "conv" not in self.name
        return not (self.is_scalarwise or is_plain)

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the arguments that the op changes in place."""
        return _UNDECLARED_WRITES.get(self.name) or tuple(
            position
            for position, argument in enumerate(self._arguments)
            if argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
        )

    @cached_property
    def has_out(self) -> bool:
        return any(argument.is_out for argument in self._arguments)

    @cached_property
    def writes(self) -> bool:
        return bool(self.written) or self.has_out

    @cached_property
    def draws(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.overload.tags

    @cached_property
    def is_scalarwise(self) -> bool:
        """Whether the op gives one number when each of its operands is one."""
        is_pointwise = torch.Tag.pointwise in self.overload.tags or self.name in _SCALARWISE
        return is_pointwise and bool(self._arguments)

    @property
    def runs_anywhere(self) -> bool:
        """Whether PyTorch is sure to have a kernel for the op. Attention may be another device's."""
        return self.qualified_name.startswith("aten::") and "attention" not in self.name

    @property
    def has_rigid_numbers(self) -> bool:
        return self.name in _SHAPED_BY_NUMBERS

    rewrite: Callable[..., Any] | None = None
    """What does the op in other ops, or returns `NotImplemented`. It takes the session first."""


def require_accepted(op: AtenOp, args: Sequence[Any]) -> None:
    """Raise if the op's kernel would refuse what its rule for shapes lets pass. PyTorch then says why."""
    _require_plain_writes(op, args)
    if (is_misuse := _MISUSES.get(op.name.removesuffix("_"))) and is_misuse(*args):
        raise NotImplementedError("arguments that PyTorch's kernel refuses")


def _mixes_dtypes(*args: Any) -> bool:
    return len({tensor.dtype for tensor in tensors_in(args)}) > 1


def _mixes_statistics(x: torch.Tensor, *args: Any) -> bool:
    """Whether a norm's dtypes differ. One of 16-bit numbers may have float32 weights."""
    return bool(x.itemsize != 2 and _mixes_dtypes(x, *args))


def _overflows(x: torch.Tensor, *args: Any) -> bool:
    number = args[-1]
    if type(number) not in (int, float) or x.dtype == torch.bool or x.is_complex():
        return False
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    return bool(max(limits.max, -limits.min) < abs(number) < torch.inf)


def _reflects_too_far(x: torch.Tensor, padding: Sequence[int]) -> bool:
    return any(width >= x.shape[-1 - position // 2] for position, width in enumerate(padding))


_ROWS: dict[str, Callable[..., bool]] = {
    "addbmm addmm addmv baddbmm binary_cross_entropy bmm mm mv": _mixes_dtypes,
    "native_batch_norm native_group_norm native_layer_norm": _mixes_statistics,
    "index_put _index_put_impl": lambda x, _, values, *rest: x.dtype != values.dtype,
    "nll_loss_forward nll_loss2d_forward": lambda _, labels, *rest: (
        labels.dtype not in (torch.int64, torch.uint8)
    ),
    "fill masked_fill": _overflows,
    "_softmax _log_softmax": lambda x, *_: not x.is_floating_point(),
    "argmax argmin rsub sub": lambda x, *_: getattr(x, "dtype", None) == torch.bool,
    "reflection_pad1d reflection_pad2d reflection_pad3d": _reflects_too_far,
}
_MISUSES = {name: is_misuse for names, is_misuse in _ROWS.items() for name in names.split()}


def _require_plain_writes(op: AtenOp, args: Sequence[Any]) -> None:
    """Raise for a write to elements that overlap, as PyTorch mostly does."""
    for target in tensors_in([args[position] for position in op.written]):
        others = [operand for operand in tensors_in(args) if operand is not target]
        aliases = [Geometry.of(other) for other in others if storage_of(other) is storage_of(target)]
        if (aliases or not target.is_contiguous()) and _overlaps(Geometry.of(target), aliases):
            raise NotImplementedError("a write to elements that overlap")


def _overlaps(target: Geometry, operands: Sequence[Geometry]) -> bool:
    others = (other for other in operands if other != target and other.is_dense and target.is_dense)
    return not target.is_nested or any(
        other.offset < target.offset + target.count and target.offset < other.offset + other.count
        for other in others
    )
