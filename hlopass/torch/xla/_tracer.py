"""Builds the graph with torch_xla, for a function that uses its tensors or its API."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch_xla
from torch_xla import runtime
from torch_xla.core import xla_model

from hlopass.compat import pytorch, torch_tracing, torch_xla_tensors, torch_xla_tracing
from hlopass.errors import HlopassError
from hlopass.formats import parse
from hlopass.ir import Module
from hlopass.torch.state import map_tensors
from hlopass.torch.tracing import ResultTypes, Tracer, needed_value, outer_weight, remedy_for
from hlopass.torch.xla._live_tensors import protecting_live_tensors
from hlopass.torch.xla._modules import spare_operand, xla_tensor
from hlopass.torch.xla._signature import STAND_IN, described, restart_sequence, take_stand_ins
from hlopass.torch.xla._source_locations import ScopingMode
from hlopass.torch.xla._workarounds import DRAWS, decomposing, draw_on_the_cpu, keep_float32_precision, mended

_ASSIGNMENTS = {
    f"__{name}__" for name in ("setitem", "set", "iadd", "isub", "imul", "itruediv", "ior", "iand")
}
_DEVICE = "a tensor on the CPU cannot take traced values; create it with the device of an input"
_FALLBACK = "torch_xla computes it on the CPU; write it with other ops, or in JAX with call_jax"


def require_free_tpu() -> None:
    if runtime.device_type() == "TPU" and torch_xla_tensors.has_started():
        raise HlopassError(
            "torch_xla already holds the TPU", notes=["keep the model and the data on the CPU"]
        )


class XlaTracer(Tracer):
    device = "xla"

    def __init__(self, call_jax: Callable[..., Any], *, keeps_numbers: bool = False) -> None:
        """`call_jax` takes the place of torch_xla's own.

        With `keeps_numbers`, the module takes what torch_xla would bake in, and its values are in `numbers`.
        """
        torch_xla_tensors.require_exact_dtypes()
        _keep_off_the_tpu()
        self._call_jax, self._first_seed = call_jax, 0
        self._keeps_numbers, self._failed_call = keeps_numbers, ""
        self.numbers: list[Any] = []
        self._inputs: list[Any] = []
        self._scoping = ScopingMode(self._noting_failure)
        self._moved: dict[int, tuple[Any, int, Any]] = {}
        self._spare, self._fallbacks = spare_operand(), torch_xla_tracing.fallback_counts()

    @contextmanager
    def session(self, inputs: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
        with protecting_live_tensors(inputs, optimizers), torch_xla_tensors.keeping_scopes():
            try:
                yield
            finally:
                self.forget_temporaries()

    def forget_temporaries(self) -> None:
        self._scoping.losses, self._moved = [], {}

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        [made] = self.custom_call(STAND_IN, [], [(tensor.shape, tensor.dtype)], str(len(self._inputs)))
        self._inputs.append(described(tensor))
        return made

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_xla)

    def has_read(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._moved

    def is_loss(self, tensor: torch.Tensor) -> bool:
        return any(tensor is loss for loss in self._scoping.losses)

    @contextmanager
    def running(self, module_paths: Mapping[int, str]) -> Iterator[None]:
        def is_activation(tensor: torch.Tensor) -> bool:
            """Whether it goes behind the barrier. A mask does not, so that a pass can still prove it."""
            return bool(torch.is_tensor(tensor) and tensor.is_xla and tensor.is_floating_point())

        def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Repeat a checkpoint behind a barrier, which also takes the gradients that have just arrived."""
            # The barrier works in place, and the forward pass must keep its tensors as they were.
            args, kwargs = pytorch.pytree.tree_map_only(is_activation, torch.clone, (args, kwargs))
            leaves = pytorch.pytree.tree_leaves((args, kwargs, self._scoping.gradients))
            if held := {id(leaf): leaf for leaf in leaves if is_activation(leaf)}:
                xla_model.optimization_barrier_(list(held.values()))
            with self._scoping:  # The backward pass runs outside every function mode.
                return function(*args, **kwargs)

        self._first_seed = restart_sequence()
        with (
            self._scoping.recording(module_paths),
            torch_tracing.autocasting_on(self.device),
            torch_tracing.recomputing_through(recompute),
            torch_xla_tracing.exposing_the_generator(),
            torch_xla_tracing.kernels_for_a_tpu(self._call_jax),
            decomposing(),
            self._scoping,
        ):
            yield

    def _noting_failure(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make one of the function's calls into PyTorch, and keep its name for `refusal` if it raises."""
        name = getattr(function, "__name__", "")
        try:
            returned = self._call(name, function, args, kwargs)
        except Exception:
            self._failed_call = name
            raise
        if name in DRAWS and not self._keeps_numbers and torch.is_tensor(returned) and returned.is_cpu:
            raise draw_on_the_cpu()
        return returned

    def _call(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        are_traced = set[bool]()
        map_tensors(lambda tensor: are_traced.add(tensor.is_xla), (args, kwargs))
        if len(are_traced) > 1:
            kept = args[0] if _changes_its_operand(name) else kwargs.get("out")
            args, kwargs = map_tensors(
                lambda tensor: tensor if tensor is kept else self._on_device(tensor), (args, kwargs)
            )
        if True in are_traced and args and (mend := mended(name, function, self._call_jax)):
            return mend(*args, **kwargs)
        if name == "addmm" and args[0].is_xla and len(args) == 3 and kwargs.keys() & {"alpha", "beta"}:
            return _scaled_matmul(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and args[0].is_xla:
            args = (args[0], torch_xla_tensors.within_bounds(args[1], args[0].shape), *args[2:])
        return torch_xla_tensors.with_usable_indices(function(*args, **kwargs))

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_xla:
            return tensor
        if tensor.is_meta or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise outer_weight()
        version = -1 if tensor.is_inference() else pytorch.version_of(tensor)
        if self._moved.get(id(tensor), (None, None))[1] != version:
            self._moved[id(tensor)] = (tensor, version, tensor.to(torch_xla.device()))
        return self._moved[id(tensor)][2]

    def operand(self, value: Any, label: str) -> torch.Tensor:
        return xla_tensor(value, label)

    def custom_call(
        self, target: str, operands: Sequence[torch.Tensor], types: ResultTypes, config: str
    ) -> list[Any]:
        return torch_xla_tensors.custom_call(target, operands or [self._spare], types, config)

    def refusal(self, error: Exception) -> HlopassError | None:
        call = self._failed_call
        if not isinstance(error, RuntimeError) or STAND_IN not in str(error):
            return None
        counts = torch_xla_tracing.fallback_counts()
        changed = [name for name in counts if counts[name] != self._fallbacks.get(name)]
        if remedy := _DEVICE if call in ("copy_", "__setitem__") else remedy_for(call):
            return needed_value(call, remedy)
        if fallen := [name for name in changed if "_local_scalar" not in name]:
            return needed_value(fallen[-1], _FALLBACK)
        return needed_value(call or "sync", _DEVICE if _changes_its_operand(call) else None)

    def module(self, outputs: Sequence[torch.Tensor], source: str) -> Module:
        outputs = [torch_xla_tensors.as_graph_output(pytorch.plain_tensor(output)) for output in outputs]
        module = parse(torch_xla_tensors.graph_bytecode(outputs), source)
        self._scoping.locate(module)
        for call in module.find("stablehlo.custom_call"):
            call.attributes["call_target_name"] = torch_xla_tensors.untagged(str(call.target))
        data = torch_xla_tensors.graph_inputs(outputs)
        self.numbers = take_stand_ins(
            module.main, self._inputs, data, self._first_seed, keeps_data=self._keeps_numbers
        )
        keep_float32_precision(module)
        return module


def _keep_off_the_tpu() -> None:
    """Keep torch_xla on the CPU. Tracing needs no accelerator, and a TPU serves one runtime at a time."""
    if runtime.device_type() == "TPU" and not torch_xla_tensors.has_started():
        logging.getLogger("hlopass.torch").warning(
            "warning: torch_xla stays on the CPU in this process, since tracing must not open the TPU; "
            "to run torch_xla itself there, call torch_xla.device() first"
        )
        runtime.set_device_type("CPU")


def _changes_its_operand(name: str) -> bool:
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _scaled_matmul(bias: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Do `addmm` with its factors, which torch_xla cannot lower."""
    product = alpha * (left @ right)
    return product + beta * bias if beta else product
