"""Finds the Python line and the `nn.Module` that make each op of torch_xla's, in both passes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from hlopass.analysis import Phase
from hlopass.compat import torch_xla_tensors
from hlopass.dialects import ir
from hlopass.ir import PHASE, Module, Op
from hlopass.torch.tracing import Place, outer_weight

# torch_xla keeps nothing of an op's origin but the name of its profiler scope, so that numbers the place.
_SCOPE = "hlopass_place_"
_NUMBER = re.compile(rf"{_SCOPE}(\d+)")
_STARTING_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class ScopingMode(TorchFunctionMode):  # type: ignore[misc]
    """Makes each call into PyTorch, and each node of its backward pass, within a scope for its place."""

    def __init__(self, call: Callable[..., Any]) -> None:
        """`call(function, args, kwargs)` makes one call."""
        super().__init__()
        self._call = call
        self._numbers: dict[Place, int] = {}
        self._paths: dict[int, str] = {}
        self._running: list[str] = []
        self._hooked: set[Any] = set()
        self._is_in_backward = False
        self.losses: list[Any] = []
        """What each backward pass started from, also in detached form."""
        self.gradients: Sequence[Any] = ()
        """What the node of autograd's graph that is now running was given."""

    @contextmanager
    def recording(self, module_paths: Mapping[int, str]) -> Iterator[None]:
        """Follow the modules' calls in the block. `module_paths` names the modules by their ids."""
        self._paths = dict(module_paths)
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            # Autograd may have no thread for an XLA device, and scopes belong to one thread anyway.
            torch.autograd.set_multithreading_enabled(False),
        ):
            try:
                yield
            finally:
                self._hooked, self.gradients = set(), ()  # They keep traced tensors alive.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _STARTING_BACKWARD:
            return self._backward(function, args, kwargs or {})
        place = Place.here(self._running[-1] if self._running else "", self._phase())
        with self._scope(place):
            returned = self._call(function, args, kwargs or {})
        if function is torch.Tensor.detach and any(args[0] is loss for loss in self.losses):
            self.losses.append(returned)
        for result in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(result, torch.Tensor):
                self._follow_backward(result.grad_fn, place._replace(phase=Phase.BACKWARD))
        return returned

    def _enter(self, module: torch.nn.Module, _args: Any) -> None:
        if id(module) not in self._paths:
            root = ".".join([*filter(None, self._running[-1:]), type(module).__name__])
            self._paths = {id(child): path for path, child in module.named_modules(prefix=root)} | self._paths
        self._running.append(self._paths[id(module)])

    def _leave(self, *_: Any) -> None:
        del self._running[-1:]

    def _scope(self, place: Place) -> AbstractContextManager[Any]:
        return torch_xla_tensors.scope(f"{_SCOPE}{self._numbers.setdefault(place, len(self._numbers))}")

    def locate(self, module: Module) -> None:
        """Give each op of the traced module the location and the phase that its scope stands for."""
        places = list(self._numbers)

        def location(op: Op) -> ir.Location:
            if numbers := _NUMBER.findall(str(op.raw.location)):
                place = places[int(numbers[-1])]
                if op.parent == module.main and op.name not in ("stablehlo.constant", "func.return"):
                    op.attributes[PHASE] = place.phase.value
                return place.location(op.name.partition(".")[2], module.context)
            return ir.Location.unknown(module.context)

        module._relocate(location)

    def _phase(self) -> Phase:
        """Return the current phase. The update follows a backward pass, outside modules and autograd."""
        if self._is_in_backward:  # A checkpoint runs the forward pass again.
            return Phase.BACKWARD
        is_update = self.losses and not (self._running or torch.is_grad_enabled())
        return Phase.UPDATE if is_update else Phase.FORWARD

    def _backward(self, function: Any, args: Any, kwargs: Any) -> Any:
        was_in_backward, self._is_in_backward = self._is_in_backward, True
        if not was_in_backward:
            self.losses += args[:1]
        try:
            return function(*args, **kwargs)
        finally:
            self._is_in_backward = was_in_backward

    def _follow_backward(self, last: Any, place: Place) -> None:
        """Have each new node of autograd's graph open the scope again when it runs."""
        pending, stack = [last], ExitStack()

        def enter(gradients: Any) -> None:
            self.gradients = gradients
            stack.enter_context(self._scope(place))

        while pending:
            if (node := pending.pop()) is not None and node not in self._hooked:
                if hasattr(node, "variable") and not node.variable.is_xla:
                    raise outer_weight()  # An `autograd.Function` was given it, which no mode sees.
                self._hooked.add(node)
                node.register_prehook(enter)
                node.register_hook(lambda *_: stack.close())
                pending += [earlier for earlier, _ in node.next_functions]
