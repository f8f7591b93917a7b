"""One size of a training step on one target, and the search for the largest size that fits."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from hlopass.errors import HlopassError
from hlopass.estimating import Estimate, estimate
from hlopass.fitting._training_step import TrainingStep
from hlopass.manager import PassManager, Scheduler, run_up_to_schedule
from hlopass.pipeline import Context, build_pipeline
from hlopass.scheduling import Schedule
from hlopass.sharding import Mesh
from hlopass.targets import Target, attached_devices, host_memory_of, memory_of

# The planner's model is asked about at most so many sizes, and no more once one has a load in this range.
_MOST_FORECASTS, _NEARLY_FULL = 8, (0.85, 1.15)
# The search aims at this load, since memory does not grow in quite a line.
_AIM = 0.99
# A size that the compiler refuses counts as having this load.
_LOAD_IF_REFUSED = 2.0
# Sizes have this many significant bits: each up to 32, and then steps of 3 to 6%, which divide into chunks.
_SIGNIFICANT_BITS = 5
# A size is at most so many times the last. The compiler takes very long over a step that is far too large.
_REACH_OF_A_FORECAST, _REACH_OF_A_COMPILE = 8, 4
# No compile is started that would take the CPU's time, over all cores, beyond this.
_MOST_SECONDS = 150


class Hardware(NamedTuple):
    """A target, with the bytes that the user has stated for a chip and for a whole host."""

    target: Target
    memory: int | None
    host_memory: int | None

    @property
    def device_count(self) -> int:
        if self.target.is_offline:
            return self.target.device_count
        return 1 if self.target.name == "cpu" else len(attached_devices(self.target))

    @property
    def mesh(self) -> Mesh | None:
        return Mesh({"x": self.device_count}) if self.device_count > 1 else None

    @property
    def capacity(self) -> int:
        return self.memory or memory_of(self.target) or 0

    @property
    def host_capacity(self) -> int:
        """Each device's share of the host. A CPU has none beside its own memory."""
        return 0 if self.target.name == "cpu" else host_memory_of(self.target, self.host_memory)


class Effort:
    """Tells the user what is under way, and says when the search has taken long enough.

    It counts the CPU's time, so that a busy machine gets the same answer, only later.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        self.report, self._start, self._longest = report, _cpu_seconds(), 0.0

    @contextmanager
    def compiling(self) -> Iterator[None]:
        start = _cpu_seconds()
        yield
        self._longest = max(self._longest, _cpu_seconds() - start)

    def allows(self, compiles: int) -> bool:
        """Whether there is time for so many more compiles like the longest so far."""
        return _cpu_seconds() - self._start + compiles * self._longest <= _MOST_SECONDS


def _cpu_seconds() -> float:
    """Return the time that this process and its finished workers have used."""
    return sum(os.times()[:4])


class JudgedSchedule(NamedTuple):
    """A schedule, with the compiler's figures for it."""

    schedule: Schedule
    estimate: Estimate

    @property
    def load(self) -> float:
        """The share that it takes of the chip or of the host, whichever is fuller. Up to 1, it fits."""
        found = self.estimate
        # The workspace grows with the size too, so it goes with the peak, and the load stays near a line.
        workspace = found.workspace_bytes if found.allocator_share else 0
        of_chip = (found.peak_bytes + workspace) / (found.capacity_bytes + workspace)
        return max(of_chip, found.host_bytes / max(1, found.host_capacity_bytes))


class Trial:
    """A step of one batch and length. It is exported, scheduled and compiled only as far as it is asked."""

    def __init__(
        self, step: TrainingStep, hardware: Hardware, effort: Effort, batch: int, length: int | None
    ) -> None:
        self._step, self._hardware, self._effort = step, hardware, effort
        self.batch, self.length = batch, length

    @cached_property
    def modelled_load(self) -> float:
        """The load of the best of the planner's last resorts, by its model."""
        planner, hardware = self._scheduler.planner, self._hardware
        return min(
            max(
                planner.forecast.peak(schedule) / hardware.capacity,
                sum(planner.forecast.host_bytes(schedule)) / max(1, hardware.host_capacity),
            )
            for schedule in planner.last_resorts()
        )

    @cached_property
    def thriftiest(self) -> JudgedSchedule:
        """The last of the planner's last resorts that fits. If that offloads and fills the chip, all do."""
        outcomes = []
        for schedule in reversed(self._scheduler.planner.last_resorts()):
            self._report("compiling")
            with self._effort.compiling():
                found = self._scheduler.estimate(schedule)
            outcomes.append(JudgedSchedule(schedule, found))
            if found.fits or (schedule.on_host and found.peak_bytes > found.capacity_bytes):
                break
        return min(outcomes, key=lambda outcome: outcome.load)

    @property
    def load(self) -> float:
        return self.thriftiest.load

    def fastest(self) -> JudgedSchedule:
        """Return the schedule that `optimize` chooses or, with no time left for that, the thriftiest."""
        if not self._effort.allows(2):
            return self.thriftiest
        self._report("choosing the schedule of")
        schedule = self._scheduler.best()
        found = self._scheduler.estimate(schedule)
        return JudgedSchedule(schedule, found) if found.fits else self.thriftiest

    @cached_property
    def _scheduler(self) -> Scheduler:
        (target, memory, host_memory), mesh = self._hardware, self._hardware.mesh
        self._report("exporting")
        module = self._step.export(self.batch, self.length, target.platform)
        manager = PassManager(Context(module, target, requested_mesh=mesh, requested_memory=memory))
        rest = run_up_to_schedule(manager, build_pipeline("auto-shard,optimize" if mesh else "optimize"))
        return Scheduler(manager, rest, partial(estimate, memory=memory, host_memory=host_memory))

    def _report(self, activity: str) -> None:
        size = f"{self.batch:,} x {self.length:,}" if self.length else f"{self.batch:,}"
        self._effort.report(f"{activity} a batch of {size}")


class Bracket(NamedTuple):
    """The largest trial that was found to fit, and the smallest that was found not to."""

    fitting: Trial | None
    failing: Trial | None


def find_largest(trial_of: Callable[[int], Trial], most: int, effort: Effort) -> Bracket:
    """Search the sizes from 1 to `most` for the largest that fits.

    The planner's model narrows the search, and each compile then corrects the model by its error. Once time
    is up, size 1 is tried if nothing has fitted yet.
    """
    trial_of = lru_cache(maxsize=1)(trial_of)  # The last size that is modelled is the first that is compiled.
    modelled, size = dict[int, float](), 1
    while size not in modelled and len(modelled) < _MOST_FORECASTS:
        modelled[size] = trial_of(size).modelled_load
        if size > 1 and _NEARLY_FULL[0] <= modelled[size] <= _NEARLY_FULL[1]:
            break
        size = _next_size(modelled, most)
    compiled, low, high, bracket = dict[int, float](), 0, most + 1, Bracket(None, None)
    while True:
        trial = trial_of(size)
        try:
            compiled[size] = trial.load
        except HlopassError:  # The compiler has limits of its own, such as on an array's elements.
            if size == 1:
                raise
            compiled[size] = _LOAD_IF_REFUSED
        if compiled[size] <= 1:
            low, bracket = size, bracket._replace(fitting=trial)
        else:
            high, bracket = size, bracket._replace(failing=trial)
        if low + _step_at(low) >= high or (low and not effort.allows(1)):
            return bracket
        error = compiled[size] / trial.modelled_load
        guesses = {other: load * error for other, load in modelled.items()}
        loads = compiled if bracket.fitting and len(compiled) > 1 else guesses | compiled
        size = _next_size(loads, min(most, _REACH_OF_A_COMPILE * size)) if effort.allows(1) else 1
        size = max(low + _step_at(low), _rounded(min(size, high - 1)))


def _next_size(loads: dict[int, float], most: int) -> int:
    """Return the size at which the loads would be just full, if they grow in a line between those known."""
    sizes = sorted(loads)
    if not (within := [size for size in sizes if loads[size] <= 1]):
        return 1 if sizes[0] == 1 else _rounded(sizes[0] // 2)
    at = min(sizes.index(within[-1]), len(sizes) - 2)  # With one size it is -1, and both ends are that size.
    smaller, larger = sizes[at], sizes[at + 1]
    reach = min(most, _REACH_OF_A_FORECAST * within[-1])
    if (growth := loads[larger] - loads[smaller]) <= 0:  # The fullest moment does not depend on the size yet.
        return _rounded(reach)
    crossing = smaller + (_AIM - loads[smaller]) * (larger - smaller) / growth
    return _rounded(max(1, min(reach, math.floor(crossing))))


def _step_at(size: int) -> int:
    """Return the distance from a size to the next that is tried."""
    return 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS)


def _rounded(size: int) -> int:
    return size - size % _step_at(size)
