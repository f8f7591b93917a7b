"""What PyTorch must be told, by its private names, for ordinary code to trace.

The replacements here hold for the whole process, so one thread traces at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import checkpoint

from hlopass.support import replacing_attribute

_AUTOCAST_DEVICES = ("cpu", "cuda", "xla")
_AUTOCAST_SETTINGS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def as_if_compiling() -> AbstractContextManager[None]:
    """Have `torch.compiler.is_compiling()` say yes. Libraries ask it before they read values."""
    return replacing_attribute(torch.compiler, "_is_compiling_flag", True)


Float32Settings = tuple[str, str, str]
_precision = torch._C._get_fp32_precision_getter


def float32_settings() -> Float32Settings:
    """Return how float32 is multiplied on a CPU, on a GPU, and by cuDNN. The public getters warn or raise."""
    return _precision("mkldnn", "matmul"), _precision("cuda", "matmul"), _precision("cuda", "conv")


@contextmanager
def setting(get: Callable[[], Any], set: Callable[[Any], Any], value: Any) -> Iterator[None]:
    """Give a setting of the process another value during the block."""
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


default_dtype = partial(setting, torch.get_default_dtype, torch.set_default_dtype)
is_cuda_autocast_on = partial(torch.is_autocast_enabled, "cuda")


def autocast_dtype() -> Any:
    """Return the dtype that autocast narrows to, on whichever device it is enabled, or else None."""
    return next(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)), None)


@contextmanager
def autocasting_on(device: str) -> Iterator[None]:
    """Have autocast for any device hold for the tensors of this one, which stand for all.

    Tensors on the CPU get CUDA's own casts once CUDA's autocast is asked for, with or without a card.
    """
    chosen = ["cuda" if device == "cpu" and is_cuda_autocast_on() else device]
    is_enabled = torch.is_autocast_enabled

    def redirected(function: Callable[..., Any], *args: Any) -> Any:
        if not (args and args[0] in _AUTOCAST_DEVICES):
            return function(*args)
        if args[0] == "cuda" and device == "cpu" and not is_enabled("cpu"):
            chosen[0] = "cuda"
        return function(chosen[0], *args[1:])

    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(
                replacing_attribute(torch.cuda.amp.common, "amp_definitely_not_available", bool)
            )
            stack.enter_context(replacing_attribute(torch.cuda, "is_bf16_supported", lambda *_, **__: True))
        if (dtype := autocast_dtype()) and not is_enabled(chosen[0]):
            stack.enter_context(torch.autocast(chosen[0], dtype))
        for name in _AUTOCAST_SETTINGS:
            stack.enter_context(replacing_attribute(torch, name, partial(redirected, getattr(torch, name))))
        stack.callback(torch.clear_autocast_cache)  # An outer autocast would keep the traced weights in it.
        yield


@contextmanager
def recomputing_through(recompute: Callable[..., Any]) -> Iterator[None]:
    """Have `torch.utils.checkpoint` repeat a function as `recompute(function, *args, **kwargs)`."""

    def backward(context: Any, *arrived: Any) -> Any:
        with replacing_attribute(context, "run_function", partial(recompute, context.run_function)):
            return as_ever(context, *arrived)

    def repeat(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return recompute(partial(run_as_ever, function), *args, **kwargs)

    reentrant, run_as_ever = checkpoint.CheckpointFunction, checkpoint._run_fn_with_dynamo_disabled
    as_ever, reentrant.backward = reentrant.backward, staticmethod(backward)
    try:
        with replacing_attribute(checkpoint, "_run_fn_with_dynamo_disabled", repeat):
            yield
    finally:
        reentrant.backward = staticmethod(as_ever)
