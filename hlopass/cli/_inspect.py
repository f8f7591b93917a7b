from __future__ import annotations

from typing import Any

import click

import hlopass
from hlopass.cli._inputs import is_executable, keep_jax_to, read_module, require_compilers
from hlopass.cli._options import PATH, compiler_options
from hlopass.support import progress


@click.command("inspect")
@click.argument("path", type=PATH, metavar="IN")
@click.option("--html", type=PATH, metavar="OUT.html", help="Write one page, which needs no network.")
@click.option("--target", help="Also compile, and show memory and collectives.")
@compiler_options
def command(path: str, html: str | None, target: str | None, **settings: Any) -> None:
    """Show a module's signature, meshes, shardings, call sites and ops."""
    from hlopass.compiling import read_artifact
    from hlopass.render import report_text, summarize, summary_text, write_page

    require_compilers(target)
    module = read_module(path)
    summary = summarize(module)
    report = read_artifact(path).report if is_executable(path) else None
    found = None
    if target:
        keep_jax_to(target)
        with progress(lambda: f"compiling for {target}"):
            if html and hlopass.Target.parse(target, settings["slices"]).name not in ("gpu", "tpu"):
                found = hlopass.estimate(module, target, **settings)
                if not found.fits:  # The page says why, and the compile below is refused.
                    write_page(html, summary, None, found)
            report = hlopass.compile(module, target, **settings).report
    if html:
        write_page(html, summary, report, found)
    click.echo(summary_text(summary))
    if report:
        click.echo("\n" + report_text(path, {report.target: report}))
