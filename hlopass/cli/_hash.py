from __future__ import annotations

import os

import click

import hlopass
from hlopass.cli._batch import keys_of, report_failures
from hlopass.cli._options import PATH, jobs_option


@click.command("hash")
@click.argument("files", nargs=-1, required=True, type=PATH, metavar="FILE...")
@jobs_option
def command(files: tuple[str, ...], jobs: int | None) -> int:
    """Print each module's canonical hash, as sha256sum would."""
    digests = keys_of(files, hlopass.canonical_hash, jobs)
    for path, digest in zip(files, digests):
        if isinstance(digest, str):
            escaped = path.replace("\\", "\\\\").replace("\n", "\\n")
            mark = "" if escaped == path else "\\"
            click.echo(os.fsencode(f"{mark}{digest}  {escaped}"))
    return report_failures(digests)
