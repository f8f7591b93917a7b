from __future__ import annotations

import json
from contextlib import nullcontext

import click

from hlopass.cli._batch import in_parallel, report_failures
from hlopass.cli._failures import Failure
from hlopass.cli._inputs import PATH, jobs_option, json_option, read_module, require_compilers
from hlopass.support import progress
from hlopass.targets import Target


@click.command("plan")
@click.argument("path", type=PATH, metavar="IN")
@click.option(
    "--target",
    "targets",
    required=True,
    multiple=True,
    help="Hardware such as v5e:4x4 or h100:16, or cpu. Repeatable.",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache of estimates.")
@click.option("--html", type=PATH, metavar="OUT.html", help="Plot time against memory, in one offline page.")
@jobs_option
@json_option
def command(
    path: str, targets: tuple[str, ...], no_cache: bool, html: str | None, jobs: int | None, as_json: bool
) -> int:
    """Rank the pods, mesh sizes and amounts of recomputation with which a module fits.

    For a module with no shardings, it chooses those and the number of micro-batches too. Each row is the
    compiler's memory and the modelled time of the module that its pipeline makes. Exits 1 if nothing fits.
    """
    from hlopass.estimating import Plan, Search
    from hlopass.render import plan_text, write_plan

    require_compilers(*targets)
    search = Search(read_module(path), list(map(Target.parse, targets)), cache=not no_cache)
    # Several meshes show their own progress.
    with nullcontext() if search.sizings[1:] else progress(lambda: "judging the one mesh"):
        outcomes = in_parallel(search.judge, search.sizings, jobs, "judging meshes")
    if outcomes and all(isinstance(each, Failure) for each in outcomes):
        return report_failures(dict.fromkeys(outcomes))
    failed = [
        verdict
        for sizing, each in zip(search.sizings, outcomes)
        if isinstance(each, Failure)
        for verdict in sizing.ruled_out(each.message)
    ]
    judged = [candidate for each in outcomes if not isinstance(each, Failure) for candidate in each]
    plan = Plan.of([*judged, *search.ruled_out, *failed])
    if html:
        write_plan(html, path, plan)
    click.echo(json.dumps({"input": path, **plan.to_json()}) if as_json else plan_text(path, plan))
    return int(not plan.fits)
