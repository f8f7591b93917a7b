"""What a jitted function keeps from call to call, and the session of one call."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from hlopass.compat import forks, tensors
from hlopass.compat.dispatch_keys import plainly
from hlopass.errors import HlopassError
from hlopass.runtime import Executable
from hlopass.support import replacing_attribute
from hlopass.torch._compile_log import CompileLog
from hlopass.torch._compiling import Names, Settings, compile_program
from hlopass.torch._export import named_arguments
from hlopass.torch._program import CompiledProgram
from hlopass.torch.calls import Recording, mesh_or_global
from hlopass.torch.state import (
    CPU,
    Contents,
    State,
    all_processes_asking,
    bring_home,
    dense_like,
    memory_of,
    new_blank,
)
from hlopass.torch.tape import Request, Session, Sites, Tape, expect_backward
from hlopass.torch.tracing import Input, Rehearsal, role_of_argument, tensors_by_path


class RecordedFunction:
    """What lasts from call to call: the tape, the state, the kernels and the log of compiles."""

    def __init__(self, function: Callable[..., Any], members: Any, settings: Settings) -> None:
        self.function, self.settings, self.state = function, settings, State(members, function)
        self.body = function
        """What a call runs."""
        self.tape, self.history = Tape(), CompileLog()
        self.tape.module_paths.update(self.state.module_paths())
        self.kernels = Recording(Sites(), settings.target.platform, mesh_or_global(settings.mesh))
        self.label = getattr(function, "__name__", type(function).__name__)
        self._modules: list[weakref.ref[Any]] = []
        """Those that calls have run, and that are not in the state."""

    def whole_state(
        self, modules: Sequence[torch.nn.Module], optimizers: Sequence[torch.optim.Optimizer]
    ) -> State:
        """Return the state, with the modules that calls have met, these among them, and these optimizers."""
        known = [module for reference in self._modules if (module := reference()) is not None]
        known += [module for module in modules if not any(module is old for old in known)]
        self._modules = list(map(weakref.ref, known))
        return self.state.joined_by(known, optimizers)

    def resume(self) -> FunctionCall:
        """Return a session for a backward pass."""
        return FunctionCall(self, (), {}, is_resumed=True)

    def use_torch_xla(self) -> None:
        from hlopass.torch._torch_xla import TorchXlaBody

        if self.body is not self.function:
            raise HlopassError("a jitted function uses torch_xla outside its own trace")
        self.body = TorchXlaBody(self.function, self.state, self.kernels)


class FunctionCall(Session):
    """The session of one call, which names the tensors of its programs and compiles them."""

    def __init__(
        self,
        function: RecordedFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_resumed: bool = False,
    ) -> None:
        super().__init__(function.tape, function.settings.target.platform)
        self._function, self._args, self._kwargs, self._is_resumed = function, args, kwargs, is_resumed
        self._calls: list[tuple[Any, Sequence[Any], Mapping[str, Any]]] = []
        self.note_call(function.function, args, kwargs)
        self.draws_on_the_host = not forks.is_in_a_job()
        self._has_returned = False

    def note_call(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Take the tensors that a function or a model is passed as arguments, under its parameters' names."""
        self._calls.append((callee, args, kwargs))
        given = (tensor for _, tensor in _given_tensors(args, kwargs))
        self.arguments += filter(tensors.is_ordinary, given)

    def run(self) -> Any:
        """Call the function, and start the program of its ops.

        If it raises, the ops so far are run when one of their tensors is next used, as if they had been at
        once. But an optimizer's step that was cut short is taken back, so that no weight is half trained.
        """
        try:
            returned = self.run_python()
        except BaseException as error:
            if self.updating or not isinstance(error, Exception):
                self.discard()
            elif self.has_exposed_memories:
                self.flush()
            raise
        results = [tensor for _, tensor in tensors_by_path(returned)]
        expect_backward(self, self._function.resume, results)
        self.finish(returned)
        if forks.is_in_a_job():
            _gather(results)
        return returned

    def finish(self, returned: Any) -> None:
        """Start the program of a call that has returned this."""
        self.flush()

    def run_python(self) -> Any:
        frame = replacing_attribute(self.places, "outermost", sys._getframe())
        with frame, self._function.kernels.active(), self.running():
            returned = self._function.body(*self._args, **self._kwargs)
        self._has_returned = True
        return returned

    @contextmanager
    def rehearsing(self) -> Iterator[Rehearsal]:
        """Put back what the function's Python changes of the state. It may step any optimizer there is."""
        self.is_rehearsal = True
        optimizers = [found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer)]
        state = self._function.whole_state([], [found for found in optimizers if "state" in vars(found)])
        with torch.random.fork_rng(devices=[]), Rehearsal(state) as rehearsal:
            yield rehearsal

    def rehearse(self) -> Executable:
        """Call the function and compile its ops, and then leave all as it was."""
        with self.rehearsing() as rehearsal:
            entries = self.whole_state().entries(has_gradients=True)
            given = [tensor for _, tensor in _given_tensors(self._args, self._kwargs)]
            given += [entry.tensor for entry in entries]
            gradients = [(entry.weight, entry.tensor) for entry in entries if entry.name.endswith(".grad")]
            for tensor in {id(tensor): tensor for tensor in given if tensor.is_meta}.values():
                with plainly():
                    stand_in = new_blank(dense_like(tensor), CPU, Contents())
                rehearsal.lend(tensor, stand_in)
            for weight, gradient in gradients:
                weight.grad = gradient
            try:
                _returned = self.run_python()
                with plainly():
                    program = self.plan_flush(self.pending_slots()).run
            finally:
                self.discard()
        assert isinstance(program, CompiledProgram)
        return program.executable

    def compile(self, request: Request) -> CompiledProgram:
        function = self._function
        is_complete = not self._is_resumed and (self._has_returned or bool(function.state.roots))
        names = Names(function.label, self.named_tensors(), self.slot_of, is_complete)
        return compile_program(request, names, function.kernels, function.settings, function.history)

    def named_tensors(self) -> list[Input]:
        """Return the arguments and then the state, each with its names and its role."""
        state = self.whole_state()
        kept = [
            Input(entry.names, entry.tensor, entry.role, is_state=True, weight=entry.weight)
            for entry in state.entries(has_gradients=True)
        ]
        known = {id(input.tensor) for input in kept}
        passed = [
            Input(names, tensor, role_of_argument(tensor, has_model=bool(state.roots)))
            for call in self._calls
            for names, tensor in _passed_tensors(*call, state)
            if id(tensor) not in known
        ]
        return passed + kept

    def whole_state(self) -> State:
        owner = getattr(self._function.function, "__self__", self._args[0] if self._args else None)
        roots = [owner, *self.places.roots] if isinstance(owner, torch.nn.Module) else self.places.roots
        return self._function.whole_state(roots, self.optimizers)

    def _all_state(self) -> State:
        """Return the state with any that the call may yet use."""
        return self.whole_state()

    @functools.cached_property
    def _state_storages(self) -> set[int]:
        found = (entry.tensor for entry in self._all_state().entries(has_gradients=True))
        return {id(tensors.storage_of(tensor)) for tensor in found if tensors.is_ordinary(tensor)}

    def is_state(self, tensor: torch.Tensor) -> bool:
        return id(tensors.storage_of(tensor)) in self._state_storages

    def forget_lost_tensors(self) -> None:
        state = self._all_state()
        for entry in state.entries():
            if entry.tensor.is_leaf and _is_lost(entry.tensor.grad):
                entry.tensor.grad = None
        for optimizer in state.optimizers:
            for weight, own in list(optimizer.state.items()):
                if any(map(_is_lost, own.values())):
                    del optimizer.state[weight]


def _passed_tensors(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: State
) -> Iterator[tuple[list[str], Any]]:
    """Yield the tensors that a function is passed, each with its path and its argument's name."""
    values: Mapping[str, Any] = {**{f"args[{index}]": value for index, value in enumerate(args)}, **kwargs}
    with suppress(HlopassError, ValueError):  # A built-in function has no signature.
        values = named_arguments(function, args, kwargs).values
    positional, given = list(values), _given_tensors(args, kwargs)
    for (first, *rest), tensor in given:
        name = first if isinstance(first, str) else positional[first]
        yield [name + "".join(rest), name], tensor
    known = {id(tensor) for _, tensor in given}
    for name, value in values.items():
        leaves = state.tree_of(value, name).tensors if name != "self" else ()
        yield from (([leaf.name, name], leaf.value) for leaf in leaves if id(leaf.value) not in known)


def _given_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[tuple[Any, ...], Any]]:
    return list(tensors_by_path({**dict(enumerate(args)), **kwargs}))


def _is_lost(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool((memory := memory_of(value)) and memory.is_lost)


def _gather(results: Sequence[torch.Tensor]) -> None:
    """Bring home the results that no process could read alone, while all are at the same point."""
    with all_processes_asking():
        for tensor in results:
            if (memory := memory_of(tensor)) and not memory.contents.is_readable_here:
                bring_home(tensor)
