"""The private names of PyTorch that recording its ops needs: the dispatcher's, and its decompositions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily

from hlopass.compat import tensors, torch_tracing
from hlopass.compat.dispatch_keys import recording_again
from hlopass.errors import HlopassError
from hlopass.support import replacing_attribute

__all__ = ["TorchDispatchMode"]
NO_HANDLER = torch._C._disabled_torch_function_impl
READS_A_VALUE = fake_tensor.DataDependentOutputException
_KEYS = torch._C.DispatchKey


def without_data(
    kind: type, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int], offset: int
) -> Any:
    """Make an instance of a tensor subclass that says it is on the CPU, and has no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device="cpu")
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def take_metadata(tensor: torch.Tensor, source: Any) -> None:
    """Give a tensor the shape, strides and dtype of another of its class."""
    with tensors.as_plain():
        torch._C.TensorBase.data.__set__(tensor, source)


class PassingOn(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that changes nothing. Under any mode, PyTorch's own ops avoid reading values."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise HlopassError(f"{op.name()} has no lowering", notes=["write it in JAX, with call_jax"])
        # In inference mode a composite op arrives whole, and its parts must reach the keys above this mode's.
        is_whole = torch.is_inference_mode_enabled() and op._can_decompose()
        with recording_again() if is_whole else nullcontext():
            return op(*args, **(kwargs or {}))


without_innermost_mode = _pop_mode_temporarily


def without_onednn() -> AbstractContextManager[None]:
    """Switch oneDNN off. An LSTM would become one of its ops, which have no decompositions."""
    return torch_tracing.setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False)


@contextmanager
def inferring_shapes() -> Iterator[None]:
    """Within it, new tensors are fake, and ops give the shapes, dtypes and strides that a CPU would."""
    # The mode logs each error that it raises.
    with replacing_attribute(logging.getLogger(fake_tensor.__name__), "disabled", True), _fake_mode():
        yield


@cache
def _fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


def schema_of(op: Any) -> Any:
    return op._schema


def _kernel(op: Any, *keys: Any) -> Callable[..., Any] | None:
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    found = (key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    return next((partial(op._op_dk, key) for key in found), None)


def definition_of(op: Any) -> Callable[..., Any] | None:
    """Return the kernel of an op that is nothing but other ops, even to autograd."""
    return None if _kernel(op, _KEYS.CPU) else _kernel(op, _KEYS.CompositeImplicitAutograd)


def general_kernel_of(op: Any) -> Callable[..., Any] | None:
    """Return the kernel that an op has for any device."""
    return _kernel(op, _KEYS.CompositeExplicitAutograd)


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """Return PyTorch's way to compute an op with others: one of its compiler, or a kernel for any device."""
    # The compiler's decompositions end in primitives, each of which names the ATen op that computes it.
    found: Callable[..., Any] | None = decomposition_table.get(op) or getattr(op, "impl_aten", None)
    if found:
        return found
    # Under this key, every op but a copied view calls its device's own kernel.
    copies = [_KEYS.CompositeExplicitAutogradNonFunctional] if torch.Tag.view_copy in op.tags else []
    return _kernel(op, _KEYS.CompositeImplicitAutograd, _KEYS.CompositeExplicitAutograd, *copies)


@cache
def factors_the_transpose(name: str) -> bool:
    """Whether this op saves the LU factors of a contiguous matrix's transpose. Versions differ in that."""
    with _disable_current_modes():
        matrix = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu")
        results = getattr(torch.ops.aten, name)(*([matrix, matrix] if "solve" in name else [matrix]))
        return not next(result for result in reversed(results) if result.ndim == 2)[0, 1]


def generator_id(generator: Any) -> int:
    """Return a generator's identity. The dispatcher wraps it anew each time, so `id` says nothing."""
    return int(generator._cdata)


@contextmanager
def noting_new_generators(note: Callable[[Any], None]) -> Iterator[None]:
    """Call `note` with each `torch.Generator` that is made in the block."""
    plain = torch.Generator

    def initialize(generator: Any, *_: Any, **__: Any) -> None:
        note(generator)

    alike = type("Alike", (type(plain),), {"__instancecheck__": lambda _, value: isinstance(value, plain)})
    with replacing_attribute(torch, "Generator", alike("Generator", (plain,), {"__init__": initialize})):
        yield
