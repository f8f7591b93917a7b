"""Defers the backward pass of a call that has already returned, as when an eager head trains a jitted body.

Autograd numbers its nodes, so a call is known by the numbers of those that it made. While one of them runs,
the ops go to a session of that call's function. The rest of the pass stays eager.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hlopass.compat import autograd
from hlopass.torch.state import PENDING, TURNS, memory_of, postponing_signals, tensors_in
from hlopass.torch.tape._ops import AtenOp
from hlopass.torch.tape._session import THREAD, Session, listening, run_at_once


class _Forward:
    """A call whose autograd graph is alive. The graph and the tensors that it saved keep this alive."""

    def __init__(self, session: Session, resume: Callable[[], Session]) -> None:
        self.nodes = range(session.began_at, autograd.next_sequence_number())
        self.places, self.resume = session.places, resume
        self.stands_in_for_cuda = session.stands_in_for_cuda


_forwards: list[weakref.ref[_Forward]] = []


def expect_backward(session: Session, resume: Callable[[], Session], results: Iterable[torch.Tensor]) -> None:
    """Note a call that is about to return these tensors. `resume` gives a session for its backward pass."""
    if session.backward_ended_at == autograd.next_sequence_number():
        return
    forward = _Forward(session, resume)
    _forwards[:] = [weakref.ref(forward), *(reference for reference in _forwards if reference())]
    for node in filter(None, (result.grad_fn for result in results)):
        node.metadata["hlopass"] = forward
    for slot, reference in enumerate(session.memories):
        if slot not in session.known and (memory := reference()):
            memory.storages()[0].forward = forward


def run_backward(roots: Sequence[Any], run: Callable[[], Any]) -> Any:
    if THREAD.listener:
        return THREAD.listener.run_backward(roots, run)
    if not (forwards := [forward for reference in _forwards if (forward := reference())]):
        return run()
    backward = _Backward(forwards)
    with TURNS.take(), postponing_signals():
        with listening(backward, stands_in_for_cuda=any(forward.stands_in_for_cuda for forward in forwards)):
            gradients = run()
        for session in backward.sessions.values():
            session.flush()
        return gradients


class _Backward:
    """Listens to one backward pass, and gives each op to the session of the call that made its node."""

    def __init__(self, forwards: Sequence[_Forward]) -> None:
        self.sessions: dict[Any, Session] = {}
        self._forwards = forwards
        self._nested_in: list[Session | None] = []
        """For each reentrant checkpoint that is running, the session that it belongs to."""

    @property
    def session(self) -> Session | None:
        if self._nested_in:
            return self._nested_in[-1]
        node = autograd.current_node()
        number = -1 if node is None else autograd.sequence_number_of(node)
        if not (forward := next((call for call in self._forwards if number in call.nodes), None)):
            return None
        if forward.resume not in self.sessions:
            self.sessions[forward.resume] = forward.resume()
        session = self.sessions[forward.resume]
        session.places.forward = forward.places
        return session

    def take(self, op: AtenOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((args, kwargs))
        if session := self.session or self._accumulating(operands):
            return session.take(op, args, kwargs)
        return run_at_once(op, args, kwargs, operands)

    def _accumulating(self, operands: Sequence[torch.Tensor]) -> Session | None:
        """Return the session that has yet to compute a gradient which is being added to a `.grad`."""
        if not hasattr(autograd.current_node(), "variable"):
            return None
        segments = [
            memory.segment for memory in map(memory_of, operands) if memory and memory.contents is PENDING
        ]
        return next((session for session in self.sessions.values() if session in segments), None)

    def run_backward(self, roots: Sequence[Any], run: Callable[[], Any]) -> Any:
        self._nested_in.append(self.session)
        try:
            return run()
        finally:
            self._nested_in.pop()

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Tell the running session, since a hook may step an optimizer during the backward pass."""
        if session := self.session:
            session.begin_update(optimizer)

    def end_update(self) -> None:
        if session := self.session:
            session.end_update()
