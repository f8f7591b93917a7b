"""Sends the programs that JAX compiles through the passes."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from typing import TYPE_CHECKING, Any

from hlopass.compat.mlir import native_bytecode
from hlopass.errors import HlopassError, abridged
from hlopass.formats import parse
from hlopass.ir import STACKED_FROM, MemoryKind, Module
from hlopass.jax._blocks import DecoratingBlock
from hlopass.kernels import Binding, static_key
from hlopass.pipeline import PipelineSpec, PipelineStage, Showing, build_pipeline
from hlopass.running import run
from hlopass.support import StrPath
from hlopass.targets import Target
from hlopass.transforms import mark_jax_step

if TYPE_CHECKING:
    from hlopass.compat.compile_hook import Answer, CompileRequest

_LOG = logging.getLogger("hlopass.intercept")
_LISTED_CAUSES = 5
_TOKENS: dict[Hashable, int] = {}


def intercept(
    pipeline: PipelineSpec = "bridge",
    *,
    bind: Mapping[str, Binding] | None = None,
    explain: bool = False,
    verbose: bool = False,
    dump_to: StrPath | None = None,
    memory: int | str | None = None,
) -> DecoratingBlock:
    """Run the passes on every program that this thread has JAX compile. It also decorates a function.

    Blocks with equal arguments share what they compiled, and share nothing with code outside them. With
    `explain`, the logger `hlopass.intercept` warns of each function that is compiled again, and says why.
    `verbose` prints the passes' remarks, and the folder `dump_to` gets each program before and after them.
    `memory` is that of `hlopass.run`.
    """
    bindings, showing = dict(bind or {}), Showing(verbose, dump_to)

    @functools.cache
    def token() -> int:
        """Return the token of these settings. It waits for an entry, as a decorator may precede a pass."""
        from hlopass.compat.compile_hook import HOOK

        passes = keeping_the_signature(pipeline)
        named = ((name, _binding_key(binding)) for name, binding in bindings.items())
        if (key := (*map(_pass_key, passes), *named, explain, showing, memory)) not in _TOKENS:
            _TOKENS[key] = HOOK.register(_Rewriter(passes, bindings, explain, showing, memory))
        return _TOKENS[key]

    return DecoratingBlock(lambda: _activated(token()))


@contextmanager
def _activated(token: int) -> Iterator[None]:
    from hlopass.compat.compile_hook import HOOK

    if HOOK.is_too_late_for(token):
        warnings.warn(
            "intercept is entered inside a JAX transformation such as jit or grad, and cannot run its passes "
            "on what that compiles afterwards; put intercept around the outermost call",
            RuntimeWarning,
            stacklevel=4,
        )
    with HOOK.activate(token):
        yield


def keeping_the_signature(pipeline: PipelineSpec, *, overrules: bool = False) -> list[PipelineStage]:
    """Return a pipeline's stages, set to leave the arguments where JAX has decided to pass them.

    An option that the user has moved from its default stays as it is, unless `overrules`.
    """

    def keeping(stage: PipelineStage) -> PipelineStage:
        if not (stage.keeps_signature_if and is_dataclass(stage)):
            return stage
        option, value = stage.keeps_signature_if
        is_default = getattr(stage, option) == getattr(type(stage), option, None)
        return replace(stage, **{option: value}) if overrules or is_default else stage

    return list(map(keeping, build_pipeline(pipeline)))


def ports_on_host(module: Module) -> list[bool]:
    return [port.memory_kind is MemoryKind.PINNED_HOST for port in module.main.ports]


def _pass_key(instance: PipelineStage) -> Hashable:
    """Return a key for a pass. One that holds something mutable, such as a list, equals only itself."""
    is_mutable = not all(isinstance(option, Hashable) for option in vars(instance).values())
    return id(instance) if is_mutable else (type(instance), static_key(vars(instance)))


def _binding_key(binding: Any) -> Hashable:
    """Return a key for a binding. The rewriter keeps bindings and passes alive, so no id is used again."""
    return binding if isinstance(binding, str) else id(binding)


@dataclass(eq=False)
class _Rewriter:
    """Runs the passes of one `intercept` on each program that JAX is about to compile."""

    passes: list[PipelineStage]
    bindings: Mapping[str, Binding]
    explains: bool
    showing: Showing
    memory: int | str | None
    _latest: dict[str, Module] = field(default_factory=dict)

    def __call__(self, request: CompileRequest) -> Answer:
        from hlopass.compat.compile_hook import Answer
        from hlopass.compiling import avoid_faults, shared_identity

        name = request.module.operation.attributes["sym_name"].value
        before = parse(native_bytecode(request.module.operation), name)
        mark_jax_step(before)
        if self.explains:
            self._explain_recompile(name, before)
        target = request.platform if request.platform in ("cpu", "tpu") else "gpu"
        # A binding that matches no site is an error, and most programs of a script have none.
        sites = before._custom_call_targets()
        rewrite = functools.partial(
            run,
            pipeline=self.passes,
            bind={site: binding for site, binding in self.bindings.items() if site in sites},
            sharding=None if request.uses_shardy else "gspmd",
            target=target,
            memory=self.memory,
        )
        after = self.showing.around(rewrite, before)
        require_same_signature(before, after)
        options = avoid_faults(after, Target.parse(target), request.options)
        return Answer(after._native_bytecode(), shared_identity(after), options)

    def _explain_recompile(self, name: str, module: Module) -> None:
        from hlopass.hashing import diff

        if earlier := self._latest.get(name):
            causes = [str(cause) for cause in diff(earlier, module)] or [
                "the program is the same, so JAX saw a new function object, static argument or placement"
            ]
            more = [f"and {len(causes) - _LISTED_CAUSES} more"] * (len(causes) > _LISTED_CAUSES)
            _LOG.warning("%s is compiled again:\n  %s", name, "\n  ".join([*causes[:_LISTED_CAUSES], *more]))
        self._latest[name] = module


def require_same_signature(before: Module, after: Module) -> None:
    """Refuse a change of signature, since JAX has decided what it passes, donates and gets back."""
    old, new = (
        [(str(port), str(port.type), port.is_donated) for port in module.main.ports]
        for module in (before, after)
    )
    if old != new or ports_on_host(before) != ports_on_host(after):
        is_stacked = any(STACKED_FROM in port.attributes for port in after.main.ports)
        raise HlopassError(
            f"the passes changed the signature of {before.source}, which JAX could then not call",
            before.error("").location,
            [
                f"it was {abridged(str(before.main.type))}",
                f"it is {abridged(str(after.main.type))}",
                *["hlopass.jax.jit takes passes that stack arguments"] * is_stacked,
            ],
        )
