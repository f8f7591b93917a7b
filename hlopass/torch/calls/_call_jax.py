"""A JAX function as a differentiable op of a trace, or of a live torch_xla graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from hlopass.compat.mlir import new_context
from hlopass.compat.pytorch import pytree
from hlopass.compat.tracing import tracing_context
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.kernels import PythonKernel, function_key, static_key
from hlopass.pipeline import KernelRequest
from hlopass.sharding import Mesh, mesh_from_torch_xla
from hlopass.torch.calls._live_graphs import CacheInfo, Trace, TraceCache, live_graphs
from hlopass.torch.calls._sites import RECORDING, Recording, operand
from hlopass.torch.tracing import numpy_dtype, type_of
from hlopass.transforms.splicing import place_kernel

CACHE = TraceCache(maxsize=1024)
_converted_mesh = lru_cache(maxsize=16)(mesh_from_torch_xla)


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: Hashable = None,
    *,
    mesh: Any = None,
    save_residuals: bool = False,
) -> Any:
    """Add `jax_func(*args, **kwargs)` to the graph of its tensors, and return its pytree as tensors.

    Tensors and typed PRNG keys are operands. Every other argument is static, and the function is traced again
    exactly when one's value changes. `mesh`, by default torch_xla's global mesh, is the ambient mesh. `name`
    names the site in an export, and `override_hash` stands for the function in the cache.

    The backward pass runs the function again. With `save_residuals` it uses what `jax.vjp` saved instead.
    """
    if torch.compiler.is_dynamo_compiling():
        return _outside_dynamo(
            jax_func, args, kwargs, name, override_hash, mesh=mesh, save_residuals=save_residuals
        )
    tensors: list[torch.Tensor] = []
    arguments = (tuple(args), dict(kwargs) if kwargs else {})
    recording = RECORDING.get()
    ambient = _ambient_mesh(mesh, recording)
    identity = function_key(jax_func) if override_hash is None else override_hash
    key = (identity, _split(arguments, tensors), ambient, tracing_context())
    is_differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    template = (
        _template_of(arguments) if is_differentiated else None
    )  # For the backward pass, which is later.

    def function(*arrays: jax.Array) -> Any:
        positional, named = _fill(template or _template_of(arguments), iter(arrays))
        return jax_func(*positional, **named)

    kernel = _JaxCall(function, key, name or getattr(jax_func, "__name__", "function"), ambient, recording)
    if not is_differentiated:
        trace = kernel.trace(tensors)
        return trace.result_tree.unflatten(trace.run(tensors))
    arguments = ((), {})  # Autograd decides how long the tensors live.
    return (_call_saving_residuals if save_residuals else _call_recomputing)(kernel, tensors)


_outside_dynamo = torch.compiler.disable(call_jax)


def cache_info() -> CacheInfo:
    """Return the hits, misses and size of the cache of `call_jax`."""
    return CACHE.info()


def cache_clear() -> None:
    """Forget every trace that `call_jax` has made for a live graph."""
    CACHE.clear()


vars(call_jax).update(cache_info=cache_info, cache_clear=cache_clear)  # Where functools puts them.


def mesh_or_global(mesh: Any) -> Mesh | None:
    spmd = sys.modules.get("torch_xla.distributed.spmd")
    chosen = spmd.get_global_mesh() if mesh is None and spmd else mesh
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


def _split(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    """Append the tensors in `value`, and return a key for all else. The usual cases come first, for speed."""
    kind: Any = type(value)
    if kind is torch.Tensor and not RECORDING.get() and value.is_xla:
        tensors.append(value)
        return value.shape, value.dtype
    if kind is tuple or kind is list:
        return kind, *[_split(item, tensors) for item in value]
    if kind is dict:
        return kind, *[
            (name if type(name) is str else static_key(name), _split(item, tensors))
            for name, item in value.items()
        ]
    if kind is int or kind is bool or kind is str or kind is float:
        return static_key(value)
    if isinstance(value, torch.Tensor):
        tensors.append(operand(value, "each tensor given to call_jax"))
        return value.shape, value.dtype
    if _is_key(value):  # An operand, so that a fresh key at each step does not trace again.
        bits = np.asarray(jax.random.key_data(value)).view(np.int32)
        device = recording.tracer.device if (recording := RECORDING.get()) else "xla"
        tensors.append(torch.tensor(bits).to(device))
        return value.shape, value.dtype
    if pytree.tree_is_leaf(value):
        return static_key(value)
    children, tree = pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
    return kind, static_key(tree.context), *[_split(child, tensors) for child in children]


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _template_of(value: Any) -> Any:
    """Return `value` with a hole for each operand, and with torch's dtypes as JAX's."""

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) or _is_key(leaf):
            return _Hole(jax.random.key_impl(leaf) if _is_key(leaf) else None)
        return numpy_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf

    return pytree.tree_map(converted, value)


def _fill(template: Any, arrays: Iterator[Any]) -> Any:
    return pytree.tree_map_only(_Hole, lambda hole: hole.filled(next(arrays)), template)


@dataclass
class _Hole:
    """The place of an operand among the arguments. A PRNG key comes as its bits."""

    key_implementation: Any

    def filled(self, array: jax.Array) -> jax.Array:
        if self.key_implementation is None:
            return array
        bits = jax.lax.bitcast_convert_type(array, np.uint32)
        return jax.random.wrap_key_data(bits, impl=self.key_implementation)


class _JaxCall(NamedTuple):
    """The JAX function of one call, with all that decides its trace."""

    function: Callable[..., Any]
    """It takes the operands alone."""
    key: Hashable
    name: str
    mesh: Mesh | None
    recording: Recording | None

    def trace(self, tensors: Sequence[torch.Tensor]) -> Trace:
        if self.recording:
            return self.recording.get(self.key, self.name, lambda: self._lower(tensors))
        return CACHE.get(self.key, lambda: self._lower(tensors))

    def _lower(self, tensors: Sequence[torch.Tensor]) -> tuple[Module, Any]:
        trees = []

        def flat(*arrays: jax.Array) -> list[Any]:
            leaves, tree = jax.tree.flatten(self.function(*arrays))
            trees.append(tree)
            return list(leaves)

        context = new_context()
        types = [type_of(tensor, context) for tensor in tensors]
        request = KernelRequest(types, {}, context, KernelRequest.any_is_wide(types), self.mesh)
        platform = self.recording.platform if self.recording else live_graphs().live_platform()
        try:
            module = PythonKernel(lambda _: flat, self.name, platform).instantiate(request)
            # A nested kernel keeps JAX's device numbers: splicing maps them onto the host's.
            return module if self.recording else place_kernel(module, request, is_traced=True), trees[-1]
        except HlopassError as error:
            # A live call is ordinary Python, so it raises as such.
            if isinstance(error.__cause__, Exception):
                raise error.__cause__ from None
            error.message = f"'{self.name}' {error.message}"
            raise


def _call_recomputing(kernel: _JaxCall, tensors: Sequence[torch.Tensor]) -> Any:
    trace = kernel.trace(tensors)
    return trace.result_tree.unflatten(_Recomputing.apply(kernel, trace, *tensors))


def _call_saving_residuals(kernel: _JaxCall, tensors: Sequence[torch.Tensor]) -> Any:
    wanted = tuple(index for index, tensor in enumerate(tensors) if tensor.requires_grad)

    def forward(*operands: jax.Array) -> Any:
        pull, results = _vjp(kernel, operands, wanted, None)
        return results, pull  # JAX's pullback is a pytree of its residuals.

    saving = kernel._replace(function=forward, key=(kernel.key, wanted, "saving"), name=f"{kernel.name}_fwd")
    trace = saving.trace(tensors)
    return trace.result_tree.children()[0].unflatten(_SavingResiduals.apply(saving, trace, *tensors))


def _vjp(
    kernel: _JaxCall, operands: Sequence[jax.Array], wanted: Sequence[int], given: Sequence[int] | None
) -> tuple[Any, Any]:
    """Return the pullback from the `given` results, by default all of floats, and the function's results."""

    def varied(*primals: jax.Array) -> tuple[list[Any], Any]:
        chosen = dict(zip(wanted, primals))
        results = kernel.function(*(chosen.get(index, array) for index, array in enumerate(operands)))
        leaves = list(map(jax.numpy.asarray, jax.tree.leaves(results)))
        if given is None:
            return [leaf for leaf in leaves if jax.dtypes.issubdtype(leaf.dtype, jax.numpy.inexact)], results
        return [leaves[index] for index in given], results

    _, pull, results = jax.vjp(varied, *(operands[index] for index in wanted), has_aux=True)
    return pull, results


def _pulled(pull: Any, cotangents: Sequence[jax.Array]) -> list[Any]:
    """Apply a pullback as PyTorch would. For complex numbers, its gradient is the conjugate of JAX's."""
    return [gradient.conj() for gradient in pull([cotangent.conj() for cotangent in cotangents])]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _wanted(context: Any) -> tuple[int, ...]:
    return tuple(index for index, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed)


class _Recomputing(torch.autograd.Function):  # type: ignore[misc]
    """A call whose backward pass computes the forward one again. In one graph, XLA merges the two."""

    @staticmethod
    def forward(context: Any, kernel: _JaxCall, trace: Trace, *tensors: torch.Tensor) -> Any:
        results = trace.run(list(tensors))
        context.kernel = kernel
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(result for result in results if not _is_inexact(result)))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        kernel, tensors, wanted = context.kernel, context.saved_tensors, _wanted(context)
        given = tuple(index for index, cotangent in enumerate(cotangents) if cotangent is not None)
        count = len(tensors)

        def function(*arrays: jax.Array) -> Any:
            return _pulled(_vjp(kernel, arrays[:count], wanted, given)[0], arrays[count:])

        pullback = kernel._replace(
            function=function, key=(kernel.key, wanted, given), name=f"{kernel.name}_vjp"
        )
        operands = [*tensors, *(cotangents[index] for index in given)]
        gradients = dict(zip(wanted, _call_recomputing(pullback, operands)))
        return None, None, *map(gradients.get, range(count))


class _SavingResiduals(torch.autograd.Function):  # type: ignore[misc]
    """A call whose backward pass uses what `jax.vjp` saved."""

    @staticmethod
    def forward(context: Any, kernel: _JaxCall, trace: Trace, *tensors: torch.Tensor) -> Any:
        results_tree, context.pull_tree = trace.result_tree.children()
        made = trace.run(list(tensors))
        results = made[: results_tree.num_leaves]
        context.kernel = kernel
        context.save_for_backward(*made[len(results) :])
        context.mark_non_differentiable(*(result for result in results if not _is_inexact(result)))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *cotangents: Any) -> Any:
        kernel, tree = context.kernel, context.pull_tree

        def function(*arrays: jax.Array) -> Any:
            return _pulled(tree.unflatten(arrays[: tree.num_leaves]), arrays[tree.num_leaves :])

        pullback = kernel._replace(function=function, key=(kernel.key, "saved"), name=f"{kernel.name}_vjp")
        operands = [*context.saved_tensors, *filter(_is_inexact, cotangents)]
        gradients = dict(zip(_wanted(context), pullback.trace(operands).run(operands)))
        return None, None, *map(gradients.get, range(len(context.needs_input_grad) - 2))
