"""Compares a jitted function with eager PyTorch, module by module."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook

from hlopass.compat import autograd
from hlopass.compat.dispatch_keys import plainly
from hlopass.errors import HlopassError
from hlopass.runtime.checking import default_rtol
from hlopass.torch._function import FunctionCall, RecordedFunction
from hlopass.torch.state import State, memory_of, peek, tensors_in
from hlopass.torch.tracing import Rehearsal, numpy_dtype, tensors_by_path

# Rounding adds up through a model, so a module may be ten times as far off as `check` allows, up to this.
_LARGEST_ROUNDING = 5e-2


class Difference(NamedTuple):
    """How far a result of a `module`, or its gradient, is from eager's, and whether that `is_rounding`."""

    module: str
    phase: str
    """`forward` for the result, and `backward` for its gradient."""
    error: float
    """The norm of the difference, over that of eager PyTorch's value."""
    is_rounding: bool

    def __str__(self) -> str:
        return f"{self.module} ({self.phase}): {self.error:.1e}" + ("" if self.is_rounding else ", DIFFERS")


class _Tap(NamedTuple):
    module: torch.nn.Module
    phase: str
    value: torch.Tensor


def compare(function: RecordedFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Difference]:
    """Run a function compiled and then eagerly, and put its tensors back as they were after each."""
    call = FunctionCall(function, args, kwargs)
    found = _compiled_taps(call)
    state = call.whole_state()
    with _leaving_as_it_was(state, tensors_in((args, kwargs))), _tapping() as expected:
        function.function(*args, **kwargs)
    if [tap[:2] for tap in found] != [tap[:2] for tap in expected]:
        raise HlopassError("the function called other modules the second time, so nothing can be paired")
    paths = state.module_paths()
    return [
        _difference(paths.get(id(tap.module)) or type(tap.module).__name__, tap, eager.value)
        for tap, eager in zip(found, expected)
    ]


def _compiled_taps(call: FunctionCall) -> list[_Tap]:
    """Return the taps as XLA computes them. The ops are then taken back, so no tensor changes."""
    with call.rehearsing():
        try:
            with _tapping() as taps:
                call.run_python()
            with plainly():
                call.read_all([memory_of(tap.value).slot for tap in taps])  # type: ignore[union-attr]
            return [tap._replace(value=peek(tap.value)) for tap in taps]
        finally:
            call.discard()


@contextmanager
def _tapping() -> Iterator[list[_Tap]]:
    """Keep a copy of each module's results and of their gradients, in the order that they are computed."""
    taps: list[_Tap] = []

    def keep(module: torch.nn.Module, phase: str, value: Any) -> None:
        if value is not None:
            taps.append(_Tap(module, phase, value.detach()[None].clone()))  # A scalar would stay on the host.

    def tap(module: torch.nn.Module, _args: Any, returned: Any) -> None:
        if autograd.current_node() is not None:  # A checkpoint repeats it.
            return
        for _, result in tensors_by_path(returned):
            if result.is_floating_point():
                keep(module, "forward", result)
            if result.grad_fn:
                result.register_hook(lambda gradient: keep(module, "backward", gradient))

    with register_module_forward_hook(tap):
        yield taps


@contextmanager
def _leaving_as_it_was(state: State, given: Sequence[torch.Tensor]) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), Rehearsal(state), ExitStack() as undoing:
        for tensor in (*given, *(entry.tensor for entry in state.entries(has_gradients=True))):
            undoing.callback(_restore, tensor, peek(tensor).detach().clone())
        yield


def _restore(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if not torch.equal(peek(tensor), value):
        tensor.data.copy_(value)


def _difference(path: str, tap: _Tap, expected: torch.Tensor) -> Difference:
    found, wanted = tap.value.double(), expected.double()
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    gap = (found - wanted).masked_fill(is_same, 0).norm()
    error = float(gap / wanted.nan_to_num(0, 0, 0).norm().clamp(min=sys.float_info.min))
    allowed = min(10 * default_rtol(numpy_dtype(expected.dtype)), _LARGEST_ROUNDING)
    return Difference(path, tap.phase, error, error <= allowed)
