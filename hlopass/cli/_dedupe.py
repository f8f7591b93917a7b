from __future__ import annotations

import json
from pathlib import Path

import click

import hlopass
from hlopass.cli._batch import keys_of, report_failures
from hlopass.cli._failures import Failure
from hlopass.cli._inputs import PATH, jobs_option, json_option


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
    from hlopass.hashing._classes import Classes, candidate_files

    candidates = candidate_files(inputs, output)
    digests = keys_of(list(candidates), hlopass.canonical_hash, jobs)
    classes, failures = Classes(), []
    for (path, must_read), digest in zip(candidates.items(), digests):
        if not isinstance(digest, Failure):
            classes.add(path, digest)
        elif must_read:
            classes.unreadable[path] = digest.message
            failures.append(digest)
        else:
            classes.skipped.append(path)
    if output and classes.members:
        classes.write(Path(output))
    click.echo(json.dumps(classes.to_json()) if as_json else str(classes))
    return report_failures(failures)
