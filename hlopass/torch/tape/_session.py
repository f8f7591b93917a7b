"""One call of a function: it chooses for each op whether to defer it or to run it in PyTorch."""

from __future__ import annotations

import functools
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch

from hlopass.compat import autograd, dispatch_keys, pytorch, tensors, torch_tracing
from hlopass.compat.dispatch_keys import at_the_kernels, below_autograd, plainly
from hlopass.errors import HlopassError
from hlopass.support import replacing_attribute
from hlopass.torch.recorder import Precisions
from hlopass.torch.state import bring_home, map_tensors, memory_of, peek, tensors_in
from hlopass.torch.tape._counts import COUNTER, flops_of
from hlopass.torch.tape._flushes import RunnableSegment
from hlopass.torch.tape._inputs import LOG, forget_regions
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._ragged import RaggedTensors
from hlopass.torch.tape._segment import UnrecordableError
from hlopass.torch.tape._steps import Tape
from hlopass.torch.tape._subnormals import SubnormalError, SubnormalTensors
from hlopass.torch.tracing import NeedsValuesError, ResultTypes, cannot_record


class NeedsTorchXla(BaseException):
    """The function uses torch_xla's tensors or its API. No `except Exception` of the user's may stop this."""


class Listener(Protocol):
    """What hears of a thread's ops."""

    @property
    def session(self) -> Session | None:
        """The session that takes the ops just now."""

    def take(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def run_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any: ...

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    def end_update(self) -> None: ...


class _Thread(threading.local):
    listener: Listener | None = None


THREAD = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(THREAD, "listener", None))


def current_session() -> Session | None:
    return THREAD.listener.session if THREAD.listener else None


@contextmanager
def listening(listener: Listener, *, stands_in_for_cuda: bool) -> Iterator[None]:
    """Give this thread's ops to a listener."""
    keys = dispatch_keys.RECORDING | dispatch_keys.COMPOSITES
    with ExitStack() as stack:
        if stands_in_for_cuda:
            keys |= dispatch_keys.CUDA_AUTOCAST
            stack.enter_context(torch_tracing.autocasting_on("cpu"))
        if pytorch.has_imported_dynamo():  # Whatever is compiled is recorded as it is written.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # A GPU's would be another.
        stack.enter_context(autograd.replaying_views())
        stack.enter_context(torch_tracing.recomputing_through(_recompute))
        stack.callback(setattr, THREAD, "listener", THREAD.listener)
        stack.enter_context(dispatch_keys.recording_with(keys))
        THREAD.listener = listener
        yield


@contextmanager
def pausing() -> Iterator[None]:
    """Have this thread's ops run eagerly, as they do outside any call."""
    with replacing_attribute(THREAD, "listener", None), dispatch_keys.not_recording():
        yield


def run_at_once(
    op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[torch.Tensor]
) -> Any:
    """Have PyTorch run an op that no program takes. `operands` are its tensors, which come home first."""
    for operand in operands:
        if op.writes:
            forget_regions(operand)
        bring_home(operand)
    with at_the_kernels():
        return op.overload(*args, **kwargs)


class Session(RunnableSegment):
    """A segment that listens to a thread's ops, its backward passes and its optimizers."""

    draws_on_the_host = True
    """Whether PyTorch makes the small random tensors, which then have eager's values."""

    def __init__(self, tape: Tape, platform: str) -> None:
        super().__init__(tape)
        self.platform = platform
        self.stands_in_for_cuda = platform != "cpu"
        """Whether tensors on the CPU play the part of a GPU's, so that CUDA's settings hold for them."""
        self.optimizers: list[torch.optim.Optimizer] = []
        """Those that have stepped."""
        self.starts_optimizer = False
        """Whether the running optimizer has yet to make some of its state."""
        self.ragged = RaggedTensors(tape.lengths)
        self.flushes_subnormals, self.subnormals = platform != "cuda", SubnormalTensors()
        self.backward_ended_at = self.began_at = autograd.next_sequence_number()

    @property
    def session(self) -> Session:
        return self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Return the context in which the function runs."""
        try:
            with listening(self, stands_in_for_cuda=self.stands_in_for_cuda):
                yield
        except Exception as error:
            if "torch_xla" in sys.modules and pytorch.was_raised_through(error, "torch_xla"):
                raise NeedsTorchXla from None
            raise

    def take(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Do what an op does, now or later."""
        if op.is_scalarwise and not getattr(args[0], "ndim", 0) and self._are_scalars(args, kwargs):
            return self._compute_scalar(op, args, kwargs)
        if self.ragged.lengths and self.ragged.are_used_by(op, args):
            self.ragged.note_results(op, args, returned := self.run_in_pytorch(op, args, kwargs))
            return returned
        if self.subnormals.exist and op.runs_anywhere and self.subnormals.are_among(args):
            self.subnormals.note_results(returned := self.run_in_pytorch(op, args, kwargs))
            return returned
        if op.rewrite:
            with below_autograd():
                if (returned := op.rewrite(self, op, *args, **kwargs)) is not NotImplemented:
                    return returned
        try:
            if op.draws:
                return self._record_draw(op, args, kwargs)
            return self.record(op, args, kwargs)
        except UnrecordableError as error:
            [reason] = error.args
        returned = self.run_in_pytorch(op, args, kwargs, reason)
        if isinstance(reason, SubnormalError):
            self.subnormals.note_results(returned)
        return returned

    def _record_draw(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        generators = (value for value in (*args, *kwargs.values()) if isinstance(value, pytorch.Generator))
        generator = next(generators, None)
        named = {name: None if value is generator else value for name, value in kwargs.items()}
        return self.record(op, [None if value is generator else value for value in args], named, generator)

    def _are_scalars(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        operands = [value for value in args if isinstance(value, torch.Tensor)]
        is_placed = "device" in kwargs or "out" in kwargs
        return bool(operands) and not is_placed and all(map(self.is_scalar, operands))

    def _compute_scalar(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute with 0-d tensors at once. An optimizer reads its counts, which would cut a program."""
        with at_the_kernels():
            if op.written:
                self.scalars_before.append((args[0], pytorch.item(args[0])))
                forget_regions(args[0])
            return op.overload(*args, **kwargs)

    def run_in_pytorch(
        self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any], reason: Exception | None = None
    ) -> Any:
        """Read an op's operands, and have PyTorch compute it. The user is told of a `reason` for that."""
        operands, self.has_used_python = tensors_in((args, kwargs)), True
        if any(pytorch.plain_tensor(operand).is_xla for operand in operands) or pytorch.names_xla(kwargs):
            raise NeedsTorchXla
        if subclasses := {type(operand): None for operand in operands if tensors.has_own_dispatch(operand)}:
            return dispatch_keys.call_python_handler(op.overload, args, kwargs, tuple(subclasses))
        # A sparse tensor keeps the dense ones that it is made of.
        if op.writes or not op.qualified_name.startswith("aten::") or "sparse" in op.name:
            for tensor in operands:
                forget_regions(tensor)
                bring_home(tensor)
        else:
            args, kwargs = map_tensors(peek, (args, kwargs))
        with at_the_kernels():
            returned = op.overload(*args, **kwargs)
        COUNTER.eager_flops += flops_of(op.name, args, returned)
        if reason and all(map(tensors.is_ordinary, operands)) and not _is_a_read(op, kwargs):
            self._report_cut(op, reason, returned)
        return returned

    def _report_cut(self, op: AtenOp, reason: Exception, returned: Any) -> None:
        place = self.places.here(is_updating=bool(self.updating))
        key = (op, place.file, place.line)
        if isinstance(reason, NeedsValuesError):
            self.ragged.note_source(key, returned)
        if key not in self.tape.reported:
            self.tape.reported.add(key)
            why = "its result's shape depends on values" if isinstance(reason, NeedsValuesError) else ""
            why = why or cannot_record(op.overload, reason).message
            message = "%s:%d: warning: %s runs in PyTorch, and so cuts the program: %s"
            LOG.warning(message, place.file, place.line, op.qualified_name, why)

    def precisions(self) -> Precisions:
        return _precisions(torch_tracing.float32_settings(), self.platform == "cuda")

    def draw_seed(self, generator: Any) -> Any:
        """Take a draw's seed from its generator, so that a generator which is restored repeats its draws."""
        self.has_used_python = True
        with plainly():
            device = generator.device if generator else "cpu"
            return pytorch.number_in(torch.randint(2**62, (), generator=generator, device=device))

    def run_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        if autograd.current_node() is not None:  # It is that of a reentrant checkpoint.
            return run()
        memories = (memory_of(root) for root in roots if isinstance(root, torch.Tensor))
        self.losses += [memory.slot for memory in memories if memory and memory.segment is self]
        self.places.has_run_backward = True
        try:
            # The program looks for NaNs. The engine would read each gradient to do so.
            with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False):
                gradients = run()
        finally:
            self.backward_ended_at = self.settled_at = autograd.next_sequence_number()
        if self.finds_nans and not self.is_rehearsal:
            self.flush()
        return gradients

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.updating.append(optimizer)
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
        weights = sum(len(group["params"]) for group in optimizer.param_groups)
        self.starts_optimizer = len(optimizer.state) < weights

    def end_update(self) -> None:
        del self.updating[-1:]
        self.starts_optimizer = False

    def hold_back(self, activations: Sequence[torch.Tensor]) -> None:
        """Put a checkpoint's inputs behind a barrier, which keeps XLA from merging it with the forward pass.

        The barrier also takes the gradient that has just arrived, so it cannot be passed before that has.
        """
        kinds = {(tensor.numel(), tensor.dtype) for tensor in activations}
        made = (memory for reference in reversed(self.memories) if (memory := reference()))
        since = max(self.losses, default=-1) + 1  # The backward pass starts there.
        gradients = [memory for memory in made if since <= memory.slot < memory_of(activations[0]).slot]  # type: ignore[union-attr]
        alike = (memory for memory in gradients if (memory.geometry.count, memory.geometry.dtype) in kinds)
        arrived = [memory.as_operand() for memory in itertools.islice(alike, 1)]
        torch.ops.hlopass.barrier([*activations, *arrived])


def _recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def is_activation(tensor: torch.Tensor) -> bool:
        """Whether it goes behind the barrier. A mask does not, so that a pass can still prove it."""
        return bool(torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.ndim)

    if session := current_session():
        # The barrier works in place, and the forward pass must keep its tensors as they were.
        args, kwargs = pytorch.pytree.tree_map_only(is_activation, torch.clone, (args, kwargs))
        leaves = filter(is_activation, pytorch.pytree.tree_leaves((args, kwargs)))
        if activations := [leaf for leaf in leaves if memory_of(leaf)]:
            with torch.no_grad():
                session.hold_back(activations)
    return function(*args, **kwargs)


def _is_a_read(op: AtenOp, kwargs: dict[str, Any]) -> bool:
    return torch.Tag.data_dependent_output in op.overload.tags or str(kwargs.get("device")) == "meta"


@functools.cache
def _precisions(settings: torch_tracing.Float32Settings, is_cuda: bool) -> Precisions:
    """Translate PyTorch's settings. cuDNN has a flag of its own for convolutions, which is on by default."""
    on_cpu, on_cuda, in_cudnn = settings
    matmul = None if on_cpu == "bf16" else "high" if on_cuda == "tf32" else "highest"
    return Precisions(matmul, ("high" if in_cudnn == "tf32" else "highest") if is_cuda else matmul)


class Sites:
    """Adds the call sites of `call_jax` to whatever session is running."""

    device = "cpu"

    def operand(self, value: Any, label: str) -> Any:
        if not isinstance(value, torch.Tensor):
            raise HlopassError(f"{label} must be a tensor, and is a {type(value).__name__}")
        return value

    def custom_call(
        self, target: str, operands: Sequence[torch.Tensor], types: ResultTypes, config: str
    ) -> list[Any]:
        spelled = json.dumps([[list(shape), str(dtype).removeprefix("torch.")] for shape, dtype in types])
        with torch.no_grad():
            return list(torch.ops.hlopass.site(list(operands), target, spelled, config))
