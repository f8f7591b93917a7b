"""The pass manager. It meets each pass's requirements, gives it its scope, and verifies what it changes."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from hlopass.analysis import OpIndex, Survey
from hlopass.compat import jax_settings
from hlopass.errors import HlopassError
from hlopass.ir import Module, is_static, is_tensor
from hlopass.pipeline import (
    RUNNING,
    Context,
    Pass,
    PassRecord,
    PipelineStage,
    Requires,
    RunningPass,
    Scope,
    SetTarget,
    build_pipeline,
    gathering_remarks,
    importing_beside,
    is_built_in,
    summary,
    user_frames,
)
from hlopass.rewrite import LoopBody
from hlopass.sharding import Style
from hlopass.targets import Target

Observer = Callable[[PassRecord], None]
_NORMALIZE = "normalize-shardings"


def run_built_in(
    module: Module, pipeline: str, target: Target | None = None, observe: Observer | None = None
) -> None:
    """Run passes that hlopass itself needs on a module, in place."""
    manager = PassManager(Context(module, target), observe)
    manager.run(build_pipeline(pipeline))
    manager.restore_style()


@dataclass
class PassManager:
    """Runs passes on `settings.module`, in place."""

    settings: Context
    observe: Observer | None = None
    stages: list[PipelineStage] = field(default_factory=list)
    """Those that it was given and has run, without the conversions that it added."""
    _done: list[str] = field(default_factory=list)
    _owes_gspmd: bool = False
    """The module was GSPMD, and is Shardy only because a pass required that."""
    _is_shardy: bool = False
    """The module is known to be Shardy alone, which saves reading all of it to find out."""

    @property
    def module(self) -> Module:
        return self.settings.module

    def fork(self) -> PassManager:
        """Return a manager that goes on from here with a copy of the module."""
        settings = replace(self.settings, module=self.module.copy())
        return replace(self, settings=settings, stages=list(self.stages), _done=list(self._done))

    def run(self, stages: Sequence[PipelineStage]) -> None:
        """Run passes and `set-target`. A schedule must have been chosen, and expanded into its passes."""
        for stage in stages:
            if isinstance(stage, SetTarget):
                memory = self.settings.requested_memory if stage.memory is None else stage.memory
                target = Target.parse(stage.target)
                self.settings = replace(self.settings, target=target, requested_memory=memory)
            else:
                assert isinstance(stage, Pass)
                self._run_with_conversions(stage)
            self.stages.append(stage)

    def meet(self, requires: Requires) -> None:
        """Bring the module into the form that a pass or the planner needs."""
        if Requires.SHARDY in requires:
            self._convert_to_shardy()
        if Requires.INLINED in requires and OpIndex.of(self.module).find("func.call"):
            self._run_added("inline")

    def restore_style(self) -> None:
        """Write GSPMD again, if the module was converted from that for a pass."""
        if self._owes_gspmd:
            self._owes_gspmd = False
            self._normalize(Style.GSPMD)

    def _run_with_conversions(self, current: Pass) -> None:
        needs_shardy, is_ours = Requires.SHARDY in current.requires, is_built_in(type(current).__module__)
        if not (needs_shardy or is_ours):  # It may be looking for GSPMD.
            self.restore_style()
        self.meet(current.requires)
        self._owes_gspmd &= current.name != _NORMALIZE
        if self._run(current).has_new_shardings:
            self._normalize(Style.GSPMD if Style.GSPMD in Survey.of(self.module).styles else Style.SHARDY)
        self._is_shardy = needs_shardy and is_ours

    def _convert_to_shardy(self) -> None:
        if (mesh := self.settings.requested_mesh) is None and self._is_shardy:
            return
        survey = Survey.of(self.module)
        if Style.GSPMD in survey.styles or survey.carriers or mesh not in (None, *survey.named_meshes[:1]):
            self._owes_gspmd |= survey.style is Style.GSPMD
            self._normalize(Style.SHARDY)

    def _normalize(self, style: Style) -> None:
        self._run_added(f"{_NORMALIZE}{{sharding={style}}}")

    def _run_added(self, text: str) -> None:
        [added] = build_pipeline(text)
        assert isinstance(added, Pass)
        self._run(added)

    def _run(self, current: Pass) -> RunningPass:
        running, started = RunningPass(self.settings), time.perf_counter()
        try:
            is_changed = self._apply_in_scope(current, running)
        except HlopassError as error:
            after = f", after {', '.join(self._done)}" if self._done else ""
            error.notes.append(f"in the pass '{current.name}'{after}")
            error.location = error.location or self.module.op.location
            raise
        self._done.append(current.name)
        if self.observe:
            self.observe(PassRecord(current.name, time.perf_counter() - started, self.module, is_changed))
        return running

    def _apply_in_scope(self, current: Pass, running: RunningPass) -> bool:
        if Scope.LOOP_BODY not in current.scope or not (body := LoopBody.open(self.module)):
            return _apply(current, self.module, running)
        is_changed = _apply(current, body.module, running)
        body.close()
        _verify(self.module)
        if Scope.MODULE in current.scope:
            is_changed |= _apply(current, self.module, running)
        return is_changed


def _apply(current: Pass, module: Module, running: RunningPass) -> bool:
    """Apply a pass to a module with a fresh context, and verify the module if that may have changed."""
    if Requires.STATIC_SHAPES in current.requires:
        _require_static_shapes(module)
    running.context = replace(running.context, module=module)
    revision, token = module._history.revision, RUNNING.set(running)
    try:
        with (
            module.scope(),
            importing_beside(sys.modules.get(type(current).__module__)),
            gathering_remarks(),
            # A bound kernel is the user's own function, and follows their settings as it does in JAX.
            nullcontext() if current.name == "splice" else jax_settings.without_the_callers(),
        ):
            says_changed = current.apply(module, running.context)
    except (HlopassError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        raise module.error(f"the pass raised {summary(error)}", *user_frames(error)) from error
    finally:
        RUNNING.reset(token)
    if says_changed is not False or module._history.revision != revision:
        _verify(module)
    return says_changed is not False


def _verify(module: Module) -> None:
    module.note_raw_edits()
    try:
        module.verify()
    except HlopassError as error:
        error.message = f"the pass left invalid IR: {error.message}"
        raise


def _require_static_shapes(module: Module) -> None:
    for port in (port for function in module.functions for port in function.ports):
        if is_tensor(port.type) and not is_static(port.type):
            raise port.error(
                f"{port} is a {port.type}, and the pass needs static shapes", "--arg-types gives them"
            )
