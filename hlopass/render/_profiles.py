"""A profile as labelled figures and rows, for both the text and the page."""

from __future__ import annotations

from collections.abc import Callable

from hlopass.estimating import Profile, Timing, module_of
from hlopass.render._text import LISTED_ROWS, NO_SCOPE, format_seconds, paragraphs, table

COLUMNS = ("Measured", "Share", "Modelled", "Rate")


def profile_text(title: str, profile: Profile) -> str:
    header = [column.lower() for column in COLUMNS]
    return paragraphs(
        table(title, step_figures(profile).items()),
        table("by module", [[*header, "module"], *module_rows(profile, 2 * LISTED_ROWS)]),
        table("by line", [[*header, "line"], *line_rows(profile, 2 * LISTED_ROWS)]),
    )


def step_figures(profile: Profile) -> dict[str, str]:
    modelled = profile.estimate and profile.estimate.step_seconds
    busy = sum(timing.measured for timing in profile.timings)
    return {
        "devices": f"{profile.num_devices} x {profile.device_kind}",
        "measured step": f"{format_seconds(profile.step_seconds)}, the median of {profile.runs} runs",
        "in instructions": f"{format_seconds(busy)}, under the profiler",
        "modelled step": f"{format_seconds(modelled)}, or {modelled / profile.step_seconds:.2f} of it"
        if modelled
        else "unknown",
    }


def module_rows(profile: Profile, limit: int) -> list[tuple[str, ...]]:
    return _rows(profile, lambda timing: module_of(timing.scope) or NO_SCOPE)[:limit]


def line_rows(profile: Profile, limit: int) -> list[tuple[str, ...]]:
    return _rows(profile, lambda timing: timing.location)[:limit]


def _rows(profile: Profile, key: Callable[[Timing], str]) -> list[tuple[str, ...]]:
    groups: dict[str, list[Timing]] = {}
    for timing in profile.timings:
        groups.setdefault(key(timing), []).append(timing)
    sums = [
        (sum(timing.measured for timing in alike), sum(timing.modelled for timing in alike), name)
        for name, alike in groups.items()
    ]
    total = sum(timing.measured for timing in profile.timings) or 1
    return [
        (
            format_seconds(measured),
            f"{measured / total:.1%}",
            format_seconds(modelled) if profile.estimate else "",
            _rate(groups[name], measured),
            name,
        )
        for measured, modelled, name in sorted(sums, reverse=True)
    ]


def _rate(timings: list[Timing], seconds: float) -> str:
    """Return the FLOPs a second, or the bytes where there is no matmul. A slow form of an op shows in it."""
    flops, size = sum(timing.flops for timing in timings), sum(timing.bytes for timing in timings)
    if not seconds or not flops + size:
        return ""
    return f"{flops / seconds / 1e9:,.0f} GFLOP/s" if flops else f"{size / seconds / 1e9:,.1f} GB/s"
