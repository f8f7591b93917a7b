"""Compiles a Shardy module for v5e:2x4 without hlopass: plainly, or through JAX's persistent cache."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.experimental import topologies
from jaxlib import xla_client
from jaxlib.mlir import ir

devices = np.array(topologies.get_topology_desc("v5e:2x4", "tpu").devices)
options = compiler.get_compile_options(1, devices.size, devices[None])
options.executable_build_options.use_shardy_partitioner = True
options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
client, device_list = devices[0].client, xla_client.DeviceList(tuple(devices))
with mlir.make_ir_context():
    module = ir.Module.parse(Path(sys.argv[1]).read_text())
    if sys.argv[2:]:
        jax.config.update("jax_compilation_cache_dir", sys.argv[2])
        compiler.compile_or_get_cached(client, module, devices, options, [], device_list)
        print(len(list(Path(sys.argv[2]).glob("*-cache"))))
    else:
        client.compile(module, device_list, options)
