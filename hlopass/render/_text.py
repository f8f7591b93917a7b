"""Summaries and reports as aligned plain text, which pipes and logs keep intact."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence

from hlopass.compiling import Report, format_bytes
from hlopass.estimating import Candidate, Estimate, Plan, Profile
from hlopass.render._estimates import (
    NO_SCOPE,
    buffer_rows,
    collective_rows,
    format_seconds,
    memory_by_category,
    time_figures,
    verdict,
)
from hlopass.render._figures import figures, layouts
from hlopass.render._profiles import COLUMNS, line_rows, module_rows, step_figures
from hlopass.render._summary import Summary, sharding_text

_LISTED = 8


def _table(title: str, rows: Iterable[Sequence[object]]) -> str:
    """A name from a module must not be able to move the cursor, so what does not print is escaped."""
    cells = [[text if text.isprintable() else repr(text)[1:-1] for text in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = (
        "  ".join(["", *(cell.ljust(width) for cell, width in zip(row, widths) if width)]) for row in cells
    )
    return "\n".join([title, *map(str.rstrip, lines)]) if cells else ""


def summary_text(summary: Summary) -> str:
    sites = (
        (site.name, f"{site.uses} x", site.signature, site.statics, f"kernel: {site.kernel}")
        for site in summary.sites
    )
    tables = [
        _table(summary.source, summary.facts.items()),
        _table("signature", (port[:-1] for port in summary.ports)),
        _table("shardings", ((count, sharding_text(each)) for each, count in summary.shardings.items())),
        _table("call sites", sites),
        _table(
            f"ops in {len(summary.calls)} functions", ((count, name) for name, count in summary.op_counts)
        ),
    ]
    return "\n\n".join(filter(None, tables))


def report_text(title: str, reports: Mapping[str, Report | None]) -> str:
    """One column for each target. None stands for a target that the program does not fit."""
    columns = [
        figures(report) if report else {"memory per device": "does not fit"} for report in reports.values()
    ]
    labels = list(
        dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    )
    labels.sort(key=lambda label: label == "compile time")
    rows = [
        ["target", *reports],
        *([label, *(column.get(label, "-") for column in columns)] for label in labels),
    ]
    [only, *others] = reports.values()
    return "\n".join(
        filter(None, [_table(title, rows), _table("shardings", layouts(only)) if only and not others else ""])
    )


def estimate_text(title: str, estimate: Estimate) -> str:
    def sizes(sums: Mapping[str, int]) -> list[tuple[str, str]]:
        return [(format_bytes(size), name or NO_SCOPE) for name, size in sums.items()][:_LISTED]

    findings = (
        row
        for each in estimate.findings
        for row in (
            (format_bytes(each.bytes), each.message),
            ("", f"at {each.location} {each.scope}"),
            ("", f"remedy: {each.remedy}"),
        )
    )
    tables = [
        f"{title} {verdict(estimate)} (cache {estimate.cache})",
        _table("findings", findings),
        _table("the peak, by category", sizes(memory_by_category(estimate))),
        _table("by module", sizes(estimate.by_module)),
        _table("by layer", sizes({name: size for name, size in estimate.by_layer.items() if name})),
        _table("largest buffers", buffer_rows(estimate, _LISTED)),
        _table("time, modelled and not measured", time_figures(estimate).items()),
        _table("collectives", collective_rows(estimate, _LISTED)),
    ]
    return "\n\n".join(filter(None, tables))


def profile_text(title: str, profile: Profile) -> str:
    header = [each.lower() for each in COLUMNS]
    tables = [
        _table(title, step_figures(profile).items()),
        _table("by module", [[*header, "module"], *module_rows(profile, 2 * _LISTED)]),
        _table("by line", [[*header, "line"], *line_rows(profile, 2 * _LISTED)]),
    ]
    return "\n\n".join(tables)


def plan_text(title: str, plan: Plan) -> str:
    def sizes(mesh: Mapping[str, int]) -> str:
        return ",".join(f"{name}={size}" for name, size in mesh.items()) or "none"

    def row(each: Candidate) -> list[str]:
        memory = f"{format_bytes(each.peak_bytes)} of {format_bytes(each.capacity_bytes)}"
        step = "unknown" if each.step_seconds is None else format_seconds(each.step_seconds)
        time = [step, f"{each.mfu:.0%}", each.bound] if each.fits else ["does not fit", "", ""]
        return [each.target, sizes(each.mesh), memory, *time, each.pipeline]

    header = ["pod", "mesh", "memory a chip", "modelled step", "MFU", "bound by", "pipeline"]
    ruled_out = ((each.target, sizes(each.mesh), each.reason.partition("\n")[0]) for each in plan.ruled_out)
    tables = [
        _table(title, [header, *map(row, plan.candidates)] if plan.candidates else []),
        _table("ruled out", ruled_out),
    ]
    if plan.fits:
        best = plan.candidates[0]
        command = ["hlopass", "run", title, "--passes", best.pipeline, "--target", best.target]
        tables.append(_table("the best, by the model of time", [[shlex.join(command)]]))
    elif plan.candidates:
        nearest = plan.candidates[0]
        category, size = nearest.largest
        lacking = format_bytes(nearest.peak_bytes - nearest.capacity_bytes)
        lines = [
            f"{nearest.target} with {sizes(nearest.mesh)} needs {lacking} more on each chip",
            f"the largest part of its peak is {category}, with {format_bytes(size)}",
            *nearest.findings,
        ]
        tables.append(_table("nothing fits; the nearest", ([line] for line in lines)))
    else:
        tables.append("nothing fits: no mesh of these pods suits the module")
    return "\n\n".join(filter(None, tables))
