"""A module as a JAX primitive, so that it can be called eagerly or inside `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hlopass._errors import HlopassError
from hlopass.annotations._normalizing import normalize, relocate
from hlopass.annotations._survey import Style, Survey
from hlopass.dialects import func
from hlopass.ir import Module
from hlopass.ir._call_graph import import_function
from hlopass.ir._reading import parse_into
from hlopass.ir._types import dtype_of, shape_of
from hlopass.jax import _compat
from hlopass.splicing._splicer import make_internal


@dataclass(frozen=True, eq=False)
class _Program:
    module: Module
    device_count: int


def as_function(module: Module) -> Any:
    main = module.main
    if module.find("stablehlo.send", "stablehlo.recv"):
        raise main.error("a module that talks to its host cannot be called from JAX")
    program = _Program(module.copy(), Survey(module).device_count)
    expected = [(shape_of(type), dtype_of(type)) for type in main.type.inputs]
    names = [f"{port} ({port.name})" if port.name else str(port) for port in main.inputs]

    def call(*arrays: Any) -> Any:
        if len(arrays) != len(expected):
            raise HlopassError(f"the module takes {len(expected)} arguments, not {len(arrays)}")
        is_key = [jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) for array in arrays]
        plain = [jax.random.key_data(array) if key else array for array, key in zip(arrays, is_key)]
        for name, array, (shape, dtype) in zip(names, plain, expected):
            if (array.shape, array.dtype) != (shape, dtype):
                hint = ["64-bit arrays need jax_enable_x64"] if dtype.itemsize == 8 else []
                raise HlopassError(
                    f"{name} must be {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}", None, hint
                )
        results = _CALL.bind(*_on_devices(plain, program.device_count), program=program)
        return results[0] if len(results) == 1 else tuple(results)

    return jax.jit(call)


def _on_devices(arrays: Sequence[Any], count: int) -> Sequence[Any]:
    """A constraint that leaves everything open, only to make the enclosing jit span the module's devices."""
    if (
        count == 1
        or not arrays
        or jax.sharding.get_abstract_mesh().size == count
        or jax.typeof(arrays[0]).sharding.mesh.size == count
    ):
        return arrays
    if len(jax.devices()) < count:
        raise HlopassError(f"the module is for {count} devices, but JAX has {len(jax.devices())}")
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("devices",))
    open_spec = jax.sharding.PartitionSpec(*[jax.sharding.PartitionSpec.UNCONSTRAINED] * arrays[0].ndim)
    return [
        jax.lax.with_sharding_constraint(arrays[0], jax.sharding.NamedSharding(mesh, open_spec)),
        *arrays[1:],
    ]


def _result_shapes(*_: Any, program: _Program) -> list[Any]:
    return [jax.core.ShapedArray(shape_of(type), dtype_of(type)) for type in program.module.main.type.results]


def _lower(context: Any, *operands: Any, program: _Program) -> Any:
    devices = getattr(context.module_context.axis_context, "num_devices", None)
    if program.device_count not in (1, devices):
        raise HlopassError(
            f"the module is for {program.device_count} devices, but this jit is for {devices or 'one shard'}"
        )
    host = Module(context.module_context.module)
    callee = parse_into(host.context, program.module._native_bytecode(), program.module.source)
    if _compat.uses_shardy():
        relocate(callee, None, None)
    else:
        normalize(callee, Style.GSPMD)
    make_internal(callee.main)
    names = host._symbol_names()
    existing = {function.symbol for function in host.functions}
    function = import_function(callee.main, host, "hlopass_module", names)
    for added in host.functions:
        if added.symbol not in existing:
            context.module_context.symbol_table.insert(added.raw)
    return func.CallOp(function.type.results, function.symbol, list(operands)).results


_CALL = Primitive("hlopass_module")
_CALL.multiple_results = True
_CALL.def_abstract_eval(_result_shapes)
_CALL.def_impl(lambda *arrays, program: jax.jit(functools.partial(_CALL.bind, program=program))(*arrays))
mlir.register_lowering(_CALL, _lower)
