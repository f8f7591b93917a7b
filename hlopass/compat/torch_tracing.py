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
from torch.utils._python_dispatch import _disable_current_modes

from hlopass.support import replacing_attribute

outside_dispatch_modes = _disable_current_modes
"""Within it, ops on real tensors run for real, even while a function is recorded."""
_AUTOCAST_DEVICES = ("cpu", "cuda", "xla")
_AUTOCAST_SETTINGS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def as_if_compiling() -> AbstractContextManager[None]:
    """Libraries ask `torch.compiler.is_compiling()` before they read a tensor's values."""
    return replacing_attribute(torch.compiler, "_is_compiling_flag", True)


def float32_precision() -> str:
    """Return the setting of `torch.set_float32_matmul_precision`, whose own getter warns or raises."""
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":
        return "medium"
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def autocast_dtype() -> Any:
    """Return the dtype that autocast narrows to, on whichever device it is enabled, or else None."""
    return next(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)), None)


@contextmanager
def autocasting_on(device: str) -> Iterator[None]:
    """Traced tensors stand for those of any device, so autocast for any becomes autocast for theirs."""

    def redirected(setting: Callable[..., Any], *args: Any) -> Any:
        return setting(device, *args[1:]) if args and args[0] in _AUTOCAST_DEVICES else setting(*args)

    with ExitStack() as stack:
        if dtype := autocast_dtype():
            stack.enter_context(torch.autocast(device, dtype))
        for name in _AUTOCAST_SETTINGS:
            stack.enter_context(replacing_attribute(torch, name, partial(redirected, getattr(torch, name))))
        stack.callback(torch.clear_autocast_cache)  # An outer autocast would keep the traced weights in it.
        yield


@contextmanager
def recomputing_through(recompute: Callable[..., Any]) -> Iterator[None]:
    """Have `torch.utils.checkpoint` repeat a function as `recompute(function, *args, **kwargs)`."""

    def backward(context: Any, *arrived: Any) -> Any:
        with replacing_attribute(context, "run_function", partial(recompute, context.run_function)):
            return reentrant.backward(context, *arrived)

    reentrant = checkpoint.CheckpointFunction
    with (
        replacing_attribute(checkpoint, "_run_fn_with_dynamo_disabled", recompute),
        replacing_attribute(
            checkpoint,
            "CheckpointFunction",
            type("Checkpoint", (reentrant,), {"backward": staticmethod(backward)}),
        ),
    ):
        yield
