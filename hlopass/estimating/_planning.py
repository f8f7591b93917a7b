"""Has the compiler judge each sizing, with more and with less recomputing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlopass.analysis import Step
from hlopass.compiling import format_bytes
from hlopass.errors import HlopassError
from hlopass.estimating._candidates import Candidate, Plan, RuledOut
from hlopass.estimating._estimate import estimate
from hlopass.estimating._figures import Estimate
from hlopass.estimating._globs import Spec, globs_of
from hlopass.estimating._sizings import Sizing, Sizings
from hlopass.ir import Module, require_module
from hlopass.pipeline import build_built_in
from hlopass.running import run
from hlopass.targets import Target

# If `optimize` overshoots the memory that it was given, it is tried with this part of what was free.
_SECOND_SHARE = 0.5
_MEBIBYTE = 1 << 20


def plan(module: Module, targets: Sequence[str], *, cache: bool = True) -> Plan:
    """Rank the targets, mesh sizes and amounts of recomputation with which a module fits, best first.

    For a module with no shardings, it chooses those and the number of micro-batches too. Each candidate has
    the compiler's memory and the modelled time of the module that its `pipeline` makes.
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


class Search:
    def __init__(self, module: Module, targets: Sequence[Target], *, cache: bool = True) -> None:
        for target in targets:
            if not target.is_offline and target.name != "cpu":
                raise HlopassError(
                    f"a plan needs hardware by name, such as v5e:2x4 or h100:16, not '{target}'"
                )
        self._module, self._cache = module, cache
        sizings = Sizings(module, list(dict.fromkeys(targets)))
        self.ruled_out, self.sizings = sizings.ruled_out, sizings.possible

    def judge(self, sizing: Sizing) -> list[Candidate]:
        """Try the least memory, and if that fits, the fastest program for the memory that there is."""
        passes = build_built_in("optimize")
        # Up to the choice of attention's kernel, the passes do the same for every target.
        split = [each.name for each in passes].index("raise-attention")
        raising, lowering = build_built_in("raise-attention{lower=false},lower-attention")
        common = run(self._module, [*build_built_in(str(sizing)), *passes[:split], raising])
        globs, is_training = globs_of(common), Step.of(common).is_training

        def judged(target: Target, memory: str) -> Candidate:
            setting = f"set-target{{target={target.name} memory={memory}}}"
            module = run(common, [*build_built_in(setting), lowering, *passes[split + 1 :]])
            found = estimate(module, target.name, slices=target.slices, cache=self._cache)
            strategy = f"Run it with {sizing.summary}{_recomputing(memory) if is_training else ''}."
            return _candidate(found, sizing, ",".join([setting, *sizing.passes, "optimize"]), strategy, globs)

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


def _recomputing(memory: str) -> str:
    return ", and recompute " + ("all that it can" if memory == "least" else "only what does not fit")


def _candidate(
    found: Estimate, sizing: Sizing, pipeline: str, strategy: str, globs: dict[str, Spec]
) -> Candidate:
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
        strategy=strategy,
        shardings=globs,
    )
