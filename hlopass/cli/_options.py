"""The arguments and options that several commands share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(readable=False, allow_dash=True)


def _compiler_options(_: click.Context, __: click.Parameter, texts: Iterable[str]) -> dict[str, Any]:
    import json

    options: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"'{text}' is not NAME=VALUE")
        try:
            typed = json.loads(value)
        except ValueError:
            typed = None
        options[name.lstrip("-")] = typed if isinstance(typed, bool | int | float) else value
    return options


def _set_verbosity(_: click.Context, __: click.Parameter, verbose: bool) -> bool:
    logging.getLogger("hlopass").setLevel(logging.INFO if verbose else logging.WARNING)
    return verbose


def _negated(_: click.Context, __: click.Parameter, flag: bool) -> bool:
    return not flag


def no_cache_option(contents: str) -> Callable[[F], F]:
    """Return `--no-cache`, which gives a command the `cache` that the library's functions take."""
    help = f"Neither read nor write the {contents}."
    return click.option("--no-cache", "cache", is_flag=True, callback=_negated, help=help)


plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py",
    help="Load your own passes and patterns. Repeatable.",
)
option_option = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_compiler_options,
    help="An XLA compiler option. Repeatable.",
)
inputs_option = click.option(
    "--inputs", type=PATH, metavar="IN.npz", help="The arguments, as arg0, arg1, ...  [default: random]"
)
host_memory_option = click.option(
    "--host-memory",
    metavar="SIZE",
    help="What a whole host has; default: this machine's, or for named hardware a large server's.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="How many processes to work in.  [default: one a core]"
)
verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    callback=_set_verbosity,
    help="Show native logs, and what patterns matched.",
)


def compiler_options(command: F) -> F:
    """Add the options that give a command `slices`, `options`, `cache` and `verbose`, as `compile` takes."""
    slices_option = click.option(
        "--slices", type=int, default=1, metavar="N", help="Compile for N slices of the topology."
    )
    for option in (verbose_option, no_cache_option("executable cache"), option_option, slices_option):
        command = option(command)
    return command
