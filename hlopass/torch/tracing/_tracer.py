"""What the recorder and torch_xla each do in their own way, and the inputs of the graph that they build.

An input has a *stand-in*: a traced tensor without data, so nothing can bake its values in unnoticed.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from hlopass.analysis import Phase, Role
from hlopass.dialects import ir
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.torch.tracing._refusals import is_library
from hlopass.torch.tracing._tensors import ResultTypes


class Place(NamedTuple):
    """Where in the user's program an op was made."""

    file: str
    line: int
    module_path: str
    phase: Phase

    @staticmethod
    def here(module_path: str, phase: Phase) -> Place:
        """Return the place of the user's innermost frame."""
        frame = sys._getframe()
        while frame.f_back and is_library(frame):
            frame = frame.f_back
        return Place(frame.f_code.co_filename, frame.f_lineno, module_path, phase)

    def location(self, op_name: str, context: ir.Context) -> ir.Location:
        position = ir.Location.file(self.file, self.line, 1, context=context)
        path = f"{self.module_path}/{op_name}" if self.module_path else op_name
        return ir.Location.name(path, position, context=context)


class SiteWriter(Protocol):
    """Adds call sites to the graph that is being recorded."""

    device: str
    """The type of device that the graph's tensors say they are on."""

    def operand(self, value: Any, label: str) -> torch.Tensor:
        """Return an operand of a call site as a tensor of the graph, or refuse it under this label."""

    def custom_call(
        self, target: str, operands: Sequence[torch.Tensor], types: ResultTypes, config: str
    ) -> list[Any]:
        """Add a `stablehlo.custom_call`, and return its results."""


class Tracer(SiteWriter, ABC):
    """Builds the graph of one export."""

    @abstractmethod
    def session(
        self, inputs: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]
    ) -> AbstractContextManager[Any]:
        """Return the context of the whole trace. These are the user's own tensors and optimizers."""

    @abstractmethod
    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add an input of this tensor's shape and dtype, and return a traced tensor for it."""

    @abstractmethod
    def is_traced(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor belongs to the graph."""

    @abstractmethod
    def has_read(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor that is no input became a constant of the graph."""

    @abstractmethod
    def is_loss(self, tensor: torch.Tensor) -> bool:
        """Whether a backward pass started from this tensor, or from the one that it was detached from."""

    @abstractmethod
    def running(self, module_paths: Mapping[int, str]) -> AbstractContextManager[Any]:
        """Return the context in which the function runs. `module_paths` names the modules by their ids."""

    @abstractmethod
    def refusal(self, error: Exception) -> HlopassError | None:
        """Explain an error that a call into PyTorch raised only because its tensors were traced."""

    @abstractmethod
    def module(self, outputs: Sequence[torch.Tensor], source: str) -> Module:
        """Return the graph. It takes the stand-ins in their order, and then the seed if it draws numbers."""


class Input(NamedTuple):
    """One of the user's tensors that a module takes."""

    names: list[str]
    """The first is the argument's name. A glob may match any."""
    tensor: torch.Tensor
    role: Role | None
    is_donated: bool = False
    is_frozen: bool = False
    is_state: bool = False
    """It is donated if the function changes it."""
    weight: Any = None
    """If it is a gradient or an optimizer's state, the weight that it is about."""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def leader(self) -> torch.Tensor:
        """The tensor whose sharding it takes: its weight, if it has that one's shape, or else itself."""
        follows = self.weight is not None and self.weight.shape == self.tensor.shape
        return self.weight if follows else self.tensor
