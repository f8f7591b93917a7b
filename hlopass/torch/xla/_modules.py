"""A module as a node of a live torch_xla graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
from torch_xla import runtime

from hlopass.analysis import Survey
from hlopass.compat import mlir, pytorch, torch_xla_tensors
from hlopass.errors import HlopassError
from hlopass.ir import (
    Module,
    dtype_of,
    leaf_types,
    reporting_diagnostics,
    require_module,
    shape_of,
    tensor_type,
)
from hlopass.sharding import Style
from hlopass.torch.tracing import ResultTypes, numpy_dtype, torch_dtype, without_gradient
from hlopass.transforms.shardings import move_port_shardings_inside, normalize_shardings
from hlopass.transforms.splicing import make_internal


class LiveComputation:
    """The module as HLO with GSPMD shardings, which is all that a live graph takes."""

    def __init__(self, module: Module) -> None:
        module = module.copy()
        _require_devices(module, Survey(module).device_count)
        normalize_shardings(module, Style.GSPMD)
        move_port_shardings_inside(module)
        main = module.main
        make_internal(main)
        main.attributes["sym_name"] = "main"
        self._dtypes = [torch_dtype(dtype_of(type)) for type in leaf_types(main.type.results)]
        taken = (torch_dtype(dtype_of(type)) for type in main.type.inputs)
        torch_xla_tensors.require_exact_dtypes([*self._dtypes, *taken] if main.inputs else None)
        if not main.inputs:
            main.add_inputs([tensor_type((), "float32", module.context)])
        module.run_native_passes("strip-debuginfo")
        with reporting_diagnostics(module.context, module.source, "cannot convert to HLO: "):
            proto = mlir.bytecode_to_hlo_proto(module._native_bytecode(), return_tuple=True)
        self._computation = torch_xla_tensors.computation_from_proto("hlopass", proto)

    def __call__(self, tensors: list[torch.Tensor]) -> list[Any]:
        if not self._dtypes:
            return []
        return torch_xla_tensors.call_computation(
            self._computation, tensors or [spare_operand()], self._dtypes
        )


def xla_tensor(value: Any, label: str) -> torch.Tensor:
    tensor = pytorch.plain_tensor(value)
    if not isinstance(tensor, torch.Tensor) or not tensor.is_xla:
        found = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise HlopassError(f"{label} must be a tensor on the xla device, and is {found}")
    return tensor


def spare_operand() -> torch.Tensor:
    """Return an operand for an op that has none, since torch_xla takes the device from the first."""
    return torch.zeros((), dtype=torch.float32, device=torch_xla.device())


def live_platform() -> str:
    return str(runtime.device_type()).lower()


def live_site(name: str, operands: Sequence[torch.Tensor], types: ResultTypes, config: str) -> list[Any]:
    """Add a call site to a live graph, for the user to export by torch_xla's own means."""
    return torch_xla_tensors.custom_call(name, operands, types, config, is_tagged=False)


def _require_devices(module: Module, count: int) -> None:
    available = runtime.global_runtime_device_count() if runtime.is_spmd() else 1
    if count not in (1, available):
        hint = [] if runtime.is_spmd() else ["torch_xla.runtime.use_spmd() lets one graph span all devices"]
        raise module.error(f"this is for {count} devices, but torch_xla's graphs span {available}", *hint)


def as_function(module: Module) -> Callable[..., Any]:
    require_module(module)
    if module.nested_modules:
        raise module.error("the module's kernels are not spliced in yet", "run the bridge pipeline first")
    computation = LiveComputation(module)
    expected = [
        (f"{port} ({port.name})" if port.name else str(port), shape_of(port.type), dtype_of(port.type))
        for port in module.main.inputs
    ]

    def call(*tensors: torch.Tensor) -> Any:
        if len(tensors) != len(expected):
            raise HlopassError(f"the module takes {len(expected)} arguments, not {len(tensors)}")
        plain = [xla_tensor(tensor, label) for tensor, (label, *_) in zip(tensors, expected)]
        for tensor, (label, shape, dtype) in zip(plain, expected):
            if (tuple(tensor.shape), given := numpy_dtype(tensor.dtype)) != (shape, dtype):
                raise HlopassError(f"{label} must be {dtype}{list(shape)}, not {given}{list(tensor.shape)}")
        results = without_gradient("a module", computation, plain)
        return results[0] if len(results) == 1 else tuple(results)

    return call
