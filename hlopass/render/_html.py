"""Offline pages. Jinja escapes every name from the module, and only the page's own script may run."""

from __future__ import annotations

import base64
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from hlopass.compiling import Report
from hlopass.estimating import Estimate, Profile
from hlopass.planning import Plan
from hlopass.render import _charts, _estimates, _plans, _profiles, _reports
from hlopass.render._summary import PortRow, Summary, sharding_text
from hlopass.sharding import Sharding
from hlopass.support import atomic_write, format_bytes

_MOST_PICTURES = 48
_MOST_TILES_A_SIDE = 16
_MOST_DEVICES_A_TILE = 8
_MOST_FUNCTIONS = 200
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN_WIDTH, _ROW_HEIGHT = 210, 28, 290, 40


class Picture(NamedTuple):
    title: str
    caption: str
    rows: list[list[tuple[str, int]]]
    """For each tile, its devices and its hue."""


class Box(NamedTuple):
    name: str
    x: int
    y: int


def write_plan(path: str, title: str, plan: Plan) -> None:
    plot = _charts.plot_of(plan.candidates) if plan.candidates else None
    _write(path, "plan", title=title, plan=plan, plot=plot)


def _write(path: str, template: str, **values: object) -> None:
    script = Path(__file__).with_name("sorting.js").read_text()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hlopass.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(bytes=format_bytes)
    environment.globals.update(script=script, script_digest=digest, format_bytes=format_bytes, charts=_charts)
    environment.globals.update(estimates=_estimates, plans=_plans, profiles=_profiles, reports=_reports)
    page = environment.get_template(f"{template}.html.jinja").render(values)
    with atomic_write(path) as stream:
        stream.write(page.encode(errors="replace"))


def write_page(
    path: str,
    summary: Summary,
    report: Report | None,
    estimate: Estimate | None,
    profile: Profile | None = None,
) -> None:
    """Write the page of a module, with whatever is known of its compile, its estimate and its profile."""
    drawable = [
        (sharding, count)
        for sharding, count in summary.shardings.items()
        if sharding.mesh.axes and not sharding.fully_manual
    ]
    boxes = _lay_out(summary.calls)
    _write(
        path,
        "page",
        title=summary.source,
        summary=summary,
        port_groups=_by_layer(summary.ports),
        estimate=estimate,
        profile=profile,
        pictures=list(itertools.starmap(_picture, drawable[:_MOST_PICTURES])),
        undrawn=max(0, len(drawable) - _MOST_PICTURES),
        boxes=boxes,
        edges=[
            (boxes[caller], boxes[callee], count)
            for caller in boxes
            for callee, count in summary.calls[caller].items()
            if callee in boxes
        ],
        box_width=_BOX_WIDTH,
        box_height=_BOX_HEIGHT,
        report=report,
    )


def _by_layer(ports: Sequence[PortRow]) -> dict[str, list[PortRow]]:
    """Group ports by the first number in their names and the word before it. State so joins its weights."""
    groups: dict[str, list[PortRow]] = {}
    for port in ports:
        words = re.findall(r"[^\W_]+", port.name)
        end = next((count for count, word in enumerate(words, 1) if word.isdigit()), 0)
        kind = "Arguments" if port.label.startswith("arg") else "Results"
        groups.setdefault(f"{kind}: {' '.join(words[:end][-2:])}" if end else kind, []).append(port)
    return groups


def _picture(sharding: Sharding, uses: int) -> Picture:
    """Draw a sharding's tiles. The last split dimension runs across, and the others down."""
    tiles = sharding.tiles
    split = [index for index, count in enumerate(tiles) if count > 1]
    across = [] if split == [0] and len(tiles) > 1 else split[-1:]
    down = [index for index in split if index not in across]
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, slices in sharding.device_slices(tiles).items():
        holders.setdefault(tuple(slices[index].start for index in split), []).append(device)
    width = math.prod(tiles[index] for index in across)
    cells = [
        (_device_list(devices), round(320 * at / len(holders)) + 20)
        for at, (_, devices) in enumerate(sorted(holders.items()))
    ]
    rows = [cells[start : start + min(width, _MOST_TILES_A_SIDE)] for start in range(0, len(cells), width)]
    directions = [
        f"dimension {', '.join(map(str, dims))} {way}"
        for dims, way in ((down, "down"), (across, "across"))
        if dims
    ]
    caption = [*(directions or ["replicated"]), f"written {uses} times"]
    if max(width, len(rows)) > _MOST_TILES_A_SIDE:
        caption.append(f"a corner of {len(cells):,} tiles")
    return Picture(sharding_text(sharding), "; ".join(caption), rows[:_MOST_TILES_A_SIDE])


def _device_list(devices: list[int]) -> str:
    more = f" +{len(devices) - _MOST_DEVICES_A_TILE}" if devices[_MOST_DEVICES_A_TILE:] else ""
    return ", ".join(map(str, devices[:_MOST_DEVICES_A_TILE])) + more


def _lay_out(calls: dict[str, Counter[str]]) -> dict[str, Box]:
    """Place each function one column to the right of its deepest caller."""
    depths = dict.fromkeys(calls, 0)
    for caller in reversed(calls):
        for callee in calls[caller]:
            depths[callee] = max(depths[callee], depths[caller] + 1)
    filled: Counter[int] = Counter()
    boxes = {}
    for name in sorted(calls, key=depths.__getitem__)[:_MOST_FUNCTIONS]:
        boxes[name] = Box(name, 1 + depths[name] * _COLUMN_WIDTH, 1 + filled[depths[name]] * _ROW_HEIGHT)
        filled[depths[name]] += 1
    return boxes
