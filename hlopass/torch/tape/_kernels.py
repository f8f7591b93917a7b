"""Connects PyTorch to the sessions: its dispatcher, its backward passes and its optimizers.

The tensors of an export say that they are on the CPU, where PyTorch would give them the CPU's meaning. So
CUDA's autocast, and its choice of a kernel for attention, are done here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hlopass.compat import autograd, dispatch_keys, dispatching, torch_tracing
from hlopass.compat.dispatch_keys import (
    COMPOSITES,
    CUDA_AUTOCAST,
    MODES_COME_LATER,
    RECORDING,
    count_modes,
    without,
)
from hlopass.torch.state import (
    TURNS,
    bring_home,
    map_tensors,
    notice_eager_use,
    notice_op,
    run_eagerly,
    tensors_in,
)
from hlopass.torch.tape._backward import run_backward
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._rewrites import rewrite_of
from hlopass.torch.tape._session import THREAD, Session, current_session

_LITERAL = "aten::lift_fresh"
# Native code fills what it gets from this op through a pointer, and a subclass's constructor wraps it. Memory
# that is only ever overwritten costs nothing, and is no input.
_EMPTY = "aten::empty.memory_format"


_NEWCOMERS = dispatch_keys.Newcomers()
aten = torch.ops.aten
# CUDA's autocast computes these in its own dtype, and these in that of their widest operand. All its other
# ops, such as softmax, sums and norms, are computed in float32.
_NARROWED = frozenset(
    """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm
    addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv
    prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
_PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot".split()  # noqa: SIM905
)


def install() -> None:
    """Set PyTorch up for recording all the ops that it has now. Eager code runs as it did."""
    with TURNS.lock:
        for op in _NEWCOMERS.find():
            passes = (op.is_view or op.is_composite or op.name == _EMPTY) and op.name != _LITERAL
            dispatch_keys.register(RECORDING, op.name, None if passes else _bound(_take, op.name))
            if _op_named(op.name).name in _OVERRIDES and op.name.startswith("aten::"):
                dispatch_keys.register(COMPOSITES, op.name, _bound(_override, op.name))
            notice_op(op)
        _install_once()


@functools.cache
def _install_once() -> None:
    notice_eager_use()
    for key, fallback in ((RECORDING, _take_later_op), (COMPOSITES, None), (CUDA_AUTOCAST, None)):
        dispatch_keys.register_fallback(key, fallback)
    for name in dispatch_keys.names_under_cuda_autocast():
        dispatch_keys.register(CUDA_AUTOCAST, name, _bound(_autocast, name))
    autograd.around_backward_passes(run_backward)
    register_optimizer_step_pre_hook(_begin_update)
    register_optimizer_step_post_hook(_end_update)


class _OpWithRewrite(AtenOp):
    rewrite = functools.cached_property(rewrite_of)


_op_named = functools.cache(_OpWithRewrite)


def _bound(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    return functools.partial(kernel, _op_named(name))


def _take(op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    if (listener := THREAD.listener) is None:  # A thread or a process has inherited the key.
        with dispatch_keys.at_the_kernels():
            return run_eagerly(op.overload, *args, **kwargs)
    if MODES_COME_LATER and count_modes():
        return dispatch_keys.call_python_handler(op.overload, args, kwargs, ())
    with TURNS.lock:
        return listener.take(op, args, kwargs)


def _take_later_op(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Take an op that was defined during a call."""
    return _take(_op_named(overload.name()), *args, **kwargs)


def _begin_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if listener := THREAD.listener:
        listener.begin_update(optimizer)


def _end_update(*_: Any) -> None:
    if listener := THREAD.listener:
        listener.end_update()


def _autocast(op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    with without(CUDA_AUTOCAST):
        if torch_tracing.is_cuda_autocast_on() and not any(tensor.is_cuda for tensor in tensors_in(args)):
            args, kwargs = _autocast_arguments(op.name, args, kwargs)
        return op.overload(*args, **kwargs)


def _override(op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    session = current_session()
    with without(COMPOSITES):
        return _OVERRIDES[op.name](session, op, *args, **kwargs) if session else op.overload(*args, **kwargs)


def _attention(session: Session, op: AtenOp, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = args[0].device.type
    if device == "cpu" and not session.stands_in_for_cuda:
        return op.overload(*args, **kwargs)
    if dtype := torch_tracing.autocast_dtype():
        args = [value.to(dtype) if _is_cast(value) else value for value in args]  # type: ignore[assignment]
    with torch.autocast(device, enabled=False):
        return _cuda_attention(*args, **kwargs)


def _without_onednn(session: Session, op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    with dispatching.without_onednn():
        return _with_integers_home(session, op, *args, **kwargs)


def _with_integers_home(session: Session, op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    """Bring an op's integer operands home first, since it reads sizes straight from their memory."""
    for tensor in tensors_in(args[1:]):
        if not tensor.is_floating_point():
            bring_home(tensor)
    return op.overload(*args, **kwargs)


def _without_reading(session: Session, op: AtenOp, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op under a dispatch mode, where it does not read values in order to check them."""
    with dispatching.PassingOn():
        return op.overload(*args, **kwargs)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(["gru", "lstm", "rnn_relu", "rnn_tanh"], _without_onednn),
    **dict.fromkeys(["tensor_split", "_pad_packed_sequence"], _with_integers_home),
    **dict.fromkeys(["cov", "corrcoef", "ctc_loss", "nanquantile", "one_hot", "quantile"], _without_reading),
}


def _is_cast(value: Any) -> bool:
    """Whether autocast changes the dtype of an argument."""
    return bool(torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64)


def _autocast_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return an op's arguments as CUDA's autocast casts them."""
    dtype = torch.get_autocast_dtype("cuda")
    if name in _PROMOTED:
        if any(tensor.dtype != dtype for tensor in filter(_is_cast, tensors_in(args))):
            dtype = torch.float32
    elif name not in _NARROWED:
        if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            return args, kwargs
        dtype = torch.float32
    cast: tuple[Any, dict[str, Any]] = map_tensors(
        lambda tensor: tensor.to(dtype) if _is_cast(tensor) else tensor, (args, kwargs)
    )
    return cast


def _cuda_attention(
    q: Any, k: Any, v: Any, mask: Any = None, dropout: float = 0, is_causal: bool = False, **options: Any
) -> Any:
    """Do `scaled_dot_product_attention`. Any of CUDA's fused kernels becomes the op that we keep whole."""
    cuda = torch.backends.cuda
    if mask is not None and mask.dtype == torch.bool:
        zero, lowest = (
            torch.scalar_tensor(number, dtype=q.dtype, device=q.device) for number in (0, -torch.inf)
        )
        mask = torch.where(mask, zero, lowest)
    is_fused = (
        (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
        and not dropout
        and q.ndim == k.ndim == v.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and (q.shape[1] == k.shape[1] or options.get("enable_gqa"))
        and q.numel() * k.numel() > 0
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
    )
    if is_fused:
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(q, k, v, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))[0]
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, is_causal, **options)[0]
