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
from hlopass.pipeline import build_built_in
from hlopass.running import run
from hlopass.sharding import Mesh, Sharding
from hlopass.targets import Target, memory_of

# The passes before this one do the same for every target.
_FIRST_FOR_A_TARGET = "lower-attention"
# If `optimize` overshoots the memory that it was given, it is tried with this part of what was free.
_SECOND_SHARE = 0.5
_MEBIBYTE = 1 << 20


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
            if not target.is_offline and target.name != "cpu":
                raise HlopassError(
                    f"a plan needs hardware by name, such as v5e:2x4 or h100:16, not '{target}'"
                )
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
            # A module without a mesh runs on one chip of any pod, and a CPU simulates as many as it has.
            count = target.device_count if self._mesh.axes and target.is_offline else self._mesh.size
            memory = memory_of(target) or math.inf
            for sizes in _factorizations(list(self._mesh.shape), count):
                mesh = Mesh(sizes)
                if obstacle := next(obstacles_to_resizing(self._shardy, self._mesh, mesh), None):
                    self.ruled_out.append(RuledOut(target.name, sizes, obstacle.message))
                elif (
                    least := least_argument_bytes(self._shardy.main, mesh.size, partial(_parts_on, mesh))
                ) > memory:
                    reason = f"the arguments alone take {format_bytes(least)} on each chip"
                    self.ruled_out.append(RuledOut(target.name, sizes, reason))
                    too_large[least / memory] = (Sizing(sizes, [target]), self.ruled_out[-1])
                else:
                    sizings.setdefault(mesh, Sizing(sizes, [])).targets.append(target)
        if too_large and not sizings:  # The compiler can still say how near the nearest is.
            nearest, verdict = too_large[min(too_large)]
            self.ruled_out.remove(verdict)
            return [nearest]
        # A larger pod has memory to spare, and so more to try. The long tasks should start first.
        return [sizings[mesh] for mesh in sorted(sizings, key=lambda mesh: -mesh.size)]

    def judge(self, sizing: Sizing) -> list[Candidate]:
        """Try the least memory, and if that fits, the fastest program for the memory that there is."""
        passes = build_built_in("optimize")
        first = [each.name for each in passes].index(_FIRST_FOR_A_TARGET)
        resizing = f"resize-mesh{{sizes={sizing}}}," if sizing.sizes else ""
        common = run(self._module, [*build_built_in(resizing.rstrip(",")), *passes[:first]])

        def judged(target: Target, memory: str) -> Candidate:
            setting = f"set-target{{target={target.name} memory={memory}}}"
            module = run(common, [*build_built_in(setting), *passes[first:]])
            found = estimate(module, target.name, slices=target.slices, cache=self._cache)
            return _candidate(found, sizing, f"{setting},{resizing}optimize")

        def candidates(target: Target) -> Iterator[Candidate]:
            yield (least := judged(target, "least"))
            free = least.capacity_bytes - least.peak_bytes
            for share in (1, _SECOND_SHARE) if free > 0 else ():
                tried = judged(target, f"{int(least.peak_bytes + share * free) // _MEBIBYTE}M")
                if (tried.peak_bytes, tried.known_seconds) != (least.peak_bytes, least.known_seconds):
                    yield tried
                if tried.fits:
                    return

        return [each for target in sizing.targets for each in candidates(target)]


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
