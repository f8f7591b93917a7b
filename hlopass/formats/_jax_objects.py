"""The module inside a `jax.stages.Lowered` or a `jax.export.Exported`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlopass.compat import mlir
from hlopass.formats._mlir import read_bytecode
from hlopass.ir import CallingConvention, Function, Module


def is_jax_program(value: object) -> bool:
    """Whether the value is a `Lowered` or an `Exported`. It cannot be unless jax is imported already."""
    classes = (("jax.stages", "Lowered"), ("jax.export", "Exported"))
    return any(isinstance(value, getattr(sys.modules.get(home), name, ())) for home, name in classes)


def read_jax_program(context: ir.Context, program: Any, source: str | None) -> Module:
    if hasattr(program, "mlir_module_serialized"):
        data, name = program.mlir_module_serialized, program.fun_name
        kept, platforms = program.module_kept_var_idx, program.platforms
        constants = []
    else:
        data, name = mlir.module_of(program)
        kept, platforms = mlir.kept_arguments_and_platforms(program)
        constants = mlir.hoisted_constants(program)
    module = read_bytecode(context, data, source or name)
    if constants:
        _embed(constants, module.main)
    CallingConvention(program.in_tree.num_leaves, tuple(kept), tuple(platforms)).record(module)
    return module


def _embed(constants: Sequence[Any], main: Function) -> None:
    """Make constants of the arguments by which JAX passes closed-over arrays, since no caller has those."""
    ports = [port for port in main.inputs if port.attributes.get("jax.const")]
    for port, array in zip(ports, constants, strict=True):
        port.value.replace_uses_with(main.first_op.insert_constant(np.asarray(array, port.value.dtype)))
    main.drop_inputs(*(port.index for port in ports))
