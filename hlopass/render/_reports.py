"""A compile report as labelled figures, for both the text and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from hlopass.compiling import Memory, Report
from hlopass.errors import abridged
from hlopass.render._summary import sharding_text
from hlopass.render._text import table
from hlopass.support import format_bytes


def report_text(title: str, reports: Mapping[str, Report | None]) -> str:
    """Return a table with a column for each target. None stands for one that the program does not fit."""
    columns = [
        figures(report) if report else {"memory per device": "does not fit"} for report in reports.values()
    ]
    fullest_first = sorted(columns, key=len, reverse=True)
    labels = list(dict.fromkeys(label for column in fullest_first for label in column))
    labels.sort(key=lambda label: label == "compile time")
    rows = ([label, *(column.get(label, "-") for column in columns)] for label in labels)
    text = table(title, [["target", *reports], *rows])
    [only, *others] = reports.values()
    shardings = table("shardings", layouts(only)) if only and not others else ""
    return f"{text}\n{shardings}" if shardings else text


def memory_parts(memory: Memory) -> dict[str, int]:
    """Return the parts that add up to the total."""
    outputs = "outputs, less donated" if memory.aliased else "outputs"
    held = {"arguments": memory.arguments, outputs: memory.outputs - memory.aliased}
    temporaries = max(0, memory.total - sum(held.values()) - memory.code)
    return {**held, "temporaries": temporaries, "code": memory.code}


def figures(report: Report) -> dict[str, str]:
    memory, share = report.memory, ""
    if memory.capacity:
        share = f" of {format_bytes(memory.capacity)} ({memory.total / memory.capacity:.1%})"
    slices = f" in {report.slices} slices" if report.slices > 1 else ""
    return {
        "devices": f"{report.num_devices} x {report.device_kind}{slices}",
        "device order": abridged(",".join(map(str, report.device_assignment)), 48),
        "memory per device": format_bytes(memory.total) + share,
        **{f"  {name}": format_bytes(size) for name, size in memory_parts(memory).items()},
        "host memory": format_bytes(memory.host),
        "FLOPs per device": "unknown" if report.flops is None else f"{report.flops:.3g}",
        "collectives": str(sum(collective.count for collective in report.collectives)),
        **{f"  {sent.kind}": f"{sent.count}, {format_bytes(sent.bytes)}" for sent in report.collectives},
        "compile time": f"{report.compile_seconds:.1f} s (cache {report.cache})",
    }


def layouts(report: Report) -> list[tuple[str, str, str]]:
    """Return the arguments and results, with those of one type, sharding and memory kind on one row."""
    rows = []
    for kind, buffers in (("arg", report.arguments), ("result", report.results)):
        keys = [(buffer.type, buffer.sharding, buffer.memory_kind) for buffer in buffers]
        for key, count in Counter(keys).items():
            index = keys.index(key)
            buffer = buffers[index]
            name = f" ({buffer.name})" if buffer.name else ""
            more = f" and {count - 1} more" if count > 1 else ""
            sharding = sharding_text(report.sharding_of(buffer))
            if buffer.memory_kind != "device" and buffer.memory_kind not in sharding:
                sharding += f" in {buffer.memory_kind}"
            rows.append((f"{kind} {index}{name}{more}", buffer.type, sharding))
    return rows
