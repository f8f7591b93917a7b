"""A plan's rows, as the terminal and the page both show them."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Mapping

from hlopass.planning import Candidate, Plan
from hlopass.render._text import format_seconds, paragraphs, table
from hlopass.support import format_bytes

COLUMNS = ("row", "pod", "mesh", "memory a chip", "modelled step", "MFU", "bound by", "strategy")


def plan_text(title: str, plan: Plan) -> str:
    numbered = list(enumerate(plan.candidates, 1))
    by_mesh = {sizes(candidate.mesh): settings(candidate) for candidate in plan.candidates}
    tables = [
        table(title, [COLUMNS, *itertools.starmap(row, numbered)] if numbered else []),
        table("pipelines", ((number, candidate.pipeline) for number, candidate in numbered)),
        *(table(f"shardings for {mesh}", zip(lines)) for mesh, lines in by_mesh.items()),
        table("ruled out", ruled_out_rows(plan)),
    ]
    if plan.fits:
        tables.append(table("the best, by the model of time", [[command(title, plan.candidates[0])]]))
    elif plan.candidates:
        nearest = plan.candidates[0]
        category, size = nearest.largest
        largest = f"the largest part of its peak is {category}, with {format_bytes(size)}"
        reasons = [shortfall(nearest), largest, *nearest.findings]
        tables.append(table("nothing fits; the nearest", zip(reasons)))
    else:
        tables.append("nothing fits: no mesh of these pods suits the module")
    return paragraphs(*tables)


def sizes(mesh: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in mesh.items()) or "none"


def row(number: int, candidate: Candidate) -> list[str]:
    memory = f"{format_bytes(candidate.peak_bytes)} of {format_bytes(candidate.capacity_bytes)}"
    step = "unknown" if candidate.step_seconds is None else format_seconds(candidate.step_seconds)
    time = [step, f"{candidate.mfu:.0%}", candidate.bound] if candidate.fits else ["does not fit", "", ""]
    return [str(number), candidate.target, sizes(candidate.mesh), memory, *time, candidate.strategy]


def ruled_out_rows(plan: Plan) -> list[tuple[str, str, str]]:
    return [(row.target, sizes(row.mesh), row.reason.partition("\n")[0]) for row in plan.ruled_out]


def command(path: str, candidate: Candidate) -> str:
    return shlex.join(["hlopass", "run", path, "--passes", candidate.pipeline, "--target", candidate.target])


def settings(candidate: Candidate) -> list[str]:
    """Return lines of Python, which are arguments for `hlopass.torch`."""
    globs = [f"    {glob!r}: {spec!r}," for glob, spec in candidate.shardings.items()]
    return [f"mesh={candidate.mesh!r}, shardings={{", *globs, "}"] if globs else []


def verdict(plan: Plan) -> str:
    if not plan.candidates:
        return "Nothing fits: no mesh of these pods suits the module."
    first = plan.candidates[0]
    if first.fits:
        return f"The best is on {first.target}. {first.strategy}"
    return f"Nothing fits. The nearest: {shortfall(first)}."


def shortfall(candidate: Candidate) -> str:
    lacking = candidate.peak_bytes - candidate.capacity_bytes
    need = f"{format_bytes(lacking)} more on each chip" if lacking > 0 else "more than its host has"
    return f"{candidate.target} with {sizes(candidate.mesh)} needs {need}"
