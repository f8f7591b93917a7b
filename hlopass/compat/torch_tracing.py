"""What PyTorch and torch_xla must be told, by their private names, for ordinary code to trace.

The replacements here hold for the whole process, so one thread traces at a time.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch_xla import _XLAC
from torch_xla.core import xla_builder, xla_model

from hlopass.support import replacing_attribute

_LOWERING_KEYS = ("XLA", "AutogradXLA", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
_AUTOCAST_SETTINGS = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def as_if_compiling() -> AbstractContextManager[None]:
    """Libraries ask `torch.compiler.is_compiling()` before they read a tensor's values."""
    return replacing_attribute(torch.compiler, "_is_compiling_flag", True)


@cache
def missing_lowerings() -> dict[str, Callable[..., Any]]:
    """Return PyTorch's decompositions of the ops for which torch_xla has no lowering."""
    return {
        op.name(): decomposition
        for op, decomposition in core_aten_decompositions().items()
        if torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and not any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _LOWERING_KEYS)
    }


def missing_interpolations() -> dict[str, Callable[..., Any]]:
    """Return those that `torch.export` keeps whole. Their gradients have no decomposition of their own."""
    ops = (torch.ops.aten.upsample_bicubic2d.default, torch.ops.aten.upsample_linear1d.default)
    return {op.name(): decomposition_table[op] for op in ops}


def plain_quantization() -> dict[str, Callable[..., Any]]:
    """Return PyTorch's own definitions of these ops. torch_xla's read the scales, and compile for no CPU."""
    ops, key = torch.ops.quantized_decomposed, torch._C.DispatchKey.CompositeExplicitAutograd
    names = (
        f"{direction}_per_{part}"
        for direction in ("quantize", "dequantize")
        for part in ("tensor", "channel")
    )
    found = (getattr(ops, name).default for name in names if hasattr(ops, name))
    return {op.name(): partial(op._op_dk, key) for op in found}


@contextmanager
def registering(kernels: Mapping[str, Callable[..., Any]], key: str) -> Iterator[None]:
    """Give the ops that exist their kernels under a dispatch key, within the block."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of each kernel that it covers.
        libraries = {
            namespace: stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            for namespace in {name.partition("::")[0] for name in kernels}
        }
        for name, kernel in kernels.items():
            if torch._C._dispatch_has_kernel(name):
                libraries[name.partition("::")[0]].impl(name, kernel, key, allow_override=True)
        registered = stack.pop_all()
    with registered:
        yield


@contextmanager
def autocasting_as_on_the_cpu() -> Iterator[None]:
    """The traced tensors stand for ones on the CPU, so autocast for the CPU becomes autocast for them."""

    def redirected(setting: Callable[..., Any], *args: Any) -> Any:
        return setting("xla", *args[1:]) if args[:1] == ("cpu",) else setting(*args)

    with ExitStack() as stack:
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("xla", torch.get_autocast_dtype("cpu")))
        for name in _AUTOCAST_SETTINGS:
            stack.enter_context(replacing_attribute(torch, name, partial(redirected, getattr(torch, name))))
        stack.callback(torch.clear_autocast_cache)  # An outer autocast would keep the traced weights in it.
        yield


@contextmanager
def checkpoints_that_recompute(
    resumed: Callable[[], AbstractContextManager[Any]], gradients: Callable[[], Sequence[Any]]
) -> Iterator[None]:
    """Make `torch.utils.checkpoint` repeat its random draws, behind a barrier that keeps XLA from undoing it.

    The backward pass runs outside every function mode, so each recomputation enters `resumed()`. The
    barrier also takes the `gradients()` that have just arrived, so that it cannot be passed before they have.
    """

    def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The barrier works in place, and the forward pass must keep its tensors as they were.
        args, kwargs = pytree.tree_map_only(_is_activation, torch.clone, (args, kwargs))
        held = {
            id(each): each for each in pytree.tree_leaves((args, kwargs, gradients())) if _is_activation(each)
        }
        if held:
            xla_model.optimization_barrier_(list(held.values()))
        with resumed():
            return function(*args, **kwargs)

    def backward(context: Any, *arrived: Any) -> Any:
        with replacing_attribute(context, "run_function", partial(recompute, context.run_function)):
            return reentrant.backward(context, *arrived)

    # PyTorch looks for the state of a device's generator in a module named after the device.
    device_module = SimpleNamespace(
        _initialized=True,
        device=nullcontext,
        get_rng_state=lambda _device=None: xla_model.get_rng_state(),
        set_rng_state=lambda state, _device=None: xla_model.set_rng_state(state),
    )
    reentrant = checkpoint.CheckpointFunction
    with (
        replacing_attribute(torch, "xla", device_module),
        replacing_attribute(checkpoint, "_run_fn_with_dynamo_disabled", recompute),
        replacing_attribute(
            checkpoint,
            "CheckpointFunction",
            type("Checkpoint", (reentrant,), {"backward": staticmethod(backward)}),
        ),
    ):
        yield


def _is_activation(value: Any) -> bool:
    """A mask stays outside the barrier, so that a pass can still prove what it is."""
    return bool(torch.is_tensor(value) and value.is_xla and value.is_floating_point())


@contextmanager
def kernels_for_a_tpu(call_jax: Callable[..., Any]) -> Iterator[None]:
    """torch_xla would lower its Pallas kernels for the machine at hand, or hand them to torchax."""
    import jax
    from torch_xla.experimental import custom_kernel, splash_attention

    from hlopass.compat import tracing

    def trace_pallas(
        kernel: Any,
        *args: Any,
        static_argnums: Any = None,
        static_argnames: Any = None,
        use_cache: bool = False,
        **kwargs: Any,
    ) -> Any:
        types = [
            custom_kernel.to_jax_shape_dtype_struct(each) if torch.is_tensor(each) else each for each in args
        ]
        with tracing.off_the_accelerators():
            traced = jax.jit(kernel, static_argnums=static_argnums, static_argnames=static_argnames).trace(
                *types, **kwargs
            )
            lowered = tracing.lower_without_callbacks(traced, "tpu").compiler_ir()
        return custom_kernel._extract_backend_config(lowered), list(filter(torch.is_tensor, args))

    with (
        replacing_attribute(custom_kernel, "trace_pallas", trace_pallas),
        replacing_attribute(xla_builder, "call_jax", call_jax),
        replacing_attribute(splash_attention, "call_jax", call_jax),
    ):
        yield


def fallback_counts() -> dict[str, int]:
    """Return how often each op has been computed on the CPU."""
    return {
        name: _XLAC._xla_counter_value(name)
        for name in _XLAC._xla_counter_names()
        if name.startswith("aten::")
    }
