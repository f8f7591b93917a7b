"""A PyTorch function that is exported, rewritten and compiled at its first call."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.compat import tensors, torch_tracing
from hlopass.compiling import compiler_versions
from hlopass.errors import HlopassError
from hlopass.executables import compile
from hlopass.kernels import static_key
from hlopass.pipeline import PipelineSpec, Showing
from hlopass.running import run
from hlopass.runtime import Executable
from hlopass.support import StrPath
from hlopass.targets import Target
from hlopass.torch._export import export_call, named_arguments, state_of, torch_xla_holds_the_tpu
from hlopass.torch._globs import Spec
from hlopass.torch._step import LOG, CompiledStep
from hlopass.torch.state import (
    LEARNING_RATE,
    Entry,
    Guards,
    bring_home,
    hyperparameters,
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
    shardings: Mapping[str, Spec] | None = None,
    pipeline: PipelineSpec = "bridge",
    target: str = "cpu",
    cache: bool = True,
    verbose: bool = False,
    dump_to: StrPath | None = None,
) -> Jitted:
    """Return `function`, compiled through `export`, `run` and `compile`, whose arguments these are.

    It takes and returns what `function` does, with tensors on the CPU. The state stays on the devices between
    calls. `verbose` prints the passes' remarks, and the folder `dump_to` gets each module before and after
    them.
    """
    return Jitted(function, state, mesh, shardings or {}, pipeline, target, cache, Showing(verbose, dump_to))


class _Variant(NamedTuple):
    guards: Guards
    step: CompiledStep
    changes_what_it_reads: bool = False


class Jitted:
    """Get one from `hlopass.torch.jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: Any,
        mesh: Any,
        shardings: Mapping[str, Spec],
        pipeline: PipelineSpec,
        target: str,
        cache: bool,
        showing: Showing | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._state = function, state_of(function, state, has_gradients=True)
        self._mesh, self._shardings, self._showing = mesh, shardings, showing or Showing()
        self._pipeline, self._target, self._cache = pipeline, Target.parse(target), cache
        self._variants: dict[Hashable, deque[_Variant]] = defaultdict(lambda: deque(maxlen=_MOST_VARIANTS))
        """For each key, these are the steps that were traced with different attributes, latest first."""
        self._first_values: dict[str, float] = {}
        self._varying: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        with turn():
            entries = self._state.entries()
            variant = self._variant_for(call, entries)
            if any(not optimizer.state.get(weight) for optimizer, weight in variant.step.outcome.new_state):
                entries = self._start_optimizers(call, variant)
            step = variant.step
            given = [leaf.value for tree in call.trees.values() for leaf in tree.tensors]
            kept = {each.name: each.tensor for each in entries}
            numbers = {each.name: each for each in hyperparameters(self._state)}
            others = [
                kept[name] if name in kept else torch.tensor(float(numbers[name].value), dtype=torch.float32)
                for name in step.names[len(given) :]
            ]
            objects = [each for tree in call.trees.values() for _, each in tree.objects]
            seed = int(torch.randint(2**62, ())) if step.takes_a_seed else 0

            def commit() -> Any:
                variant.guards.repeat_writes()
                return step([*given, *others], objects, seed)

            return uninterrupted(commit)

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Return the executable for such arguments, without running it. Meta tensors will do."""
        with turn():
            return self._variant_for(self._call(args, kwargs), self._state.entries()).step.executable

    def sync(self) -> None:
        """Bring the state back to the host now. In a job of several processes, all must call it."""
        with turn():
            bring_home([each.tensor for each in self._state.entries()])

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        arguments = named_arguments(self._function, args, kwargs)
        return Call(self._function, arguments, self._state, True, varying=self._varying)

    def _variant_for(self, call: Call, entries: Sequence[Entry]) -> _Variant:
        for each in hyperparameters(self._state):
            if (
                isinstance(each.value, float)
                and self._first_values.setdefault(each.name, each.value) != each.value
            ):
                self._varying.add(each.name)
        variants = self._variants[self._key(call, entries)]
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
        exported = export_call(call, self._mesh, self._shardings, self._target.platform)
        rewrite = functools.partial(run, pipeline=self._pipeline, target=self._target.name)
        module = self._showing.around(rewrite, exported.module)
        return CompiledStep(exported, compile(module, self._target.name, cache=self._cache))

    def _start_optimizers(self, call: Call, variant: _Variant) -> list[Entry]:
        """Give the optimizers the state that they start from, which may depend on today's learning rate."""

        def start() -> None:
            initial = {optimizer: initial_states(optimizer) for optimizer in self._state.optimizers}
            for optimizer, weight in variant.step.outcome.new_state:
                for key, tensor in initial[optimizer].get(id(weight), {}).items():
                    optimizer.state[weight][key] = tensor.clone(memory_format=torch.contiguous_format)

        uninterrupted(start)
        entries = self._state.entries()
        self._variants[self._key(call, entries)].appendleft(variant)
        return entries

    def _key(self, call: Call, entries: Sequence[Entry]) -> Hashable:
        """Return all that a trace depends on, but for what its guards cover."""
        inputs = [
            *(leaf.value for tree in call.trees.values() for leaf in tree.tensors),
            *(each.tensor for each in entries),
        ]

        def describe_tensors() -> Hashable:
            """A signal handler must not run while the watches are off, so this is left to the keeper."""
            with tensors.as_plain():
                hooks = tensors.hook_ids((each.tensor for each in entries), self._state.optimizers)
                return hooks, *[(each.shape, each.dtype, each.requires_grad) for each in inputs]

        return (
            uninterrupted(describe_tensors),
            *((name, tree.structure.key()) for name, tree in call.trees.items()),
            *(each.name for each in entries),
            *(tuple(map(id, group["params"])) for _, group in self._state.groups()),
            *(
                (each.name, each.value > 0, each.value < 0)
                if each.name in self._varying
                else static_key(each.value)
                for each in hyperparameters(self._state)
                if each.key != LEARNING_RATE
            ),
            torch.is_grad_enabled(),
            torch_tracing.autocast_dtype(),
            torch.get_default_dtype(),
            torch_tracing.float32_precision(),
        )
