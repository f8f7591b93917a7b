"""The private names of jax and jaxlib that compiling and running need, and their differences by version."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import (
    compiler,
    config,
    dispatch,
    distributed,
    hardware_utils,
    sharding_impls,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import mlir, pxla
from jax.experimental.layout import Format, Layout
from jax.extend.backend import get_compile_options
from jaxlib import _jax, xla_client
from jaxlib.mlir import ir

from hlopass.compat import tracing
from hlopass.compat.mlir import load_rare_dialects
from hlopass.errors import HlopassError

XlaError = jax.errors.JaxRuntimeError


def has_tpu() -> bool:
    """Whether the PCI bus has a TPU. Opening its backend without one would ask a cloud metadata server."""
    return bool(hardware_utils.num_available_tpu_chips_and_device_id()[0])


def open_devices(platform: str) -> list[jax.Device]:
    """Return a platform's devices. JAX opens all backends, so with no TPU that one is set aside."""
    factories = xla_bridge._backend_factories
    is_in_vain = "tpu" in factories and not xla_bridge.backends_are_initialized() and not has_tpu()
    set_aside = {"tpu": factories.pop("tpu")} if is_in_vain else {}
    try:
        return list(jax.devices(platform))
    finally:
        factories.update(set_aside)


@cache
def private_cpu_devices(count: int) -> list[jax.Device]:
    return list(xla_client.make_cpu_client(num_devices=count).devices())


class Options(NamedTuple):
    """What `jax.jit` would tell the compiler about a program."""

    shardy: bool
    overrides: Mapping[str, Any]
    free_arguments: Sequence[bool]
    """For each argument, whether the compiler may choose its sharding."""
    free_results: Sequence[bool]


def _compile_options(devices: Sequence[jax.Device], wanted: Options) -> Any:
    assignment = np.array([[device.id for device in devices]])
    overrides = {name: _option_value(name, value) for name, value in wanted.overrides.items()}
    options = get_compile_options(
        1, len(devices), assignment, env_options_overrides=overrides, detailed_logging=False
    )
    options.parameter_is_tupled_arguments = dispatch.should_tuple_args(
        len(wanted.free_arguments), devices[0].platform
    )
    build = options.executable_build_options
    build.use_shardy_partitioner = wanted.shardy
    build.allow_spmd_sharding_propagation_to_parameters = list(wanted.free_arguments)
    build.allow_spmd_sharding_propagation_to_output = list(wanted.free_results)
    return options


def _option_value(name: str, value: Any) -> Any:
    """Return an option's value for XLA. An effort level is an enum, which users spell as JAX does."""
    if name in ("exec_time_optimization_effort", "memory_fitting_effort") and isinstance(value, str | bool):
        raise HlopassError(f"the option {name} must be a number, not '{value}'")
    if name not in ("optimization_level", "memory_fitting_level"):
        return value
    levels = getattr(config, "EffortLevel", None) or compiler.CompilerEffortLevel
    try:
        return levels(value.upper() if isinstance(value, str) else value).value
    except ValueError:
        raise HlopassError(f"the option {name} must be O0, O1, O2 or O3, not '{value}'") from None


def _register_library_calls(devices: Sequence[jax.Device]) -> None:
    if devices[0].platform == "cpu":
        tracing.initialize_lapack()


def compile_bytecode(bytecode: bytes, devices: Sequence[jax.Device], wanted: Options, *, load: bool) -> Any:
    _register_library_calls(devices)
    client = devices[0].client
    compile = client.compile_and_load if load else client.compile
    options = _compile_options(devices, wanted)
    with mlir.make_ir_context():
        module = bytecode if jax.__version_info__ < (0, 7, 2) else _parsed(bytecode)
        return compile(module, xla_client.DeviceList(tuple(devices)), options)


def _parsed(bytecode: bytes) -> ir.Module:
    if b"quant" in bytecode:
        load_rare_dialects(ir.Context.current)
    return ir.Module.parse(bytecode)


def serialize(executable: Any, devices: Sequence[jax.Device], *, is_loaded: bool) -> bytes:
    return bytes(devices[0].client.serialize_executable(executable) if is_loaded else executable.serialize())


def deserialize(data: bytes, devices: Sequence[jax.Device], wanted: Options) -> Any:
    _register_library_calls(devices)
    options = _compile_options(devices, wanted)
    return devices[0].client.deserialize_executable(data, xla_client.DeviceList(tuple(devices)), options)


def result_memory_kinds(loaded: Any, count: int) -> list[str]:
    try:
        return list(loaded.get_output_memory_kinds()[0])
    except XlaError:  # On a CPU, older jaxlibs leave every result in the default memory.
        return [loaded.local_devices()[0].default_memory().kind] * count


def sharding_texts(protos: Sequence[Any] | None) -> list[str]:
    return [str(xla_client.HloSharding.from_proto(proto)) for proto in protos or ()]


def single_device_sharding(device: jax.Device, memory_kind: str) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device, memory_kind=memory_kind)


def gspmd_sharding(devices: Sequence[jax.Device], text: str, memory_kind: str | None) -> Any:
    sharding = xla_client.HloSharding.from_string(text)
    return sharding_impls.GSPMDSharding(tuple(devices), sharding, memory_kind=memory_kind)


def with_shards_reordered(array: jax.Array, sharding: jax.sharding.Sharding) -> Any:
    """Return the same buffers on the same devices, listed in another order."""
    if jax.__version_info__ < (0, 10):  # Its reorder_shards gives the shards wrong shapes.
        aval = jax.core.ShapedArray(array.shape, array.dtype)
        return xla_client.ArrayImpl(aval, sharding, array._arrays, committed=True)
    return xla_client.reorder_shards(array, sharding, xla_client.ArrayCopySemantics.REUSE_INPUT)


def result_handler(shape: Sequence[int], dtype: Any, sharding: jax.sharding.Sharding) -> Callable[..., Any]:
    # Where the checks exist, they fail on arrays that are not yet taken apart.
    unchecked = {"_skip_checks": True} if "_skip_checks" in xla_client.array_result_handler.__doc__ else {}
    aval = jax.core.ShapedArray(tuple(shape), dtype)
    handler: Callable[..., Any] = xla_client.array_result_handler(aval, sharding, committed=True, **unchecked)
    return handler


def sender(shape: Sequence[int], dtype: Any, sharding: jax.sharding.Sharding) -> Callable[[Any], Any]:
    """Return what sends this process's shards of such a NumPy array. JAX's way finds them at each call."""
    aval = jax.core.ShapedArray(tuple(shape), dtype)
    places = sharding.addressable_devices_indices_map(aval.shape)
    devices, indices = list(places), list(places.values())
    return lambda array: pxla.batched_device_put(
        aval, sharding, [array[*index, ...] for index in indices], devices
    )


layout_of = operator.attrgetter("_pjrt_layout")


def native_dispatcher(
    loaded: Any, call: Callable[[Sequence[Any]], tuple[list[Any], bool]]
) -> Callable[..., list[Any]]:
    """Return a function of arrays that goes through JAX's own native dispatch, as a `jax.jit` does.

    `call` gives the results, and whether the executable took the arrays as they were and gave just those
    results. Later arrays of the same types, shardings and layouts then skip Python.
    """

    def on_miss(*arrays: Any) -> tuple[list[Any], Any, bool]:
        results, is_direct = call(arrays)
        if not is_direct:
            return results, None, False
        shortcut = pxla.MeshExecutableFastpathData(
            xla_executable=loaded,
            out_pytree_def=tree_util.dispatch_registry.flatten(results)[1],
            in_shardings=[key_data(array).sharding for array in arrays],
            out_shardings=[result.sharding for result in results],
            out_avals=[result.aval for result in results],
            out_committed=[True] * len(results),
            kept_var_bitvec=[True] * len(arrays),
            in_device_local_layouts=[None] * len(arrays),
            const_args=[],
        )
        return results, shortcut, False

    keys = pxla.JitGlobalCppCacheKeys()
    dispatcher: Callable[..., list[Any]] = _jax.pjit(
        "hlopass", None, on_miss, [], [], keys, tree_util.dispatch_registry, pxla.cc_shard_arg
    )
    return dispatcher


def with_layout(array: jax.Array, pjrt_layout: Any) -> Any:
    if (own := layout_of(array)) == pjrt_layout:
        return array
    actual, wanted = map(Layout.from_pjrt_layout, (own, pjrt_layout))
    if (actual.major_to_minor, actual.tiling) == (wanted.major_to_minor, wanted.tiling):
        return array
    return jax.device_put(array, Format(wanted, array.sharding))


def parts_by_device(array: jax.Array) -> dict[int, Any]:
    return {part.devices().pop().id: part for part in array._arrays}


def key_data(array: Any) -> Any:
    """Return a typed PRNG key's data, or any other array itself. JAX's own way dispatches a computation."""
    return getattr(array, "_base_array", array)


def replicated(array: jax.Array) -> Any:
    everywhere = gspmd_sharding(array.sharding._device_assignment, "{replicated}", None)
    return jax.jit(_identity, out_shardings=everywhere)(array)


def _identity(array: Any) -> Any:
    return array


def sharding_of(array: jax.Array) -> Any:
    """Return an array's sharding. From jax 0.12, `array.sharding` refuses one of partial sums."""
    return array._sharding


def wait_at_barrier(name: str, seconds: int) -> None:
    distributed.global_state.client.wait_at_barrier(name, 1000 * seconds)
