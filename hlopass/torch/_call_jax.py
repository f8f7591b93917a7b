"""A JAX function as a differentiable op of a torch_xla graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import torch
from torch_xla import runtime
from torch_xla.distributed import spmd

from hlopass.compat.mlir import new_context
from hlopass.compat.tracing import tracing_context
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.kernels import PythonKernel, function_key
from hlopass.passes.splice import place_kernel
from hlopass.pipeline import KernelRequest
from hlopass.sharding import Mesh, mesh_from_torch_xla
from hlopass.torch._arguments import fill, split, template_of
from hlopass.torch._cache import CacheInfo, Trace, TraceCache
from hlopass.torch._sites import RECORDING, Recording
from hlopass.torch._tensors import type_of

_CACHE = TraceCache(maxsize=1024)
_converted_mesh = lru_cache(maxsize=16)(mesh_from_torch_xla)


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: Hashable = None,
    *,
    mesh: Any = None,
) -> Any:
    """Add `jax_func(*args, **kwargs)` to the graph of its XLA tensors, and return its pytree as tensors.

    Tensors and typed PRNG keys are operands. Every other argument is static, and the function is traced again
    exactly when one's value changes. `mesh`, by default torch_xla's global mesh, is the ambient mesh. `name`
    names the site in an export, and `override_hash` stands for the function in the cache.
    """
    tensors: list[Any] = []
    arguments = (tuple(args), dict(kwargs) if kwargs else {})
    recording = RECORDING.get()
    ambient = _ambient_mesh(mesh, recording)
    identity = function_key(jax_func) if override_hash is None else override_hash
    key = (identity, split(arguments, tensors), ambient, tracing_context())
    is_differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    template = template_of(arguments) if is_differentiated else None  # For the backward pass, which is later.

    def function(*arrays: Any) -> Any:
        positional, named = fill(template or template_of(arguments), iter(arrays))
        return jax_func(*positional, **named)

    kernel = _Kernel(function, key, name or getattr(jax_func, "__name__", "function"), ambient, recording)
    trace = kernel.trace(tensors)
    if not is_differentiated:
        return trace.result_tree.unflatten(trace.run(tensors))
    arguments = ((), {})  # Autograd decides how long the tensors live.
    return trace.result_tree.unflatten(_Differentiable.apply(kernel, trace, *tensors))


def cache_info() -> CacheInfo:
    """The hits, misses and size of the cache of `call_jax`."""
    return _CACHE.info()


def cache_clear() -> None:
    _CACHE.clear()


vars(call_jax).update(cache_info=cache_info, cache_clear=cache_clear)  # Where functools puts them.


def mesh_or_global(mesh: Any) -> Mesh | None:
    chosen = spmd.get_global_mesh() if mesh is None else mesh
    if isinstance(chosen, Mapping):
        return Mesh(chosen)
    return None if chosen is None else _converted_mesh(chosen)


def _ambient_mesh(mesh: Any, recording: Recording | None) -> Mesh | None:
    if recording is None:
        return mesh_or_global(mesh)
    if mesh is not None and mesh_or_global(mesh) != recording.mesh:
        raise HlopassError(
            f"call_jax is given the mesh {mesh_or_global(mesh)}, but export has {recording.mesh}"
        )
    return recording.mesh


class _Kernel(NamedTuple):
    function: Callable[..., Any]
    """Of the operands alone."""
    key: Hashable
    name: str
    mesh: Mesh | None
    recording: Recording | None

    def trace(self, tensors: Sequence[Any]) -> Trace:
        if self.recording:
            return self.recording.get(self.key, self.name, lambda: self._lower(tensors))
        return _CACHE.get(self.key, lambda: self._lower(tensors))

    def _lower(self, tensors: Sequence[Any]) -> tuple[Module, Any]:
        trees = []

        def flat(*arrays: Any) -> list[Any]:
            leaves, tree = jax.tree.flatten(self.function(*arrays))
            trees.append(tree)
            return list(leaves)

        context = new_context()
        types = [type_of(tensor, context) for tensor in tensors]
        request = KernelRequest(types, {}, context, KernelRequest.any_is_wide(types), self.mesh)
        platform = self.recording.platform if self.recording else str(runtime.device_type()).lower()
        try:
            module = PythonKernel(lambda _: flat, self.name, platform).instantiate(request)
            # A nested kernel keeps JAX's device numbers: splicing maps them onto the host's.
            return module if self.recording else place_kernel(module, request, is_traced=True), trees[-1]
        except HlopassError as error:
            if isinstance(
                error.__cause__, Exception
            ):  # A live call is ordinary Python, so it raises as such.
                raise error.__cause__ from None
            error.message = f"'{self.name}' {error.message}"
            raise

    def pullback(self, operand_count: int, wanted: tuple[int, ...], given: tuple[int, ...]) -> _Kernel:
        """From the operands and the cotangents of the `given` results, to those of the `wanted` operands."""

        def function(*arrays: Any) -> Any:
            def varied(*primals: Any) -> list[Any]:
                chosen = dict(zip(wanted, primals))
                operands = (chosen.get(index, array) for index, array in enumerate(arrays[:operand_count]))
                results = jax.tree.leaves(self.function(*operands))
                return [jax.numpy.asarray(results[index]) for index in given]

            _, pull = jax.vjp(varied, *(arrays[index] for index in wanted))
            # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
            return [each.conj() for each in pull([each.conj() for each in arrays[operand_count:]])]

        return self._replace(function=function, key=(self.key, wanted, given), name=f"{self.name}_vjp")


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass computes the forward one again. In one graph, XLA merges the two."""

    @staticmethod
    def forward(context: Any, kernel: _Kernel, trace: Trace, *tensors: Any) -> Any:
        results = trace.run(list(tensors))
        context.kernel = kernel
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(each for each in results if not (each.is_floating_point() or each.is_complex()))
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        tensors = context.saved_tensors
        wanted = tuple(index for index, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed)
        given = tuple(index for index, each in enumerate(cotangents) if each is not None)
        operands = [*tensors, *(cotangents[index] for index in given)]
        kernel = context.kernel.pullback(len(tensors), wanted, given)
        gradients = dict(zip(wanted, _Differentiable.apply(kernel, kernel.trace(operands), *operands)))
        return None, None, *map(gradients.get, range(len(tensors)))
