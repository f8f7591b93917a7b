"""Runs a pipeline so that its result keeps the limit on memory, with the compiler as the judge.

The planner's model of memory is rough. So the compiler is asked about the schedule that the planner chose,
the model is corrected by its error, and the planner chooses again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from hlopass.analysis import Shardings
from hlopass.errors import DoesNotFitError, HlopassError
from hlopass.ir import Module, byte_size, has_dtype
from hlopass.manager._manager import PassManager
from hlopass.pipeline import ChooseSchedule, Context, PipelineStage, Requires, SetTarget, build_stages
from hlopass.scheduling import Planner, Schedule
from hlopass.support import format_bytes

if TYPE_CHECKING:
    from hlopass.estimating import Estimate

Judge = Callable[[Module, str], "Estimate"]
"""It returns the compiler's figures for a module and a target's name, as `hlopass.estimate` does."""

_MOST_CORRECTIONS = 3
# Once a schedule fits, another is compiled only if it is modelled to take at most this share of the time.
_WORTH_A_COMPILE = 0.97
# The compiler may widen values or pad them, but not by more than this.
_MOST_GROWTH = 4


def run_within_limit(manager: PassManager, stages: Sequence[PipelineStage], judge: Judge) -> PassManager:
    """Run the stages, and return the manager that holds the result, which may be a fork of the one given.

    Raise `DoesNotFitError` if a limit was requested and no schedule keeps it. Where the limit is only what
    the target has, the thriftiest schedule is returned all the same, so that `estimate` can say what is too
    large.
    """
    if rest := run_up_to_schedule(manager, stages):
        return Scheduler(manager, rest, judge).finish()
    manager.restore_style()
    if (settings := manager.settings).requested_memory and not _surely_fits(manager.module, settings.memory):
        verdict = _ask(settings, manager.module, judge)
        _require_fit(settings, verdict, "only the pipeline 'optimize' trades time for memory")
    return manager


def run_up_to_schedule(manager: PassManager, stages: Sequence[PipelineStage]) -> Sequence[PipelineStage]:
    """Run the stages that come before any `choose-schedule`, and return the others."""
    count = next((at for at, stage in enumerate(stages) if isinstance(stage, ChooseSchedule)), len(stages))
    manager.run(stages[:count])
    return stages[count:]


class Scheduler:
    """Tries schedules, each on a copy of the module as it is where the pipeline asks for one."""

    def __init__(self, manager: PassManager, stages: Sequence[PipelineStage], judge: Judge) -> None:
        """`stages` start with `choose-schedule`."""
        request, *self._later = stages
        assert isinstance(request, ChooseSchedule)
        manager.meet(Requires.SHARDY)
        self._manager, self._request, self._judge = manager, request, judge
        self._settings, self._limit = manager.settings, manager.settings.memory
        self._results: dict[Schedule, PassManager] = {}
        self._verdicts: dict[Module, Estimate] = {}

    @cached_property
    def planner(self) -> Planner:
        return Planner(self._settings, keep_signature=self._request.keep_signature)

    def finish(self) -> PassManager:
        """Return the result of the best schedule and of the stages after it."""
        entry = self._manager.module.entry
        schedule = self.best() if entry and entry.has_body else Schedule(self._settings.platform)
        manager = self._results.get(schedule) or self._run(schedule, self._manager)
        manager.settings.remark(manager.module.op, f"the schedule is to {schedule}")
        manager.settings.remark(manager.module.op, f"the passes were {_spelled(manager)}")
        if self._settings.requested_memory:
            _require_fit(manager.settings, self._verdicts.get(manager.module))
        return manager

    def best(self) -> Schedule:
        """Return the fastest schedule that was found to fit, or else the last resort."""
        if not self._limit:
            return self.least()
        first = self.planner.first_try(self._limit)
        if self._settings.requested_memory is None and 2 * self.planner.forecast.peak(first) <= self._limit:
            return first
        return first if _surely_fits(self._result(first), self._limit) else self._corrected(first)

    def least(self) -> Schedule:
        """Return the schedule that needs the least memory with everything on the device."""
        rivals = self.planner.rivals_for_least()
        if len(rivals) == 1 or not all(map(self._verdict, rivals)):
            return self.planner.least()
        return min(rivals, key=lambda schedule: self.estimate(schedule).peak_bytes)

    def estimate(self, schedule: Schedule) -> Estimate:
        """Return the compiler's figures for the result of a schedule."""
        assert self._settings.target is not None
        return self._judge_once(self._result(schedule), self._settings.target.name)

    def _verdict(self, schedule: Schedule) -> Estimate | None:
        return _ask(self._settings, self._result(schedule), self._judge_once)

    def _judge_once(self, module: Module, target: str) -> Estimate:
        if module not in self._verdicts:
            self._verdicts[module] = self._judge(module, target)
        return self._verdicts[module]

    def _result(self, schedule: Schedule) -> Module:
        if schedule not in self._results:
            fork, module = self._manager.fork(), self._manager.module
            # A budget is spent by the same costs that the planner has set it by.
            if schedule.saved_bytes and self.planner.forecast.module is module:
                Shardings.of(module).share_with(fork.module)
            self._results[schedule] = self._run(schedule, fork)
        return self._results[schedule].module

    def _corrected(self, schedule: Schedule) -> Schedule:
        planner, tried, fitting = self.planner, list[Schedule](), None
        while verdict := self._verdict(schedule):
            tried.append(schedule)
            # A size is for the compiler's buffers. The card as a whole must also hold cuDNN's workspace.
            limit = self._limit - (0 if self._settings.requested_memory else verdict.workspace_bytes)
            needed = f"{format_bytes(verdict.peak_bytes)} of {format_bytes(limit)}"
            self._settings.remark(self._manager.module.op, f"the compiler needs {needed} to {schedule}")
            if verdict.peak_bytes <= limit:
                fitting = schedule
            schedule = planner.fastest_within(limit - (verdict.peak_bytes - planner.forecast.peak(schedule)))
            is_promising = schedule not in tried and len(tried) <= _MOST_CORRECTIONS
            if fitting:
                seconds = planner.forecast.seconds
                if not is_promising or seconds(schedule) > _WORTH_A_COMPILE * seconds(fitting):
                    return fitting
            elif not is_promising:
                if not (untried := [resort for resort in planner.last_resorts() if resort not in tried]):
                    return min(tried, key=lambda schedule: self.estimate(schedule).peak_bytes)
                schedule = untried[0]
        return fitting or schedule

    def _run(self, schedule: Schedule, manager: PassManager) -> PassManager:
        forced = [("roll-layers", "stack-arguments", "false")] if self._request.keep_signature else []
        listed = schedule.passes([*self._request.overrides, *forced])
        passes = [stage for name, options in listed for stage in build_stages(name, options)]
        if later := run_up_to_schedule(manager, [*passes, *self._later]):
            return Scheduler(manager, later, self._judge).finish()
        manager.restore_style()
        return manager


def _surely_fits(module: Module, limit: int) -> bool:
    """Whether the limit holds all values of the module at once, so that the compiler need not be asked."""
    arguments = (port.type for function in module.functions for port in function.inputs)
    results = (type for function in module.functions for op in function.find() for type in op.result_types)
    sizes = map(byte_size, filter(has_dtype, itertools.chain(arguments, results)))
    return all(_MOST_GROWTH * total <= limit for total in itertools.accumulate(sizes))


def _ask(settings: Context, module: Module, judge: Judge) -> Estimate | None:
    """Return the compiler's figures, or None if there is no target, or its compiler is missing or refuses."""
    reason = "no target was given"
    if settings.target:
        try:
            return judge(module, settings.target.name)
        except HlopassError as error:
            reason = error.message
    report = settings.warn if settings.requested_memory else settings.remark
    report(settings.module.op, f"no compiler has checked the limit on memory, because {reason}")
    return None


def _require_fit(settings: Context, verdict: Estimate | None, *notes: str) -> None:
    if verdict and verdict.peak_bytes > settings.memory:
        needed = format_bytes(verdict.peak_bytes + settings.reserved_memory)
        error = DoesNotFitError(
            f"the program needs {needed} on each device, which is more than --memory",
            settings.module.error("").location,
            [*notes, "`hlopass estimate` says what takes it"],
        )
        error.estimate = verdict
        raise error


def _spelled(manager: PassManager) -> str:
    """Return a pipeline string that makes the manager's module again, with no planner and no `--target`."""
    stages, target = manager.stages, manager.settings.target
    if target and not any(isinstance(stage, SetTarget) for stage in stages):
        stages = [SetTarget(target.name), *stages]
    return ",".join(map(str, stages))
