"""Finds the steps of a script that knows nothing of hlopass.

| An op | Is |
|---|---|
| In a model's call, a backward pass or an optimizer's step | Deferred |
| On a tensor that is pending, that autograd follows, or that is state on the devices | Deferred |
| Any other, as in loading data or building a model | Run by PyTorch at once |

A *model* is a module with parameters. A step ends with the optimizer's, with a model's call that needs no
gradient, or where a model is called again after a backward pass or in place of one.
"""

from __future__ import annotations

import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hlopass.compat import autograd, pytorch
from hlopass.support import replacing_attribute
from hlopass.torch.state import PENDING, TURNS, Tree, memory_of, postponing_signals, tensors_in
from hlopass.torch.tape._counts import COUNTER, flops_of
from hlopass.torch.tape._kernels import install
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._session import THREAD, Session, listening, run_at_once
from hlopass.torch.tracing import tensors_by_path

# A loop that keeps its graphs and never runs them backward would otherwise be one program without end.
_LONGEST_SEGMENT = 100_000


class ScriptStep(Session):
    """The session of one step."""

    @abstractmethod
    def meet(self, model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Hear of a model's call, which gives the tensors their names."""


class _Token:
    """An object that autograd's nodes hold, so that a weak reference tells whether any is alive."""


class _Graph:
    """The autograd graph that a model's call has made."""

    def __init__(self, model: torch.nn.Module, nodes: Sequence[Any], step: Session) -> None:
        self._model, self._step, self._reads = weakref.ref(model), step, step.count_of_reads
        self._token = weakref.ref(token := _Token())
        for node in nodes:
            node.metadata["hlopass graph"] = token

    def is_given_up(self, next_model: torch.nn.Module) -> bool:
        """Whether the script has dropped the graph, or read it and gone on, as in an evaluation."""
        was_read = self._step.count_of_reads > self._reads
        return self._token() is None or (was_read and self._model() is next_model and torch.is_grad_enabled())


class Interception:
    """Listens to a script's ops, and cuts them into steps."""

    def __init__(self, new_step: Callable[[], ScriptStep]) -> None:
        self._new_step, self._step = new_step, new_step()
        self._is_inside = False
        """Whether a model's call or a backward pass is running."""
        self._is_decoding = False
        self._graphs: list[_Graph] = []
        """Those of the step's calls."""
        self._shapes: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        """For each model, the sizes of what its last call without gradients was passed."""

    @property
    def session(self) -> Session | None:
        return self._step if self._is_inside or self._step.updating else None

    @contextmanager
    def running(self) -> Iterator[None]:
        install()
        _notice_models()
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                listening(self, stands_in_for_cuda=self._step.stands_in_for_cuda),
            ):
                yield
        except BaseException:
            if self._step.updating:
                self._step.discard()
            elif self._step.is_complete or self._step.has_exposed_memories:
                self._end_step()
            raise
        self._end_step()

    def take(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._step.is_complete:
            self._end_step()
        step = self._step
        if not (self._is_inside or step.updating):
            operands = tensors_in((args, kwargs))
            is_shaped_by_values = op.name == "nonzero" and step.has_open_graph
            if self._is_decoding or not (is_shaped_by_values or any(map(self._belongs_to_step, operands))):
                return self._run_at_once(op, args, kwargs, operands)
        try:
            return step.take(op, args, kwargs)
        except KeyboardInterrupt:  # The op may be half recorded, and the script may go on to save its model.
            step.discard()
            raise

    def _belongs_to_step(self, tensor: torch.Tensor) -> bool:
        """Whether an op on it is deferred. A finished number is read, since logging needs no program."""
        if (tensor.requires_grad and torch.is_grad_enabled()) or tensor in self._step.ragged:
            return True
        memory = memory_of(tensor)
        return bool(memory and (memory.contents is PENDING or (tensor.ndim and self._step.is_state(tensor))))

    def _run_at_once(
        self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any], operands: list[torch.Tensor]
    ) -> Any:
        if not all(map(pytorch.is_at_home, operands)):
            return self._step.run_in_pytorch(op, args, kwargs)
        returned = run_at_once(op, args, kwargs, operands)
        COUNTER.eager_flops += flops_of(op.name, args, returned)
        return returned

    def call_module(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any], call: Any
    ) -> Any:
        if self._is_inside or self._is_decoding or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        install()
        step = self._step
        is_free = not step.updating  # A closure belongs to its optimizer's step.
        is_evaluating = any(graph.is_given_up(module) for graph in self._graphs[-2:])
        if is_free and (is_evaluating or not self._goes_on(step) or len(step.steps) > _LONGEST_SEGMENT):
            self._end_step()
        if not torch.is_grad_enabled() and is_free and self._is_one_longer(module, args, kwargs):
            with replacing_attribute(self, "_is_decoding", True):  # Each token would be a program.
                return call(module, *args, **kwargs)
        self._step.meet(module, args, kwargs)
        with replacing_attribute(self, "_is_inside", True):
            returned = call(module, *args, **kwargs)
        if nodes := [result.grad_fn for _, result in tensors_by_path(returned) if result.grad_fn]:
            self._graphs.append(_Graph(module, nodes, self._step))
        if is_free and not self._goes_on(self._step):
            self._end_step()
        return returned

    @staticmethod
    def _goes_on(step: Session) -> bool:
        return step.has_open_graph and not (step.places.has_run_backward or step.is_complete)

    def _is_one_longer(self, model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a call is like the last one with one more token, as in a cache that grows."""
        sizes = [size for leaf in Tree((args, kwargs), "").tensors for size in leaf.value.shape]
        before, self._shapes[model] = self._shapes.get(model, []), sizes
        growth = {new - old for new, old in zip(sizes, before)}
        return len(sizes) == len(before) and growth - {0} == {1}

    def run_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        if self._step.is_complete:
            self._end_step()
        with replacing_attribute(self, "_is_inside", True):
            return self._step.run_backward(roots, run)

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._step.is_complete:
            self._end_step()
        self._step.begin_update(optimizer)

    def end_update(self) -> None:
        """End the step. Its program starts with the next op, so that cleared gradients are no results.

        It starts at once if a weight can be read without any op, as through a NumPy array.
        """
        self._step.end_update()
        self._step.is_complete = not (self._is_inside or self._step.updating)
        if self._step.is_complete and self._step.has_exposed_memories:
            self._end_step()

    def _end_step(self) -> None:
        with TURNS.take(), postponing_signals():
            ended, self._step, self._graphs = self._step, self._new_step(), []
            self._step.places.forward, ended.places.forward = ended.places, None
            ended.flush()


@functools.cache
def _notice_models() -> None:
    def call_module(call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(listener := THREAD.listener, Interception):
            return listener.call_module(module, args, kwargs, call)
        return call(module, *args, **kwargs)

    autograd.around_module_calls(call_module)
