"""Runs a jitted function that uses torch_xla's tensors or its API.

torch_xla traces it at each call, so its Python always runs. The module that this gives is then one call site
on the tape, and every tensor that the function has left anywhere becomes a result of that site.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from hlopass.compat import pytorch, tensors
from hlopass.hashing import canonical_hash
from hlopass.ir import Module
from hlopass.running import run
from hlopass.torch._export import finish_module
from hlopass.torch.calls import Recording, call_jax
from hlopass.torch.state import State, bring_home, live_tensors
from hlopass.torch.tape import pausing
from hlopass.torch.tracing import (
    Input,
    Rehearsal,
    Traced,
    arrange_signature,
    locating_refusals,
    without_gradient,
)
from hlopass.torch.xla import XlaTracer


class TorchXlaBody:
    """What a call runs in place of the function."""

    def __init__(self, function: Callable[..., Any], state: State, kernels: Recording) -> None:
        self._function, self._state, self._kernels = function, state, kernels

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        with pausing():
            tracer = XlaTracer(call_jax, keeps_numbers=True)
            recording = Recording(tracer, self._kernels.platform, self._kernels.mesh)
            operands = [tensor.detach().cpu() if tensor.is_xla else tensor for tensor in inputs]
            with recording.active(), tracer.session(inputs, self._state.optimizers):
                returned, made, gradients, module = self._trace(tracer, inputs, args, kwargs)
                listed = [Input([], tensor, None) for tensor in inputs]
                is_loss = {f"made {number}": False for number in range(len(made))}
                traced = Traced(module, *arrange_signature(module.main, listed, is_loss))
                are_tracked = [tensor.requires_grad for tensor in made]
                with torch.no_grad():  # What torch_xla would sync must not depend on a stand-in.
                    for tensor in made:
                        tensors.exchange_contents(tensor, torch.empty(0))
        key = (canonical_hash(module), *map(canonical_hash, recording.kernels.values()))
        site = self._kernels.get(key, "torch_xla", lambda: (_spliced(traced, recording), None))
        results = site.run([*(operand.detach() for operand in operands), *tracer.numbers])
        for tensor, result, is_tracked in zip(made, results, are_tracked):
            tensors.exchange_contents(tensor, _refusing_gradients(result) if is_tracked else result.detach())
        for number, position in traced.updates.items():
            _overwrite(inputs[number], results[position])
        for weight, gradient in gradients:
            weight.grad = gradient if gradient is None or not weight.is_xla else _on_xla(gradient)
        return returned

    def _inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return the tensors to trace on: all but an optimizer's counts, which it reads on the host."""
        given = [leaf.value for leaf in self._state.tree_of((args, kwargs), "").tensors]
        entries = self._state.entries(has_gradients=True)
        given += [
            entry.tensor
            for entry in entries
            if entry.tensor.ndim
            or entry.weight is None
            or (not entry.weight.ndim and entry.name.endswith(".grad"))
        ]
        given += [tensor.grad for tensor in given if tensor.is_leaf and tensor.grad is not None]
        return list({id(tensor): tensor for tensor in map(pytorch.plain_tensor, given)}.values())

    def _trace(
        self, tracer: XlaTracer, inputs: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Any], list[tuple[Any, Any]], Module]:
        """Return what the function returns, the new tensors that outlive it, the gradients, and its graph."""
        weights = [tensor for tensor in inputs if tensor.is_leaf and tensor.requires_grad]
        with locating_refusals(tracer.refusal), ExitStack() as stack:
            lender, given = stack.enter_context(Rehearsal(State(None))), [weight.grad for weight in weights]
            for tensor in inputs:
                lender.lend(tensor, tracer.stand_in(tensor))
            for weight, gradient in zip(weights, given):
                weight.grad = gradient
            before = [tensor for tensor in live_tensors() if tensor.is_xla]
            with tracer.running(self._state.module_paths()):
                returned = self._function(*args, **kwargs)
            gradients, known = [(weight, weight.grad) for weight in weights], set(map(id, before))
            tracer.forget_temporaries()
            gc.collect()
            made = [
                tensor
                for tensor in live_tensors()
                if type(tensor) is torch.Tensor and tensor.is_xla and id(tensor) not in known
            ]
            return returned, made, gradients, tracer.module([*made, *inputs], "torch_xla")


def _spliced(traced: Traced, recording: Recording) -> Module:
    finish_module(traced, recording, {}, None, is_complete=False)
    return run(traced.module, "bridge")


def _refusing_gradients(result: torch.Tensor) -> torch.Tensor:
    anchor = torch.zeros((), requires_grad=True)
    with torch.enable_grad():
        return without_gradient("a function that uses torch_xla", lambda _: [result.detach()], [anchor])[0]


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        if not tensor.is_xla:
            tensor.copy_(value)
            return
        value = _on_xla(value)
        with pausing():
            tensor.copy_(value)


def _on_xla(value: torch.Tensor) -> torch.Tensor:
    bring_home(value)
    with pausing():
        return value.to("xla")
