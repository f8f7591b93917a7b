"""A kernel that is already StableHLO: a file, a `jax.export`, or a module nested in the host."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlopass.errors import HlopassError, suggestion
from hlopass.ir import (
    Array,
    CallingConvention,
    Function,
    Module,
    Port,
    describe_types,
    is_instance_of,
    refine_shapes,
)
from hlopass.pipeline import KernelRequest
from hlopass.transforms._branches import fold_branches

STATIC = "hlopass.static"


@dataclass
class ModuleKernel:
    module: Module
    description: str
    platform: str = "tpu"
    is_traced: bool = False

    def instantiate(self, request: KernelRequest) -> Module:
        kernel = self.module.copy_into(request.context)
        kernel.attributes.discard("mhlo.input_output_alias")  # Donation means nothing to a callee.
        main = kernel.main
        if not main.has_body:
            raise main.error(f"@{main.symbol} has no body")
        constants = self._constants(main, request)
        ports = [port for port in main.inputs if port.index not in constants]
        kept = self._kept_operands(ports, request)
        for index, array in constants.items():
            main.inputs[index].value.replace_uses_with(main.first_op.insert_constant(array))
        if constants:
            main.keep_inputs([port.index for port in ports])
            fold_branches(kernel)
        refine_shapes(kernel, [request.operands[index] for index in kept])
        if len(kept) < len(request.operands):
            _restore_unused_arguments(kernel.main, kept, request)
        return kernel

    def _constants(self, main: Function, request: KernelRequest) -> dict[int, Array]:
        statics = {port: port.attributes[STATIC] for port in main.inputs if STATIC in port.attributes}
        for port, name in statics.items():
            if not isinstance(name, str):
                raise port.error(f"{STATIC} must be a string, the static argument's name")
        names = set(statics.values())
        for name in sorted(request.statics.keys() - names):
            raise self._mismatch(f"has no static argument '{name}'{suggestion(name, names)}", main)
        for name in sorted(names - request.statics.keys()):
            raise self._mismatch(
                f"needs the static argument '{name}', which this call site does not give", main
            )
        constants = {port.index: self._array(request.statics[name], port) for port, name in statics.items()}
        convention = CallingConvention.of(self.module)
        if convention.platforms and (index := convention.platform_port(main)):
            constants[index.index] = np.array(convention.platform_index(self.platform), index.value.dtype)
        return constants

    def _array(self, value: Any, port: Port) -> Array:
        """Return a static in the port's type. An integer may become a float; refuse any loss but rounding."""
        dtype = port.value.dtype
        accepted = "b" if dtype == np.bool_ else "iu" if "int" in dtype.name else "iuf"
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            given = np.array(value)
            with np.errstate(all="ignore"):
                array = given.astype(dtype)
            is_kept = array == given
            if "f" in accepted:
                is_kept = (np.isinf(array) == np.isinf(given)) & (np.isnan(array) == np.isnan(given))
            is_of_kind = given.dtype.kind in accepted or not given.size
            if is_of_kind and given.shape == port.value.shape and is_kept.all():
                return array
        problem = (
            f"takes the static '{port.attributes[STATIC]}' as a {port.type}, which cannot hold {value!r}"
        )
        raise self._mismatch(problem, port.function)

    def _kept_operands(self, ports: list[Port], request: KernelRequest) -> list[int]:
        """Return the numbers of the operands that the entry takes. `jax.export` drops those it ignores."""
        convention, given = CallingConvention.of(self.module), request.operands
        count = convention.argument_count or len(ports)
        kept = list(convention.kept_arguments if convention.argument_count else range(count))
        counts_agree = (count, len(kept)) == (len(given), len(ports))
        if counts_agree and all(is_instance_of(given[index], port.type) for index, port in zip(kept, ports)):
            return kept
        takes = describe_types(port.type for port in ports)
        among = f" of {count} operands" if count != len(ports) else ""
        raise HlopassError(f"takes {takes}{among}, but this call site passes {describe_types(given)}")

    def _mismatch(self, problem: str, main: Function) -> HlopassError:
        parameters = (
            f"{port.attributes[STATIC]}: {port.type}" if STATIC in port.attributes else str(port.type)
            for port in main.inputs
        )
        return HlopassError(problem, notes=[f"the kernel takes ({', '.join(parameters)})"])


def _restore_unused_arguments(main: Function, kept: list[int], request: KernelRequest) -> None:
    unused = [index for index in range(len(request.operands)) if index not in kept]
    main.add_inputs([request.operands[index] for index in unused])
    main.keep_inputs([[*kept, *unused].index(index) for index in range(len(request.operands))])
