"""Finds the Python line, the `nn.Module` and the phase of an op. Only a new step of the tape asks."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from hlopass.analysis import Phase
from hlopass.compat import autograd
from hlopass.torch.tape._steps import TapeStep
from hlopass.torch.tracing import Place

# A view has a node and no step, and takes the place of the next op.
_LONGEST_RUN_OF_VIEWS = 32


class Places:
    """What one call has seen of modules and of autograd, by which it gives each op a place."""

    def __init__(self, module_paths: dict[int, str]) -> None:
        """`module_paths` has each module's path by its id, and is given those of the modules that are met."""
        self._paths = module_paths
        self.outermost: FrameType | None = None
        """The frame that called the function. Modules above it are not the function's."""
        self.roots: list[torch.nn.Module] = []
        """The modules that were met outside any known one."""
        self.origins: dict[int, TapeStep] = {}
        """By the number that autograd would give its next node, the first step that was recorded then."""
        self.has_run_backward = False
        self._latest: Place | None = None
        self.forward: Places | None = None
        """Those of an earlier call, if this is its backward pass."""

    def here(self, *, is_updating: bool) -> Place:
        node = autograd.current_node()
        modules = self._running_modules(stops_at_engine=node is not None)
        if node is not None and not (modules or torch.is_grad_enabled()) and (origin := self._origin(node)):
            self._latest = origin
            return origin._replace(phase=Phase.BACKWARD)
        is_update = (is_updating or self.has_run_backward) and not (modules or torch.is_grad_enabled())
        # A checkpoint runs the forward pass again, as part of the backward one.
        phase = Phase.BACKWARD if node is not None else Phase.UPDATE if is_update else Phase.FORWARD
        return Place.here(self._path_of(modules), phase)

    def _running_modules(self, *, stops_at_engine: bool) -> list[torch.nn.Module]:
        """Return the modules whose calls are running, from the innermost up to the first known one."""
        frame: FrameType | None = sys._getframe(1)
        modules, engine = [], autograd.ENGINE_CODE if stops_at_engine else None
        while frame and frame is not self.outermost and frame.f_code is not engine:
            if frame.f_code is autograd.MODULE_CALL_CODE:
                modules.append(frame.f_locals["self"])
                if id(modules[-1]) in self._paths:
                    break
            frame = frame.f_back
        return modules

    def _path_of(self, modules: list[torch.nn.Module]) -> str:
        path = ""
        for module in reversed(modules):
            if id(module) not in self._paths:
                if module is modules[-1]:
                    self.roots.append(module)
                prefix = ".".join([*filter(None, [path]), type(module).__name__])
                for name, child in module.named_modules(prefix=prefix):
                    self._paths.setdefault(id(child), name)
            path = self._paths[id(module)]
        return path

    def _origin(self, node: Any) -> Place | None:
        """Return the place of the forward op that made a node. One that adds up gradients has the latest."""
        later = range(number := autograd.sequence_number_of(node) + 1, number + _LONGEST_RUN_OF_VIEWS)
        for origins in (self.origins, self.forward.origins if self.forward else {}):
            if step := next(filter(None, map(origins.get, later)), None):
                return step.place
        return self._latest
