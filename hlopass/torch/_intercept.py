"""Compiles the steps of PyTorch code that knows nothing of hlopass."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from hlopass.compat import tensors
from hlopass.errors import HlopassError
from hlopass.pipeline import PipelineSpec, Showing
from hlopass.support import StrPath
from hlopass.targets import Target
from hlopass.torch._compiling import Settings
from hlopass.torch._function import FunctionCall, RecordedFunction
from hlopass.torch._globs import Globs, GlobWatch
from hlopass.torch._padding import padding_loaders
from hlopass.torch.state import State, memory_of, require_verdicts
from hlopass.torch.tape import Interception, NeedsTorchXla, ScriptStep
from hlopass.torch.tracing import Input


def intercept(
    pipeline: PipelineSpec = "bridge",
    *,
    target: str | None = None,
    mesh: Any = None,
    shardings: Globs | None = None,
    memory: int | str | None = None,
    pad: bool = False,
    cache: bool = True,
    verbose: bool = False,
    dump_to: StrPath | None = None,
) -> AbstractContextManager[None]:
    """Compile the models, backward passes and updates that this thread runs in the block.

    Loading data and building models stay eager. The options are those of `jit`, and `target` is by default
    the GPU if PyTorch has one. `pad` pads a tokenizer's batches from a DataLoader to a few lengths.
    """
    chosen = Target.parse(target or ("gpu" if torch.cuda.is_available() else "cpu"))
    settings = Settings(mesh, shardings or {}, pipeline, chosen, cache, Showing(verbose, dump_to), memory)
    return _intercepting(_Script(settings), pad=pad)


@contextmanager
def _intercepting(script: _Script, *, pad: bool) -> Iterator[None]:
    with script.kernels.active(), padding_loaders() if pad else nullcontext():
        try:
            with Interception(functools.partial(_ScriptCall, script)).running():
                yield
        except NeedsTorchXla:
            raise HlopassError("intercept does not take torch_xla's tensors", notes=["use jit"]) from None
    script.globs.warn()
    require_verdicts()


class _Script(RecordedFunction):
    """What a block keeps from step to step. It keeps none of the user's models or optimizers alive."""

    def __init__(self, settings: Settings) -> None:
        def step() -> None: ...

        super().__init__(step, None, settings)
        self.globs = GlobWatch(settings.shardings)
        self._owners: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    def meet(self, model: torch.nn.Module) -> None:
        """Name a new model's parts. Those of any model but the first start with the name of its class."""
        if model in self._known:
            return
        owner = _owner_of(model)
        parts = dict(owner.named_modules(prefix=type(owner).__name__ if self._owners else ""))
        for part in parts.values():
            self._owners.pop(part, None)
        self._owners[owner] = None
        self._known.update(parts.values())
        self.tape.module_paths.update({id(part): path for path, part in parts.items()})

    def state_with(self, optimizers: Sequence[torch.optim.Optimizer], uses: Any = None) -> State:
        """Return the state of the models for whose weights `uses` holds, or else of all."""
        self._optimizers.update(dict.fromkeys(optimizers))
        models = [model for model in self._owners if uses is None or any(map(uses, model.parameters()))]
        return self.state.joined_by(models, self._optimizers)


def _owner_of(model: torch.nn.Module) -> torch.nn.Module:
    """Return the outermost module that has this one and is running a method, as `training_step` is one."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.nn.Module) and any(part is model for part in caller.modules()):
                model = caller
    return model


class _ScriptCall(FunctionCall, ScriptStep):
    """The session of one step of a script, whose state is that of the models which it uses."""

    def __init__(self, script: _Script) -> None:
        super().__init__(script, (), {})
        self._script = script

    def meet(self, model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Keep only the arguments on the host. A pending one would become a result of the program."""

        def kept(value: Any) -> Any:
            is_plain = isinstance(value, torch.Tensor) and tensors.is_ordinary(value)
            return value if is_plain and not memory_of(value) else None

        self._script.meet(model)
        named = {name: value for name, value in kwargs.items() if kept(value) is not None}
        self.note_call(model, list(map(kept, args)), named)

    def named_tensors(self) -> list[Input]:
        """Also check the globs, at the first update: by then a script has used the models that it trains."""
        self._script.globs.note(named := super().named_tensors())
        if self.optimizers:
            self._script.globs.warn()
        return named

    def whole_state(self) -> State:
        return self._script.state_with(self.optimizers, lambda weight: self.slot_of(weight) is not None)

    def _all_state(self) -> State:
        return self._script.state_with(self.optimizers)
