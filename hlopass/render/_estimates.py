"""An estimate as labelled figures and rows, for both the text and the page."""

from __future__ import annotations

from hlopass.errors import abridged
from hlopass.estimating import CollectiveCost, Estimate, StepTime, module_of
from hlopass.render._text import LISTED_ROWS, format_seconds, paragraphs, size_rows, table
from hlopass.support import format_bytes


def estimate_text(title: str, estimate: Estimate) -> str:
    findings = (
        row
        for finding in estimate.findings
        for row in (
            (format_bytes(finding.bytes), finding.message),
            ("", f"at {finding.location} {finding.scope}"),
            ("", f"remedy: {finding.remedy}"),
        )
    )
    return paragraphs(
        f"{title} {verdict(estimate)} (cache {estimate.cache})",
        table("assumed", zip(assumptions(estimate))),
        table("findings", findings),
        table("the peak, by category", size_rows(memory_by_category(estimate))),
        table("on the host", size_rows(estimate.host_by_category)),
        table("by module", size_rows(estimate.by_module)),
        table("by layer", size_rows({name: size for name, size in estimate.by_layer.items() if name})),
        table("largest buffers", buffer_rows(estimate, LISTED_ROWS)),
        table("time, modelled and not measured", time_figures(estimate).items()),
        table("collectives", collective_rows(estimate, LISTED_ROWS)),
    )


def verdict(estimate: Estimate) -> str:
    peak, capacity = format_bytes(estimate.peak_bytes), format_bytes(estimate.capacity_bytes)
    outcome = "fits" if estimate.fits else "does not fit"
    text = f"{outcome} on {estimate.target}: {peak} of {capacity} on each chip"
    if not estimate.host_bytes:
        return text
    needed, share = format_bytes(estimate.host_bytes), format_bytes(estimate.host_capacity_bytes)
    if estimate.host_bytes > estimate.host_capacity_bytes:
        return f"{text}, and the host cannot hold {needed} for each, as it has {share}"
    return f"{text}, and {needed} of {share} on the host for each"


def assumptions(estimate: Estimate) -> list[str]:
    """Return what the capacity of a card that is not attached takes for granted."""
    if estimate.allocator_share is None:
        return []
    found = [f"XLA_PYTHON_CLIENT_MEM_FRACTION={estimate.allocator_share:g}, where JAX's default is 0.75"]
    if estimate.workspace_bytes:
        found.append(f"cuDNN's attention takes {format_bytes(estimate.workspace_bytes)} beside the peak")
    return found


def memory_by_category(estimate: Estimate) -> dict[str, int]:
    gaps = {"gaps between buffers": estimate.unused_bytes} if estimate.unused_bytes else {}
    return estimate.by_category | gaps


def time_parts(time: StepTime) -> dict[str, float]:
    parts = {"compute": time.compute_seconds, "memory": time.memory_seconds, "network": time.network_seconds}
    return parts | {"transfer": time.transfer_seconds} if time.transfer_bytes else parts


def time_figures(estimate: Estimate) -> dict[str, str]:
    time, loops = estimate.time, estimate.unknown_loops
    step = f"{format_seconds(time.seconds)}, bound by {time.bound}"
    unknown = (
        {"trip count": f"unknown for the loop at {loops[0]}, so the figures count it once"} if loops else {}
    )
    return unknown | {
        "step": f"unknown; one iteration takes {step}" if loops else step,
        "MFU": f"{time.mfu:.1%}",
        "FLOPs": f"{time.flops:.3g}",
        "HBM traffic": format_bytes(time.traffic_bytes),
        **({"host traffic": format_bytes(time.transfer_bytes)} if time.transfer_bytes else {}),
        **{f"{name} time": format_seconds(seconds) for name, seconds in time_parts(time).items()},
    }


def buffer_rows(estimate: Estimate, limit: int) -> list[tuple[str, ...]]:
    return [
        (
            format_bytes(buffer.bytes),
            buffer.shape,
            buffer.category,
            abridged(buffer.name, 56),
            buffer.scope,
            buffer.location,
        )
        for buffer in estimate.buffers[:limit]
    ]


def collective_rows(estimate: Estimate, limit: int) -> list[tuple[str, ...]]:
    """Return a row for the collectives of one kind and axes, in the same module of every layer."""
    groups: dict[tuple[str, tuple[str, ...], str], list[CollectiveCost]] = {}
    for cost in estimate.collectives:
        groups.setdefault((cost.kind, cost.axes, module_of(cost.scope) or cost.location), []).append(cost)
    ranked = sorted(groups.values(), key=lambda alike: -sum(cost.seconds for cost in alike))
    return [
        (
            format_seconds(sum(cost.seconds for cost in alike)),
            alike[0].kind,
            ", ".join(alike[0].axes),
            f"{sum(cost.count for cost in alike):,} x",
            format_bytes(sum(cost.bytes for cost in alike)),
            module_of(alike[0].scope),
            alike[0].location,
        )
        for alike in ranked[:limit]
    ]
