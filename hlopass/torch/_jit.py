"""A PyTorch function that is exported, rewritten and compiled at its first call."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hlopass.compat import tensors, torch_tracing
from hlopass.compiling import compiler_versions
from hlopass.errors import HlopassError
from hlopass.executables import compile
from hlopass.pipeline import PipelineSpec, Showing
from hlopass.running import run
from hlopass.runtime import Executable, from_torch
from hlopass.support import StrPath
from hlopass.targets import Target
from hlopass.torch._agreement import LOG
from hlopass.torch._binding import Binding, description, no_values
from hlopass.torch._export import export_call, naming_arguments, state_of, torch_xla_holds_the_tpu
from hlopass.torch._globs import Globs
from hlopass.torch._step import CompiledStep
from hlopass.torch.state import (
    Entry,
    Guards,
    HyperparameterWatch,
    Memo,
    WeakBag,
    born_on_the_devices,
    bring_home,
    initial_states,
    turn,
    uninterrupted,
)
from hlopass.torch.tracing import Call

_MOST_VARIANTS, _VARIANTS_BEFORE_WARNING = 64, 8


def jit(
    function: Callable[..., Any],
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
) -> Jitted:
    """Return `function`, compiled through `export`, `run` and `compile`, whose arguments these are.

    It takes and returns what `function` does, and does not wait for the devices. The state stays there
    between calls, and a result until it is read. `verbose` prints the passes' remarks, and the folder
    `dump_to` gets each module before and after them.
    """
    showing = Showing(verbose, dump_to)
    return Jitted(function, state, mesh, shardings or {}, pipeline, target, cache, showing, memory)


class _Variant(NamedTuple):
    guards: Guards
    step: CompiledStep
    changes_what_it_reads: bool = False


class _Ready(NamedTuple):
    """A variant that is bound to the state. It serves for as long as its two checks pass."""

    guards: Guards
    binding: Binding
    is_unchanged: Callable[[], bool]
    numbers: dict[int, str]
    """The names of the hyperparameters that are inputs, by the numbers of those."""


class Jitted:
    """Get one from `hlopass.torch.jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: Any,
        mesh: Any,
        shardings: Globs,
        pipeline: PipelineSpec,
        target: str,
        cache: bool,
        showing: Showing | None = None,
        memory: int | str | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._state = function, state_of(function, state, has_gradients=True)
        self._mesh, self._shardings, self._showing = mesh, shardings, showing or Showing()
        self._pipeline, self._target, self._cache = pipeline, Target.parse(target), cache
        self._memory = memory
        self._variants: dict[Hashable, deque[_Variant]] = defaultdict(lambda: deque(maxlen=_MOST_VARIANTS))
        """For each key, these are the steps that were traced with different attributes, latest first."""
        self._numbers = HyperparameterWatch(self._state)
        self._name_arguments = naming_arguments(function)
        self._ready = Memo[_Ready]()
        self._unread = WeakBag[Any]()
        """The results that are still in use, for `sync` to find."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        with turn():
            key = self._key(call)
            known = self._ready.get(key)
            if known and (done := uninterrupted(lambda: self._run(known, call))):
                return done[0]
            if known or len(self._ready) >= _MOST_VARIANTS:
                self._ready.clear()  # The others may keep tensors alive that have left the state.
            ready = self._ready[key] = self._prepare(call, key)
            return uninterrupted(lambda: self._run(ready, call, is_new=True))[0]

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Return the executable for such arguments, without running it. Meta tensors will do."""
        call = self._call(args, kwargs)
        with turn():
            key = self._key(call)
            return self._variant_for(call, (key, self._state_key(self._state.entries()))).step.executable

    def sync(self) -> None:
        """Bring the state and the unread results back. In a job of several processes, all must call it."""
        with turn():
            bring_home([*(each.tensor for each in self._state.entries()), *self._unread])

    def _run(self, ready: _Ready, call: Call, *, is_new: bool = False) -> list[Any]:
        """Return a list of what the function returns, which is empty if `ready` is out of date."""
        if not (is_new or ready.is_unchanged()) or (stale := ready.binding.stale_positions()) is None:
            return []
        ready.guards.repeat_writes()
        numbers = self._numbers.by_name
        given = {number: np.float32(float(numbers[name].value)) for number, name in ready.numbers.items()}
        returned = ready.binding(stale, dict(enumerate(call.given)) | given, call.objects)
        for leaf in call.tree_of(returned, "result").tensors:
            self._unread.add(leaf.value)
        return [returned]

    def _prepare(self, call: Call, key: Hashable) -> _Ready:
        entries = self._state.entries()
        variant = self._variant_for(call, (key, self._state_key(entries)))
        if any(not optimizer.state.get(weight) for optimizer, weight in variant.step.outcome.new_state):
            uninterrupted(lambda: self._start_optimizers(variant.step))
            entries = self._state.entries()
            self._variants[key, self._state_key(entries)].appendleft(variant)
        kept, count = {each.name: each.tensor for each in entries}, len(call.given)
        names = dict(enumerate(variant.step.names[count:], count))
        state = {number: kept[name] for number, name in names.items() if name in kept}
        hooks = tensors.hook_tables(state.values(), self._state.optimizers)
        return _Ready(
            variant.guards,
            uninterrupted(lambda: Binding(variant.step, state)),
            variant.guards.quick_check([*self._state.containers(), *hooks]),
            {number: name for number, name in names.items() if name not in kept},
        )

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return Call(
            self._function,
            self._name_arguments(args, kwargs),
            self._state,
            True,
            varying=self._numbers.varying,
        )

    def _variant_for(self, call: Call, key: Hashable) -> _Variant:
        variants = self._variants[key]
        if found := next((each for each in variants if not each.guards.change()), None):
            return found
        if len(variants) == _VARIANTS_BEFORE_WARNING:
            LOG.warning(
                "warning: %s keeps changing, and each change is traced again; pass it as a tensor",
                variants[0].guards.change(),
            )
        step = self._build(call)
        made = _Variant(call.guards, step, bool(call.guards.change()))
        # The function may count its calls in an attribute. If that leaves the program as it is, let it be.
        is_counting = made.changes_what_it_reads and variants and variants[0].changes_what_it_reads
        if is_counting and variants[0].step.executable.report.hash == step.executable.report.hash:
            made = _Variant(call.guards.renewed(), step)
        variants.appendleft(made)
        return made

    def _build(self, call: Call) -> CompiledStep:
        compiler_versions(self._target)
        if self._target.name == "tpu" and torch_xla_holds_the_tpu():
            raise HlopassError(
                "torch_xla already holds the TPU", notes=["keep the model and the data on the CPU"]
            )
        exported = export_call(call, self._mesh, self._shardings, self._target.platform, self._target)
        rewrite = functools.partial(
            run, pipeline=self._pipeline, target=self._target.name, memory=self._memory
        )
        module = self._showing.around(rewrite, exported.module)
        return CompiledStep(exported, compile(module, self._target.name, cache=self._cache))

    def _start_optimizers(self, step: CompiledStep) -> None:
        """Give the optimizers the state that they start from, which may depend on today's learning rate."""
        initial = {optimizer: initial_states(optimizer) for optimizer in self._state.optimizers}
        for optimizer, weight in step.outcome.new_state:
            for key, tensor in initial[optimizer].get(id(weight), {}).items():
                if weight.is_meta:
                    raise no_values()
                # One element stands for all, so only the devices ever fill the whole.
                array = np.broadcast_to(from_torch(tensor[(slice(1),) * tensor.ndim]), tensor.shape)
                home = weight.device if tensor.ndim else "cpu"
                [optimizer.state[weight][key]] = born_on_the_devices(array, tensor.dtype, home, f"'{key}'")

    def _key(self, call: Call) -> Hashable:
        """Return all that a trace depends on, but for the state and for what its guards cover."""
        self._numbers.refresh()
        return (
            *((name, tree.structure.key()) for name, tree in call.trees.items()),
            *((each.shape, each.dtype, each.requires_grad) for each in call.given),
            self._numbers.key,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch_tracing.autocast_dtype(),
            torch_tracing.float32_precision(),
        )

    def _state_key(self, entries: Sequence[Entry]) -> Hashable:
        def describe_tensors() -> Hashable:
            """A signal handler must not run while the watches are off, so this is left to the keeper."""
            with tensors.as_plain():
                return tuple([description(each.tensor) for each in entries])

        return (
            uninterrupted(describe_tensors),
            *map(tuple, tensors.hook_tables((), self._state.optimizers)),
            *(each.name for each in entries),
            *(tuple(map(id, group["params"])) for _, group in self._state.groups()),
            *(tree.structure.key() for tree in self._state.trees()),
        )
