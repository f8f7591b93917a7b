"""A PyTorch function that is exported, rewritten and compiled at its first call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch_xla import runtime

import hlopass
from hlopass.compat import pytorch
from hlopass.compiling import Executable, compile
from hlopass.errors import HlopassError
from hlopass.kernels import static_key
from hlopass.pipeline import PipelineSpec
from hlopass.targets import Target
from hlopass.torch._export import export_call, named_arguments, state_of
from hlopass.torch._globs import Spec
from hlopass.torch._holdings import write_back
from hlopass.torch._hyperparameters import LEARNING_RATE, hyperparameters
from hlopass.torch._state import Entry
from hlopass.torch._step import CompiledStep
from hlopass.torch._tracing import Call


def jit(
    function: Callable[..., Any],
    *,
    state: Any = None,
    mesh: Any = None,
    shardings: Mapping[str, Spec] | None = None,
    pipeline: PipelineSpec = "bridge",
    target: str = "cpu",
    cache: bool = True,
) -> Jitted:
    """Return `function`, compiled through `export`, `run` and `compile`, whose arguments these are.

    It takes and returns what `function` does, with tensors on the CPU. The state stays on the devices between
    calls.
    """
    return Jitted(function, state, mesh, shardings or {}, pipeline, target, cache)


class Jitted:
    """Get one from `hlopass.torch.jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: Any,
        mesh: Any,
        shardings: Mapping[str, Spec],
        pipeline: PipelineSpec,
        target: str,
        cache: bool,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._state = function, state_of(function, state)
        self._mesh, self._shardings = mesh, shardings
        self._pipeline, self._target, self._cache = pipeline, Target.parse(target), cache
        self._steps: dict[Hashable, CompiledStep] = {}
        self._first_values: dict[str, float] = {}
        self._varying: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        step, entries = self._step_for(call)
        given = [leaf.value for tree in call.trees.values() for leaf in tree.tensors]
        kept = {each.name: each.tensor for each in entries}
        numbers = {each.name: each for each in hyperparameters(self._state)}
        others = [
            kept[name] if name in kept else torch.tensor(float(numbers[name].value), dtype=torch.float32)
            for name in step.names[len(given) :]
        ]
        return step([*given, *others], [each for tree in call.trees.values() for _, each in tree.objects])

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Return the executable for such arguments, without running it. Meta tensors will do."""
        return self._step_for(self._call(args, kwargs))[0].executable

    def sync(self) -> None:
        """Write the state back into the user's modules and optimizers."""
        write_back(each.tensor for each in self._state.entries())

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        for each in hyperparameters(self._state):
            if (
                isinstance(each.value, float)
                and self._first_values.setdefault(each.name, each.value) != each.value
            ):
                self._varying.add(each.name)
        return Call(
            self._function,
            named_arguments(self._function, args, kwargs),
            self._state,
            True,
            varying=self._varying,
        )

    def _step_for(self, call: Call) -> tuple[CompiledStep, list[Entry]]:
        entries = self._state.entries()
        if step := self._steps.get(self._key(call, entries)):
            return step, entries
        if self._target.platform == "tpu":
            _leave_the_tpu_to_jax()
        exported = export_call(call, self._mesh, self._shardings, self._target.platform)
        module = hlopass.run(exported.module, self._pipeline, target=self._target.name)
        step = CompiledStep(exported, compile(module, self._target.name, cache=self._cache))
        for optimizer, weight, key, tensor in exported.outcome.new_state:
            optimizer.state[weight][key] = tensor.clone(memory_format=torch.contiguous_format)
        entries = self._state.entries()
        self._steps[self._key(call, entries)] = step
        return step, entries

    def _key(self, call: Call, entries: Sequence[Entry]) -> Hashable:
        """Return all that a trace depends on."""
        tensors = [
            *(leaf.value for tree in call.trees.values() for leaf in tree.tensors),
            *(each.tensor for each in entries),
        ]
        return (
            *((name, tree.structure.key()) for name, tree in call.trees.items()),
            *((each.shape, each.dtype, each.requires_grad) for each in tensors),
            *(each.name for each in entries),
            *(module.training for _, module in self._state.modules()),
            *(
                (each.name, each.value > 0, each.value < 0)
                if each.name in self._varying
                else static_key(each.value)
                for each in hyperparameters(self._state)
                if each.key != LEARNING_RATE
            ),
            torch.is_grad_enabled(),
            *(
                torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
                for device in ("cpu", "xla")
            ),
        )


def _leave_the_tpu_to_jax() -> None:
    """torch_xla only traces here, and a TPU serves one runtime at a time."""
    if runtime.device_type() == "TPU":
        if pytorch.has_started():
            raise HlopassError(
                "torch_xla already holds the TPU", notes=["keep the model and the data on the CPU"]
            )
        runtime.set_device_type("CPU")
