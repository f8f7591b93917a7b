"""Lists the sizings that are worth the compiler's time, and has it judge each."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlopass.analysis import Survey
from hlopass.compiling import format_bytes, least_argument_bytes
from hlopass.errors import HlopassError
from hlopass.estimating._candidates import Candidate, Plan, RuledOut
from hlopass.estimating._estimate import estimate
from hlopass.estimating._figures import Estimate
from hlopass.ir import Module, require_module
from hlopass.passes.resize_mesh import obstacles_to_resizing
from hlopass.pipeline import Pass, PassRecord, build_built_in
from hlopass.running import run
from hlopass.sharding import Mesh, Sharding
from hlopass.targets import Target

_RECOMPUTING = "rematerialize"
# The parts of the free memory to spend on saved activations. The second is tried if the first does not fit.
_SHARES = (0.85, 0.4)
_MEBIBYTE = 1 << 20
_BUDGET_STEP = 256 * _MEBIBYTE


def plan(module: Module, targets: Sequence[str], *, cache: bool = True) -> Plan:
    """Rank the targets, mesh sizes and amounts of recomputation with which a module fits, best first.

    Each candidate has the compiler's memory and the modelled time of the module that its `pipeline` makes.
    """
    require_module(module)
    names = [targets] if isinstance(targets, str) else targets
    search, found = Search(module, list(map(Target.parse, names)), cache=cache), list[Candidate | RuledOut]()
    errors = []
    for sizing in search.sizings:
        try:
            found += search.judge(sizing)
        except HlopassError as error:
            errors.append(error)
            found += sizing.ruled_out(error.message)
    if errors and len(errors) == len(search.sizings):
        raise errors[0]
    return Plan.of([*found, *search.ruled_out])


class Sizing(NamedTuple):
    """A size for each axis of the module's mesh."""

    sizes: dict[str, int]
    targets: list[Target]
    """The pods that have this many devices. They share the passes' work."""

    def ruled_out(self, reason: str) -> list[RuledOut]:
        return [RuledOut(target.name, self.sizes, reason) for target in self.targets]

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())


class Search:
    def __init__(self, module: Module, targets: Sequence[Target], *, cache: bool = True) -> None:
        for target in targets:
            if not target.is_offline:
                raise HlopassError(f"a plan needs TPU topologies such as v5e:2x4, not '{target}'")
        self._module, self._cache = module, cache
        self._shardy = run(module, "normalize-shardings{sharding=shardy}")
        self._mesh = Survey.of(self._shardy).mesh or Mesh()
        self.ruled_out: list[RuledOut] = []
        self.sizings = self._possible_sizings(list(dict.fromkeys(targets)))
        """The ones to judge."""

    def _possible_sizings(self, targets: Sequence[Target]) -> list[Sizing]:
        sizings: dict[Mesh, Sizing] = {}
        too_large: dict[float, tuple[Sizing, RuledOut]] = {}
        for target in targets:
            # A module without a mesh runs on one chip of any pod.
            for sizes in _factorizations(
                list(self._mesh.shape), target.device_count if self._mesh.axes else 1
            ):
                mesh = Mesh(sizes)
                if obstacle := next(obstacles_to_resizing(self._shardy, self._mesh, mesh), None):
                    self.ruled_out.append(RuledOut(target.name, sizes, obstacle.message))
                elif (
                    least := least_argument_bytes(self._shardy.main, mesh.size, partial(_parts_on, mesh))
                ) > target.chip.memory:
                    reason = f"the arguments alone take {format_bytes(least)} on each chip"
                    self.ruled_out.append(RuledOut(target.name, sizes, reason))
                    too_large[least / target.chip.memory] = (Sizing(sizes, [target]), self.ruled_out[-1])
                else:
                    sizings.setdefault(mesh, Sizing(sizes, [])).targets.append(target)
        if too_large and not sizings:  # The compiler can still say how near the nearest is.
            nearest, verdict = too_large[min(too_large)]
            self.ruled_out.remove(verdict)
            return [nearest]
        # A larger pod has memory to spare, and so more budgets to try. The long tasks should start first.
        return [sizings[mesh] for mesh in sorted(sizings, key=lambda mesh: -mesh.size)]

    def judge(self, sizing: Sizing) -> list[Candidate]:
        """Recompute every layer, and then spend the memory that is left on recomputing less."""
        common = self._after(self._module, _split(_pipeline(sizing, 0))[0], sizing)[0]
        modules: dict[int, tuple[Module, bool]] = {}

        def candidates(target: Target) -> Iterator[Candidate]:
            def judged(budget: int) -> Candidate:
                pipeline = _pipeline(sizing, budget)
                if budget not in modules:
                    modules[budget] = self._after(common, _split(pipeline)[1], sizing)
                found = estimate(modules[budget][0], target.name, slices=target.slices, cache=self._cache)
                return _candidate(found, sizing, pipeline)

            yield (least := judged(0))
            free = least.capacity_bytes - least.peak_bytes if modules[0][1] else 0
            for budget in (int(share * free) // _BUDGET_STEP * _BUDGET_STEP for share in _SHARES):
                if budget <= 0:
                    return
                yield (tried := judged(budget))
                if tried.fits:
                    return

        return [each for target in sizing.targets for each in candidates(target)]

    @staticmethod
    def _after(module: Module, passes: Sequence[Pass], sizing: Sizing) -> tuple[Module, bool]:
        """Return the module after the passes, and whether any layer was recomputed."""
        records: list[PassRecord] = []
        result = run(module, passes, target=sizing.targets[0].name, after_pass=records.append)
        return result, any(each.name == _RECOMPUTING and each.changed for each in records)


def _factorizations(names: Sequence[str], device_count: int) -> Iterator[dict[str, int]]:
    """Yield each way to give the axes sizes whose product is the number of devices."""
    if not names:
        yield from [{}] if device_count == 1 else []
        return
    for size in range(device_count, 0, -1):
        if device_count % size == 0:
            yield from ({names[0]: size, **rest} for rest in _factorizations(names[1:], device_count // size))


def _parts_on(mesh: Mesh, sharding: Sharding) -> int:
    return math.prod(
        mesh.shape.get(name, 1) for name in {axis.name for dim in sharding.dims for axis in dim.axes}
    )


def _pipeline(sizing: Sizing, budget: int) -> str:
    resizing = f"resize-mesh{{sizes={sizing}}}," if sizing.sizes else ""
    return f"{resizing}optimize" + (f"{{{_RECOMPUTING}.budget={budget // _MEBIBYTE}M}}" if budget else "")


def _split(pipeline: str) -> tuple[list[Pass], list[Pass]]:
    """Return the passes that all budgets share, and the rest."""
    passes = build_built_in(pipeline)
    first = [each.name for each in passes].index(_RECOMPUTING)
    return passes[:first], passes[first:]


def _candidate(found: Estimate, sizing: Sizing, pipeline: str) -> Candidate:
    return Candidate(
        target=found.target,
        mesh=sizing.sizes,
        pipeline=pipeline,
        fits=found.fits,
        peak_bytes=found.peak_bytes,
        capacity_bytes=found.capacity_bytes,
        step_seconds=found.step_seconds,
        mfu=found.time.mfu,
        bound=found.time.bound,
        largest=next(iter(found.by_category.items()), ("nothing", 0)),
        findings=tuple(
            f"{format_bytes(each.bytes)}: {each.message}; {each.remedy}" for each in found.findings
        ),
        known_seconds=found.time.seconds,
    )
