"""Call sites in a graph that is being exported."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from hlopass.errors import HlopassError
from hlopass.hashing import canonical_hash
from hlopass.ir import Module, tensor_type
from hlopass.sharding import Mesh
from hlopass.support import replacing_value
from hlopass.torch.calls._live_graphs import Trace, live_graphs
from hlopass.torch.tracing import SiteWriter, result_types, without_gradient

RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def call_site(
    name: str, operands: Sequence[torch.Tensor], like: Any, statics: Mapping[str, Any] | None = None
) -> Any:
    """Leave a site in a graph that is being exported, for `--bind NAME=...` to fill later.

    `like` is a tensor, or a list of them, with the shapes and dtypes of the results; meta tensors will do.
    `statics` must be JSON. The site cannot run until it is bound, and has no gradient.
    """
    try:
        config = json.dumps(dict(statics or {}))
    except TypeError as error:
        raise HlopassError(f"the static arguments of '{name}' must be JSON: {error}") from None
    if not operands:
        raise HlopassError(f"the call site '{name}' needs at least one operand")
    is_single = isinstance(like, torch.Tensor)
    types = [(tensor.shape, tensor.dtype) for tensor in ([like] if is_single else like)]
    tensors = [operand(value, f"operand {index} of '{name}'") for index, value in enumerate(operands)]
    add = recording.tracer.custom_call if (recording := RECORDING.get()) else live_graphs().live_site
    results = without_gradient(
        f"the call site '{name}'", lambda operands: add(name, operands, types, config), tensors
    )
    return results[0] if is_single else tuple(results)


def operand(value: Any, label: str) -> torch.Tensor:
    """Return a tensor of the graph that is being traced, or else of torch_xla's live one."""
    recording = RECORDING.get()
    return recording.tracer.operand(value, label) if recording else live_graphs().xla_tensor(value, label)


@dataclass
class Recording:
    """While a graph is exported, each `call_jax` in it becomes a site, and its kernel is kept here."""

    tracer: SiteWriter
    platform: str
    mesh: Mesh | None
    kernels: dict[str, Module] = field(default_factory=dict)
    _traces: dict[Hashable, Trace] = field(default_factory=dict)
    _targets: dict[str, str] = field(default_factory=dict)

    def active(self) -> AbstractContextManager[None]:
        return replacing_value(RECORDING, self)

    def get(self, key: Hashable, name: str, trace: Callable[[], tuple[Module, Any]]) -> Trace:
        if key not in self._traces:
            kernel, result_tree = trace()
            if not kernel.main.inputs:
                kernel.main.add_inputs([tensor_type((), "float32", kernel.context)])
            digest = canonical_hash(kernel)
            if digest not in self._targets:
                stem = "call_jax." + re.sub(r"\W", "", name, flags=re.ASCII)
                names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
                self._targets[digest] = next(free for free in names if free not in self.kernels)
                self.kernels[self._targets[digest]] = kernel
            target = self._targets[digest]
            types = result_types(kernel)

            def run(tensors: list[torch.Tensor]) -> list[Any]:
                operands = tensors or [torch.zeros((), dtype=torch.float32, device=self.tracer.device)]
                return self.tracer.custom_call(target, operands, types, "") if types else []

            self._traces[key] = Trace(run, types, result_tree)
        return self._traces[key]
