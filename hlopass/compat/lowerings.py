"""The private names of jax by which a jitted function is keyed, gets another module, and takes our arrays."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, core, dtypes, pjit, sharding_impls, tree_util, util
from jax._src.interpreters import mlir, pxla
from jax.experimental.layout import Layout
from jaxlib import _jax
from jaxlib.mlir import ir

Groups = Sequence[int | tuple[int, ...]]
"""For each argument or result of a new module, its old number, or those of the layers that it stacks."""


def static_arguments(jitted: Any) -> tuple[Sequence[int], Sequence[str]]:
    """Return the numbers and the names of the static arguments. JAX has inferred each kind from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def native_dispatcher(jitted: Any, on_miss: Callable[..., tuple[Any, Any]]) -> Any:
    """Return a function that is keyed, in C++, as `jitted` is.

    For a new key it calls `on_miss`, which gives the result and an executable's `shortcut`, or None. Calls
    whose key has a shortcut then skip Python.
    """
    numbers, names = static_arguments(jitted)
    keys, registry = pxla.JitGlobalCppCacheKeys(), tree_util.dispatch_registry

    def cache_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        return *on_miss(*args, **kwargs), False

    return _jax.pjit(jitted.__name__, None, cache_miss, numbers, names, keys, registry, pxla.cc_shard_arg)


def settings_key() -> Hashable:
    """Return all the settings and `with` blocks for which `jax.jit` would trace or compile again."""
    key: Hashable = config.trace_context()
    return key


def is_transforming() -> bool:
    """Whether this thread is inside a transformation, such as `jit`, `grad` or `vmap`."""
    return not core.trace_state_clean()


def is_committed(leaf: Any) -> bool:
    return bool(getattr(leaf, "_committed", False))


def placement_key(array: Any, stacked_dims: int) -> tuple[Hashable, Hashable]:
    """Return a committed array's devices, and all that tells it from a plain copy on each of them.

    The latter leaves out its first `stacked_dims`, and a spec's last Nones.
    """
    return _placement_key(array.sharding, array.aval, getattr(array, "_pjrt_layout", None), stacked_dims)


@functools.lru_cache(maxsize=4096)
def _placement_key(
    sharding: Any, aval: Any, native_layout: Any, stacked_dims: int
) -> tuple[Hashable, Hashable]:
    traits: list[Hashable] = []
    if sharding.memory_kind != next(iter(sharding.addressable_devices)).default_memory().kind:
        traits.append(sharding.memory_kind)
    if native_layout and not pxla.is_default_layout(Layout.from_pjrt_layout(native_layout), sharding, aval):
        traits.append(native_layout)
    if not isinstance(sharding, jax.NamedSharding):
        return sharding, tuple(traits)
    spec = sharding.spec
    traits += [(dim - stacked_dims, axes) for dim, axes in enumerate(spec._partitions) if axes]
    if spec.unreduced or spec.reduced:
        traits.append((spec.unreduced, spec.reduced))
    return sharding.mesh, tuple(traits)


def clear_with_jax(cache: Any) -> None:
    """Have `jax.clear_caches` call the object's `cache_clear`. JAX holds it weakly."""
    util.register_cache(cache, "hlopass.jax.jit")


class JaxLowering:
    """A `jax.stages.Lowered`, as its module and all else that JAX needs to compile and to call that."""

    def __init__(self, lowered: Any) -> None:
        self._lowered, self._computation = lowered, lowered._lowering
        self._settings = self._computation.compile_args
        self.platform: str = self._computation._platforms[0]
        self.device_count: int = self._settings["num_devices"]
        self.options: Mapping[str, Any] = dict(self._computation._compiler_options_kvs)
        self.constants: Sequence[Any] = self._computation.const_args
        """The large arrays that the function closes over. A call passes them before its own leaves."""
        self.kept: Sequence[int] = sorted(self._settings["kept_var_idx"])
        """Which of those constants and leaves the module takes."""
        self.tokens = len(self._settings["ordered_effects"])
        """The module takes and returns this many tokens first."""

    def can_stack(self, inputs: Groups, outputs: Groups) -> bool:
        """Whether JAX could describe these stacks. It finds tokens and mutable arrays by their numbers."""
        stacks = [
            (self._described(side), group)
            for side, groups in (("in", inputs), ("out", outputs))
            for group in groups
            if isinstance(group, tuple)
        ]
        if stacks and (self.tokens or self._settings["mut"]):
            return False
        return all(
            avals[layer] == avals[group[0]]
            and avals[layer].dtype != jax.dtypes.float0
            and _is_stackable(shardings[layer])
            and layouts[layer] is None
            for (avals, shardings, layouts), group in stacks
            for layer in group
        )

    def with_module(self, bytecode: bytes, options: Mapping[str, Any]) -> Any:
        """Return a `Lowered` for another module, with these compiler options in place of its own."""
        lowered, computation = copy.copy(self._lowered), copy.copy(self._computation)
        computation._hlo = ir.Module.parse(bytecode, computation._hlo.context)
        computation._compiler_options_kvs = tuple(options.items())
        vars(computation).update(_executable=None, _hlopass_copies={})
        lowered._lowering = computation
        return lowered

    def compile(self, lowered: Any, inputs: Groups, outputs: Groups) -> BareExecutable:
        """Compile what `with_module` gave. The executable takes only the arrays that `inputs` lists."""
        settings = {**self._settings, "kept_var_idx": frozenset(range(len(inputs))), "all_args_info": None}
        if any(isinstance(group, tuple) for group in (*inputs, *outputs)):
            for side, groups in (("in", inputs), ("out", outputs)):
                for name, old, stacked in zip(_names(side), self._described(side), _STACKERS):
                    settings[name] = tuple(
                        old[group] if isinstance(group, int) else stacked(old[group[0]], len(group))
                        for group in groups
                    )
        lowered._lowering.compile_args = settings
        return BareExecutable(lowered._lowering.compile())

    def _described(self, side: str) -> list[Any]:
        return [self._settings[name] for name in _names(side)]


class BareExecutable:
    """An executable that is called as `jax.jit` calls its own, with no check of types or shardings."""

    def __init__(self, executable: Any) -> None:
        self._executable = executable
        self.call: Callable[..., Sequence[Any]] = executable.unsafe_call

    def shortcut(self, leaves: Sequence[Any], kept: Sequence[int], result: Any) -> Any:
        """Return what lets a `native_dispatcher` repeat a call. The executable takes the `kept` leaves."""
        if self._executable.unsafe_call.mut:
            return None
        results, tree = jax.tree.flatten(result)
        unused = {
            "consts_for_constvars": (),
            "abstracted_axes": None,
            "pgle_profiler": None,
            "const_args": (),
        }
        known = inspect.signature(pjit._get_fastpath_data).parameters
        options = {name: value for name, value in unused.items() if name in known}
        found = pjit._get_fastpath_data(self._executable, tree, leaves, results, (), **options)
        return found and found._replace(kept_var_bitvec=np.isin(range(len(leaves)), kept).tolist())

    def has_room(self) -> bool:
        """Whether each device that reports its memory has enough free for the temporaries and new results."""
        needs = self._executable.memory_analysis()
        needed = needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
        reports = (device.memory_stats() or {} for device in self._executable.xla_executable.local_devices())
        return all(
            report["bytes_limit"] - report["bytes_in_use"] >= needed
            for report in reports
            if "bytes_limit" in report
        )


def _names(side: str) -> tuple[str, str, str]:
    return f"global_{side}_avals", f"{side}_shardings", f"{side}_layouts"


def _is_stackable(sharding: Any) -> bool:
    return (
        isinstance(sharding, jax.NamedSharding | sharding_impls.UnspecifiedValue) or sharding.num_devices == 1
    )


def _stacked_type(layer: Any, count: int) -> Any:
    return layer.update(shape=(count, *layer.shape), sharding=_stacked_sharding(layer.sharding, count))


def _stacked_sharding(layer: Any, _: int) -> Any:
    if not isinstance(layer, jax.NamedSharding):
        return layer
    return layer.update(spec=layer.spec.update(partitions=(None, *layer.spec._partitions)))


_STACKERS: Sequence[Callable[[Any, int], Any]] = (_stacked_type, _stacked_sharding, lambda layout, _: layout)


def register_stand_in(kind: type, real: Callable[[Any], Any]) -> None:
    """Have JAX take instances of `kind` as arrays. It calls `real` for the array once it needs the value."""
    core.pytype_aval_mappings[kind] = lambda stand_in: stand_in.aval
    pxla.shard_arg_handlers[kind] = lambda given, *rest: pxla.shard_arg_handlers[type(real(given[0]))](
        list(map(real, given)), *rest
    )
    mlir.register_constant_handler(
        kind,
        lambda own, *rest, **named: mlir.get_constant_handler(type(real(own)))(real(own), *rest, **named),
    )
    if hasattr(dtypes, "register_canonicalize_value_handler"):
        dtypes.register_canonicalize_value_handler(kind, real)
    else:
        dtypes.canonicalize_value_handlers[kind] = real


def row_type(stack: Any) -> Any:
    """Return the type of one row of an array."""
    whole = jax.typeof(stack)
    return whole.update(
        shape=whole.shape[1:], sharding=whole.sharding.update(spec=jax.P(*whole.sharding.spec[1:]))
    )
