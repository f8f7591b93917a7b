"""A PyTorch function whose Python runs at each call, and whose ops are compiled."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch

from hlopass.compat.forks import require_own_jax
from hlopass.pipeline import PipelineSpec, Showing
from hlopass.runtime import Executable
from hlopass.support import StrPath
from hlopass.targets import Target
from hlopass.torch._compiling import Settings
from hlopass.torch._eager_comparison import Difference, compare
from hlopass.torch._function import FunctionCall, RecordedFunction
from hlopass.torch._globs import Globs
from hlopass.torch._pure import PureCall, Shortcut
from hlopass.torch.state import (
    TURNS,
    State,
    all_processes_asking,
    bring_all_home,
    postponing_signals,
    require_verdicts,
)
from hlopass.torch.tape import COUNTER, Counts, NeedsTorchXla, current_session, install

T = TypeVar("T")
_MOST_SHORTCUTS = 4


def jit(
    function: Callable[..., Any] | None = None,
    *,
    state: Any = None,
    mesh: Any = None,
    shardings: Globs | None = None,
    pipeline: PipelineSpec = "bridge",
    target: str = "cpu",
    cache: bool = True,
    verbose: bool = False,
    dump_to: StrPath | None = None,
    memory: int | str | None = None,
    pure: bool = False,
) -> Any:
    """Return `function` with its ops compiled, or with no function a decorator that does so.

    Its Python runs at each call, on the caller's own tensors. The ops are deferred, and then go through `run`
    and `compile`, whose arguments these are. A call does not wait for the devices, and values stay there
    until they are read. `state` names the modules, optimizers and other objects for `shardings`. `verbose`
    prints the passes' remarks, and the folder `dump_to` gets each module before and after them.

    `pure` is a promise that the Python may be skipped, as under `jax.jit`.
    """
    settings = Settings(
        mesh, shardings or {}, pipeline, Target.parse(target), cache, Showing(verbose, dump_to), memory
    )
    State(state)  # It refuses what cannot be state.

    def wrap(function: Callable[..., Any]) -> Jitted:
        kind = _JittedModule if isinstance(function, torch.nn.Module) else Jitted
        return kind(function, state, settings, pure)

    return wrap if function is None else wrap(function)


def counts() -> Counts:
    """Return how many programs this process has compiled, and where its matmuls and convolutions ran."""
    return Counts(**vars(COUNTER))


class Jitted:
    """A function whose Python runs at each call, and whose ops are compiled. `jit` returns one."""

    def __init__(self, function: Callable[..., Any], state: Any, settings: Settings, is_pure: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._state, self._settings, self._is_pure = function, state, settings, is_pure

    @functools.cached_property
    def _compiled(self) -> RecordedFunction:
        return RecordedFunction(self._function, self._state, self._settings)

    _shortcuts: Sequence[Shortcut] = ()
    """Those of the last few kinds of call, such as a prompt and a token. The last one used is first."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_session():  # Its ops join those of the jitted function that calls it.
            return self._function(*args, **kwargs)
        require_own_jax()
        with TURNS.take(), postponing_signals():
            return self._with_either_tracer(lambda: self._call(args, kwargs))

    def _with_either_tracer(self, attempt: Callable[[], T]) -> T:
        """Run `attempt`, and again under torch_xla if the function turns out to use that."""
        install()
        try:
            return attempt()
        except NeedsTorchXla:
            self._compiled.use_torch_xla()
        return attempt()

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._is_pure:
            return FunctionCall(self._compiled, args, kwargs).run()
        earlier = self._shortcuts
        for index, shortcut in enumerate(earlier):
            if repeated := shortcut.repeat(args, kwargs):
                self._shortcuts = [shortcut, *earlier[:index], *earlier[index + 1 :]]
                return repeated[0]
        # A call that gives no shortcut has done more than its program, which may outdate the others too.
        self._shortcuts, call = (), PureCall(self._compiled, args, kwargs, earlier)
        returned = call.run()
        if new := call.shortcut:
            self._shortcuts = [new, *(old for old in earlier if old.key != new.key)][:_MOST_SHORTCUTS]
        return returned

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        """Return the executable for such arguments, and change no tensor. Meta tensors will do."""
        with TURNS.take():
            return self._with_either_tracer(lambda: FunctionCall(self._compiled, args, kwargs).rehearse())

    def compare(self, /, *args: Any, **kwargs: Any) -> list[Difference]:
        """Return how far each module's results and their gradients are from eager PyTorch's, in their order.

        The function runs twice, and the weights, the optimizers and the arguments stay as they were.
        """
        install()
        with TURNS.take():
            return compare(self._compiled, args, kwargs)

    def sync(self) -> None:
        """Bring every tensor back from the devices. In a job of several processes, all must call it."""
        with TURNS.take(), all_processes_asking():
            require_verdicts()
            bring_all_home()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind a jitted method. All instances share its programs."""
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return _Method(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle a decorated function by its name, as Python does a plain one."""
        name = vars(self).get("__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the programs, so that a copy compiles for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_compiled", "_shortcuts")}


class _JittedModule(Jitted, torch.nn.Module):  # type: ignore[misc]
    """Stands wherever its module could. All but its calls are that module's, the names of weights too."""

    _OWN = frozenset({*vars(Jitted), "_function", "_is_pure", "_settings", "_state"})
    _CHAINED = frozenset("apply bfloat16 cpu cuda double eval float half requires_grad_ to train".split())  # noqa: SIM905

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in _JittedModule._OWN:
            return object.__getattribute__(self, name)
        if name == "forward":
            return self.__call__
        found = getattr(self._function, name)
        if name in _JittedModule._CHAINED:
            return lambda *args, **kwargs: (found(*args, **kwargs), self)[1]
        return found

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the jitted module has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name in _JittedModule._OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self._function, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"jit({self._function!r})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._function)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._function[key]  # type: ignore[index]


class _Method(functools.partial[Any]):
    """A jitted method of one instance."""

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable:
        executable: Executable = self.func.compile(*self.args, *args, **kwargs)  # type: ignore[attr-defined]
        return executable

    def compare(self, /, *args: Any, **kwargs: Any) -> list[Difference]:
        return list(self.func.compare(*self.args, *args, **kwargs))  # type: ignore[attr-defined]

    def sync(self) -> None:
        self.func.sync()  # type: ignore[attr-defined]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.func, self.args[0]))
