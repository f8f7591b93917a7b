"""Runs a function under JAX's profiler, and shares the time out among the instructions that ran."""

from __future__ import annotations

import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from hlopass.errors import HlopassError

_INSTRUCTION = re.compile(r"%?([\w.-]*)")


class Interval(NamedTuple):
    """One run of an instruction, in seconds."""

    name: str
    start: float
    end: float


def traced_intervals(run: Callable[[], object], names: Container[str]) -> list[Interval]:
    """Call `run`, and return when each of the named instructions ran, on any device."""
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 2  # jax 0.7 defaults to a level that leaves out a CPU's instructions.
    with tempfile.TemporaryDirectory(prefix="hlopass-") as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")
        try:
            with jax.profiler.trace(folder, profiler_options=options):
                run()
        except RuntimeError as error:
            raise HlopassError(f"JAX's profiler failed: {error}") from None
        [path] = Path(folder).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(path)).planes)
        # With an accelerator, the host's events say only when an instruction was launched.
        on_devices = [plane for plane in planes if plane.name.startswith("/device:")]
        return [interval for plane in on_devices or planes for interval in _intervals_in(plane, names)]


def _intervals_in(plane: Any, names: Container[str]) -> list[Interval]:
    """Return one plane's intervals. On a CPU, one whose work goes to other threads ends at a later event."""
    started: list[tuple[Interval, object]] = []
    ends: dict[object, float] = {}
    for event in (event for line in plane.lines for event in line.events):
        facts, start, end = dict(event.stats), event.start_ns / 1e9, event.end_ns / 1e9
        if event.name.startswith("end: "):
            ends[facts.get("_c", event.name)] = end
        elif (named := _INSTRUCTION.match(facts.get("hlo_op", event.name))) and named[1] in names:
            started.append((Interval(named[1], start, end), facts.get("_p")))
    return [interval._replace(end=max(interval.end, ends.get(link, 0))) for interval, link in started]


def shared_out(runs: Iterable[Interval]) -> dict[str, float]:
    """Divide each moment equally among the instructions that are running, so that the sum is wall time."""
    changes = sorted(change for name, start, end in runs for change in ((start, 1, name), (end, -1, name)))
    seconds, running, last = defaultdict[str, float](float), Counter[str](), 0.0
    for moment, change, name in changes:
        if (total := running.total()) > 0:
            for instruction, count in running.items():
                seconds[instruction] += (moment - last) * count / total
        running[name] += change
        if not running[name]:
            del running[name]
        last = moment
    return seconds
