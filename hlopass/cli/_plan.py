from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Any

import click

from hlopass.cli._batch import in_parallel, report_failures
from hlopass.cli._failures import Failure
from hlopass.cli._inputs import read_module, require_compilers
from hlopass.cli._options import PATH, jobs_option, json_option, no_cache_option
from hlopass.support import progress
from hlopass.targets import Target, core_count, cpu_row

# A job holds jax, and its worker holds the compiler. Together they were seen to take half of this.
_BYTES_FOR_A_JOB = 4 << 30


@click.command("plan")
@click.argument("path", type=PATH, metavar="IN")
@click.option(
    "--target",
    "targets",
    required=True,
    multiple=True,
    help="Hardware such as v5e:4x4 or h100:16, or cpu. Repeatable.",
)
@click.option(
    "--memory", metavar="least|SIZE", help="What may be used on each chip.  [default: what the target has]"
)
@no_cache_option("cache of estimates")
@click.option("--html", type=PATH, metavar="OUT.html", help="Plot time against memory, in one offline page.")
@jobs_option
@json_option
def command(
    path: str, targets: tuple[str, ...], html: str | None, jobs: int | None, as_json: bool, **settings: Any
) -> int:
    """Rank the pods, mesh sizes and schedules with which a module fits.

    For a module with no shardings, it chooses those and the number of micro-batches too. Each row is the
    compiler's memory and the modelled time of the module that its pipeline makes. Exits 1 if nothing fits.
    """
    from hlopass.planning import Candidate, Plan, RuledOut, Search
    from hlopass.render import plan_text, write_plan

    require_compilers(*targets)
    search = Search(read_module(path), list(map(Target.parse, targets)), **settings)
    jobs = jobs or max(1, int(min(core_count(), cpu_row().memory / _BYTES_FOR_A_JOB)))
    # Several meshes show their own progress.
    with nullcontext() if search.layouts[1:] else progress(lambda: "judging the one mesh"):
        outcomes = in_parallel(search.judge, search.layouts, jobs, "judging meshes")
    if outcomes and all(isinstance(outcome, Failure) for outcome in outcomes):
        return report_failures(dict.fromkeys(outcomes))
    found: list[Candidate | RuledOut] = []
    for layout, outcome in zip(search.layouts, outcomes):
        found += [layout.ruled_out(outcome.message)] if isinstance(outcome, Failure) else outcome
    plan = Plan.of([*found, *search.ruled_out])
    if html:
        write_plan(html, path, plan)
    click.echo(json.dumps({"input": path, **plan.to_json()}) if as_json else plan_text(path, plan))
    return int(not plan.fits)
