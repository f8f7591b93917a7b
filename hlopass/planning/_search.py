"""Has the compiler judge each layout, with the thriftiest schedule and with the fastest that fits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlopass.errors import HlopassError
from hlopass.estimating import describe_finding, estimate
from hlopass.ir import Module, require_module
from hlopass.manager import PassManager, Scheduler, run_up_to_schedule
from hlopass.pipeline import Context, MemoryLimit, SetTarget, build_pipeline, memory_limit_of
from hlopass.planning._candidates import Candidate, Plan, RuledOut
from hlopass.planning._globs import globs_of
from hlopass.planning._layouts import Layouts, MeshLayout
from hlopass.targets import Target


def plan(
    module: Module, targets: Sequence[str], *, memory: int | str | None = None, cache: bool = True
) -> Plan:
    """Rank the targets, mesh sizes and schedules with which a module fits, best first.

    For a module with no shardings, it chooses those and the number of micro-batches too. Each candidate has
    the compiler's memory and the modelled time of the module that its `pipeline` makes. `memory` is what may
    be used on each chip, as in `run`.
    """
    require_module(module)
    names = [targets] if isinstance(targets, str) else targets
    search = Search(module, list(map(Target.parse, names)), memory=memory, cache=cache)
    found, errors = list[Candidate | RuledOut](), list[HlopassError]()
    for layout in search.layouts:
        try:
            found += search.judge(layout)
        except HlopassError as error:
            errors.append(error)
            found.append(layout.ruled_out(error.message))
    if errors and len(errors) == len(search.layouts):
        raise errors[0]
    return Plan.of([*found, *search.ruled_out])


class Search:
    """The layouts that are worth judging. The command line judges them in parallel."""

    def __init__(
        self,
        module: Module,
        targets: Sequence[Target],
        *,
        memory: int | str | None = None,
        cache: bool = True,
    ) -> None:
        for target in targets:
            if not target.is_offline and target.name != "cpu":
                raise HlopassError(
                    f"a plan needs hardware by name, such as v5e:2x4 or h100:16, not '{target}'"
                )
        self._module, self._cache = module, cache
        self._memory = memory_limit_of(memory)
        layouts = Layouts(module, list(dict.fromkeys(targets)), self._memory)
        self.ruled_out, self.layouts = layouts.ruled_out, layouts.possible

    def judge(self, layout: MeshLayout) -> list[Candidate]:
        """Return the thriftiest schedule of a layout, and the fastest that fits if that is another."""
        target = layout.target
        manager = PassManager(Context(self._module.copy(), target, requested_memory=self._memory))
        rest = run_up_to_schedule(manager, build_pipeline([*layout.passes, "optimize"]))
        scheduler = Scheduler(manager, rest, partial(estimate, slices=target.slices, cache=self._cache))
        limits = {scheduler.best(): self._memory, scheduler.least(): MemoryLimit(0)}
        shardings, candidates = globs_of(manager.module), list[Candidate]()
        for schedule, memory in limits.items():
            found = scheduler.estimate(schedule)
            setting = SetTarget(target.name, memory)
            capacity = min(self._memory or found.capacity_bytes, found.capacity_bytes)
            candidates.append(
                Candidate(
                    target=found.target,
                    mesh=layout.sizes,
                    pipeline=",".join([str(setting), *layout.passes, "optimize"]),
                    fits=found.fits and found.peak_bytes <= capacity,
                    peak_bytes=found.peak_bytes,
                    capacity_bytes=capacity,
                    step_seconds=found.step_seconds,
                    mfu=found.time.mfu,
                    bound=found.time.bound,
                    largest=next(iter(found.by_category.items()), ("nothing", 0)),
                    findings=tuple(map(describe_finding, found.findings)),
                    known_seconds=found.time.seconds,
                    strategy=f"Run it with {layout.summary}, and {schedule}.",
                    shardings=shardings,
                )
            )
        return candidates
