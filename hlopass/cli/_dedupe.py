from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import click

import hlopass
from hlopass.cli._batch import in_parallel, report_failures
from hlopass.cli._failures import Failure
from hlopass.cli._inputs import read_module
from hlopass.cli._options import PATH, jobs_option, json_option
from hlopass.errors import HlopassError


@click.command("dedupe")
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="FILE|FOLDER...")
@click.option(
    "-o", "--output", type=PATH, metavar="FOLDER", help="Copy one file of each class here, with a manifest."
)
@json_option
@jobs_option
def command(inputs: tuple[str, ...], output: str | None, as_json: bool, jobs: int | None) -> int:
    """Group modules into classes of the same program.

    Folders are searched in depth, and what is not a module there is passed over. No input is ever changed.
    """
    from hlopass.hashing import Classes, candidate_files, files_by_compile

    candidates = candidate_files(inputs, output)
    classes, failures = Classes(), []
    compiles = files_by_compile(candidates)
    for stages, outcome in zip(compiles, in_parallel(_hash_of_first_readable, compiles, jobs, "hashing")):
        path = stages[0] if isinstance(outcome, Failure) else outcome[0]
        classes.other_stages += [stage for stage in stages if stage != path]
        if not isinstance(outcome, Failure):
            classes.add(*outcome)
        elif candidates[path]:
            classes.unreadable[path] = outcome.message
            failures.append(outcome)
        else:
            classes.skipped.append(path)
    if output and classes.members:
        classes.write(Path(output))
    click.echo(json.dumps(classes.to_json()) if as_json else str(classes))
    return report_failures(failures)


def _hash_of_first_readable(stages: Sequence[str]) -> tuple[str, str]:
    """Return one file of a compile, and its hash. A proto stands in for a text that left out constants."""
    errors: list[HlopassError] = []
    for path in stages:
        if not errors or "before_optimizations" in path:
            try:
                return path, hlopass.canonical_hash(read_module(path))
            except HlopassError as error:
                errors.append(error)
    raise errors[0]
