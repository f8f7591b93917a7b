"""Runs a module's text with jaxlib alone, so that no fault in hlopass's compiler or runtime can hide one in a pass."""

import jax
import numpy as np
from jax._src import sharding_impls
from jax._src.interpreters import mlir
from jax.extend.backend import get_compile_options
from jaxlib import xla_client
from jaxlib.mlir import ir


def run_with_jaxlib(text, arrays, device_count=1):
    devices = tuple(jax.devices()[:device_count])
    options = get_compile_options(1, device_count, np.array([[each.id for each in devices]]))
    options.executable_build_options.use_shardy_partitioner = "mhlo.sharding" not in text
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        shapes = [tuple(type.shape) for type in ir.SymbolTable(module.operation)["main"].type.results]
        source = text if jax.__version_info__ < (0, 7, 2) else module
        executable = devices[0].client.compile_and_load(source, xla_client.DeviceList(devices), options)

    def shardings(protos, count):
        found = map(xla_client.HloSharding.from_proto, protos) if device_count > 1 else ()
        return [sharding_impls.GSPMDSharding(devices, each) for each in found] or [
            sharding_impls.GSPMDSharding.get_replicated(devices)
        ] * count

    placed = [
        jax.make_array_from_callback(array.shape, sharding, lambda index, array=array: array[index])
        for array, sharding in zip(arrays, shardings(executable.get_parameter_shardings() or (), len(arrays)))
    ]
    parts = executable.execute_sharded(placed).disassemble_into_single_device_arrays()
    return list(map(_whole, parts, shapes, shardings(executable.get_output_shardings() or (), len(shapes))))


def _whole(parts, shape, sharding):
    """Devices that hold the same slice must agree on it."""
    whole = np.empty(shape, parts[0].dtype)
    places = list(sharding.devices_indices_map(shape).values())
    for part, place in zip(parts, places):
        whole[place] = part
    for part, place in zip(parts, places):
        np.testing.assert_allclose(part, whole[place], rtol=1e-5)
    return whole
