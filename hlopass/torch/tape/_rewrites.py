"""The ops that are done in terms of others at each call, or by PyTorch at once.

A *rewrite* takes the session, the op and its arguments, and returns the op's result or `NotImplemented`. It
is for what the recorder cannot do, since that sees an op only once, and with no values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hlopass.compat import dispatching, pytorch, tensors
from hlopass.compat.dispatch_keys import at_the_kernels, plainly
from hlopass.runtime import from_torch
from hlopass.support import replacing_value
from hlopass.torch.recorder import as_assignment, entry_for, is_mask, lowering_of
from hlopass.torch.state import CPU, READER, Contents, Type, dense, dense_like, new_blank, peek, tensors_in
from hlopass.torch.tape import _fused_updates
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._segment import UnrecordableError
from hlopass.torch.tape._session import Session

aten = torch.ops.aten
Rewrite = Callable[..., Any]
# PyTorch draws up to so many numbers at once. Sending them costs less than a program's own generator does.
_LARGEST_HOST_DRAW = 1 << 14


def _number(session: Session, op: AtenOp, tensor: torch.Tensor) -> Any:
    session.has_used_python = True
    return pytorch.number_in(tensor if pytorch.is_at_home(tensor) else peek(tensor))


def _filled(session: Session, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    """Make a scalar on the host, and an optimizer's first state as an input that the devices fill.

    The optimizer's first step is then the same program as its second.
    """
    if session.defers_scalars and not session.starts_optimizer:
        return NotImplemented
    models = [torch.empty((), dtype=args[0].dtype, device=CPU)] if isinstance(args[0], torch.Tensor) else []
    rest, is_like = args[len(models) :], op.name.endswith("_like")
    shape = args[0].shape if is_like else () if op.name == "scalar_tensor" else rest[0]
    device = kwargs.get("device") or (args[0].device if models else CPU)
    if not (shape or is_like or session.defers_scalars) and device == CPU:
        with at_the_kernels():
            return op.overload(*models, *rest, **kwargs)
    if not (session.starts_optimizer and op.name in _STATE_MAKERS and session.is_in_update()):
        return NotImplemented
    with plainly():
        element = op.overload(*models, *(rest if is_like else [[], *rest[1:]]), **kwargs | {"device": CPU})
        is_laid_out_alike = is_like and kwargs.get("memory_format") in (None, torch.preserve_format)
        geometry = dense(Type(tuple(shape), element.dtype), args[0].stride() if is_laid_out_alike else ())
        contents = Contents(array=np.broadcast_to(from_torch(element), geometry.shape))
        return new_blank(geometry, session.device_of_results(op, args, kwargs), contents)


_STATE_MAKERS = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "ones", "ones_like")


def _draw(session: Session, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    """Have PyTorch make a small draw that reads no tensor. It then has eager's values, and can be read."""
    like = args[0] if isinstance(args[0], torch.Tensor) else None
    lists = (value for value in args if isinstance(value, list))
    sizes = next(lists, args[:1]) if like is None else like.shape
    if any(isinstance(value, torch.Tensor) for value in args[1:]):
        return _draw_from(session, op, *args, **kwargs)
    if not session.draws_on_the_host or math.prod(sizes) > _LARGEST_HOST_DRAW:
        return NotImplemented
    session.has_used_python = True
    with at_the_kernels():
        if like is not None:
            geometry = dense_like(like)
            args = (torch.empty_strided(*geometry[::2], dtype=like.dtype, device=like.device), *args[1:])
        drawn = op.overload(*args, **kwargs)
    return like.copy_(drawn) if like is not None and op.written else drawn


def _draw_from(session: Session, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    """Have PyTorch make a small draw whose distribution is a tensor, which is read for that."""
    is_small = all(operand.numel() <= _LARGEST_HOST_DRAW for operand in tensors_in(args))
    if not (is_small and session.draws_on_the_host):
        return NotImplemented
    return _at_once(session, op, *args, **kwargs)


def _at_once(session: Session, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    """Read an op's operands and have PyTorch compute it, in a session that has values."""
    if session.defers_scalars or session.is_rehearsal:
        return NotImplemented
    return session.run_in_pytorch(op, args, kwargs)


def _arange(session: Session, op: AtenOp, start: Any, end: Any, *step: Any, **options: Any) -> Any:
    """Add the start to a range from 0, so that a start which varies is no part of a shape."""
    is_int64 = options.get("dtype") in (None, torch.int64)
    is_whole = is_int64 and all(type(number) is int for number in (start, end, *step))
    if not is_whole or step not in ((), (1,)) or end < start or session.is_exporting:
        return NotImplemented
    return aten.arange.default(end - start, **options) + start


def _by_positions(
    session: Session, op: AtenOp, tensor: torch.Tensor, indices: Sequence[Any], *rest: Any
) -> Any:
    """Read only the masks of an op that needs their values, so that the indexed tensor stays deferred."""
    if not any(map(is_mask, indices)):
        return NotImplemented
    try:
        return session.record(op, (tensor, indices, *rest), {})
    except UnrecordableError:
        positions: list[Any] = []
    with replacing_value(READER, "indexing by a mask"):
        for index in indices:
            if is_mask(index) and index.shape != tensor.shape[len(positions) :][: index.ndim]:
                return NotImplemented
            positions += index.nonzero().unbind(1) if is_mask(index) else [index]
    return op.overload(tensor, positions, *rest)


def _resize(
    session: Session, op: AtenOp, tensor: torch.Tensor, size: Any, *, memory_format: Any = None
) -> Any:
    if not tensors.is_ordinary(tensor):
        return NotImplemented
    with plainly():
        shape = size.shape if isinstance(size, torch.Tensor) else size
        is_plain = memory_format in (None, torch.preserve_format)
        resized = torch.empty(shape, device="meta", memory_format=None if is_plain else memory_format)
    room = tensors.storage_of(tensor).nbytes()
    if tensor.shape == resized.shape and is_plain:
        return tensor
    if (tensor.storage_offset() + resized.numel()) * tensor.itemsize <= room:
        return tensor.as_strided_(resized.shape, resized.stride())
    if room:
        return NotImplemented
    return _set(session, op, tensor, tensor.new_empty_strided(shape, resized.stride()))


def _set(session: Session, op: AtenOp, tensor: torch.Tensor, source: Any) -> Any:
    if source.dtype != tensor.dtype:
        return NotImplemented
    tensor.data = source
    return tensor


def _inlined(function: Callable[..., Any]) -> Rewrite:
    return lambda session, op, *args, **kwargs: function(*args, **kwargs)


_ROWS: dict[str, Rewrite] = {
    "_local_scalar_dense": _number,
    "lift_fresh": lambda session, op, tensor: session.take_literal(tensor),
    "_linalg_check_errors": _at_once,  # Callers catch its error, and try again with a larger diagonal.
    "record_stream": lambda *_: None,
    " ".join([*_STATE_MAKERS, "new_ones", "scalar_tensor"]): _filled,
    """
    rand rand_like randn randn_like randint randint_like randperm normal.float_float bernoulli.p bernoulli_
    cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_
    """: _draw,
    """
    bernoulli.default bernoulli.Tensor binomial multinomial normal.Tensor_float normal.float_Tensor
    normal.Tensor_Tensor poisson _sample_dirichlet _standard_gamma
    """: _draw_from,
    "arange.start arange.start_step": _arange,
    "index.Tensor index_put.default index_put_.default _index_put_impl_.default": _by_positions,
    "resize_ resize_as_": _resize,
    "set_.source_Tensor": _set,
    **{name: _inlined(function) for name, function in _fused_updates.UPDATES.items()},
}
_REWRITES = {name: rewrite for names, rewrite in _ROWS.items() for name in names.split()}


def rewrite_of(op: AtenOp) -> Rewrite | None:
    overload = op.overload
    if op.has_out:
        assignment = as_assignment(overload, lambda functional, *args, **kwargs: functional(*args, **kwargs))
        return assignment and _inlined(assignment)
    if rewrite := entry_for(_REWRITES, overload):
        return rewrite
    # Python that the user wrote runs at each call. The ops of a list are those of its tensors.
    is_users = pytorch.is_custom_op(overload) and not lowering_of(overload)
    definition = dispatching.definition_of(overload)
    if not definition and (is_users or op.name.startswith("_foreach_")):
        definition = dispatching.general_kernel_of(overload)
    return _inlined(definition) if definition else None
