"""The recorder, as the tracer of a call."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hlopass.compat import dispatching, pytorch, tensors, torch_tracing
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.torch.recorder._aliases import Memory, TracedTensor, become, dense, owning, traced
from hlopass.torch.recorder._dispatch import Dispatch, fresh_constant
from hlopass.torch.recorder._draws import Draws
from hlopass.torch.recorder._emitting import build_module
from hlopass.torch.recorder._graph import PLACE, Node, Type, Value, Verbatim, new_input
from hlopass.torch.recorder._refusals import REWRITE, reads_memory, require_dense
from hlopass.torch.tracing import Place, ResultTypes, Tracer, needed_value, outer_weight, remedy_for

_READING = ("numpy", "tolist", "__array__", "__repr__", "__format__")
_ASK_IF_XLA = torch.Tensor.is_xla.__get__


class NeedsTorchXla(BaseException):
    """The function uses torch_xla's tensors or its API. No `except Exception` of the user's may stop this."""


class Recorder(Tracer):
    device = "cpu"

    def __init__(self, platform: str) -> None:
        self._platform, self._draws = platform, Draws()
        self._dispatch = Dispatch(self._lift, self._draws)
        self._inputs: list[Value] = []
        self._constants = WeakIdKeyDictionary()
        self._resolve: Callable[[Any], Any] = lambda tensor: tensor

    @contextmanager
    def session(self, inputs: Sequence[Any], optimizers: Sequence[Any]) -> Iterator[None]:
        if any(pytorch.plain_tensor(each).is_xla for each in inputs):
            raise NeedsTorchXla
        try:
            yield
        except Exception as error:
            frames = traceback.walk_tb((error.__context__ or error).__traceback__)
            callers = (
                each.f_globals.get("__name__", "")
                for each, _ in (*frames, *traceback.walk_tb(error.__traceback__))
            )
            if any(each.partition(".")[0] == "torch_xla" for each in callers):
                raise NeedsTorchXla from None
            raise
        finally:
            self._resolve = lambda tensor: tensor

    def stand_in(self, tensor: Any) -> Any:
        with tensors.as_plain():
            require_dense(tensor)
            self._inputs.append(new_input(Type(tuple(tensor.shape), tensor.dtype)))
            made = owning(self._inputs[-1])
            made.alias.memory.has_own_strides = tensors.lies_as_if_new(tensor)
        return made

    def is_traced(self, tensor: Any) -> bool:
        return type(tensor) is TracedTensor or dispatching.is_transformed(tensor)

    def has_read(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor in self._constants

    @contextmanager
    def running(self, resolve: Callable[[Any], Any]) -> Iterator[None]:
        self._resolve = resolve
        with (
            torch.compiler.set_stance("force_eager"),  # Whatever is compiled is recorded as it is written.
            self._draws.watching(),
            dispatching.replaying_views(),
            dispatching.without_onednn(),
            self._dispatch,
        ):
            yield

    def scope(self, place: Place) -> _Scope:
        return _Scope(place)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if "torch_xla" in sys.modules and (function == _ASK_IF_XLA or _names_xla(name, args, kwargs)):
            raise NeedsTorchXla
        if name in _READING and not self.is_traced(args[0]):
            with torch_tracing.outside_dispatch_modes():
                return function(*args, **kwargs)
        outer, self._dispatch.call = self._dispatch.call, name
        try:
            return function(*args, **kwargs)
        finally:
            self._dispatch.call = outer

    def operand(self, value: Any, label: str) -> Any:
        if not isinstance(value, torch.Tensor):
            raise HlopassError(f"{label} must be a tensor, and is a {type(value).__name__}")
        with tensors.as_plain(), torch_tracing.outside_dispatch_modes():
            return self._lift(value)

    def custom_call(self, target: str, operands: Sequence[Any], types: ResultTypes, config: str) -> list[Any]:
        call = Verbatim("stablehlo.custom_call", {"call_target_name": target, "backend_config": config})
        results = [Type(tuple(shape), dtype) for shape, dtype in types]
        return list(map(owning, Node(call, self._values(operands), results).results))

    def barrier(self, tensors: Sequence[Any]) -> None:
        values = self._values(tensors)
        barrier = Node(Verbatim("stablehlo.optimization_barrier", {}), values, [each.type for each in values])
        for tensor, value in zip(tensors, barrier.results):
            become(tensor, owning(value, dense(value.type, tensor.geometry.strides)))

    def refusal(self, error: Exception, call: str) -> HlopassError | None:
        return (
            needed_value(call or "native code", remedy_for(call) or REWRITE) if reads_memory(error) else None
        )

    def module(self, outputs: Sequence[Any], source: str) -> Module:
        return build_module(self._inputs, self._draws.first, self._values(outputs), self._platform, source)

    def _values(self, operands: Sequence[Any]) -> list[Value]:
        return [
            (each if type(each) is TracedTensor else self.operand(each, "it")).alias.read()
            for each in operands
        ]

    def _lift(self, tensor: Any) -> TracedTensor:
        """Return the stand-in of one of the user's tensors, or else a constant."""
        if pytorch.plain_tensor(tensor).is_xla:
            raise NeedsTorchXla
        found: TracedTensor = self._resolve(tensor)
        if type(found) is TracedTensor:
            return found
        if tensor not in self._constants:
            if tensor.is_meta or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                raise outer_weight()
            value = fresh_constant(tensor).alias.read()
            memory = Memory(value, dense(value.type), is_outer=True)
            memory.has_own_strides = tensors.lies_as_if_new(tensor)
            with torch.inference_mode(tensor.is_inference()):
                self._constants[tensor] = traced(memory, memory.geometry)
        constant: TracedTensor = self._constants[tensor]
        return constant


class _Scope:
    """It is entered for every call into PyTorch, and a generator would take three times as long."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def __enter__(self) -> None:
        self._token = PLACE.set(self._place)

    def __exit__(self, *_: Any) -> None:
        PLACE.reset(self._token)


def _names_xla(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    devices = (*(args[1:2] if name == "to" else ()), kwargs.get("device"))
    return any(isinstance(each, str | torch.device) and str(each).startswith("xla") for each in devices)
