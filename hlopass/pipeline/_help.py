"""Passes describe themselves: this is their docstrings and options as text."""

from __future__ import annotations

import dataclasses
import inspect
import textwrap

from hlopass.pipeline._options import describe_type, options_of
from hlopass.pipeline._pass import PipelineStage
from hlopass.pipeline._registry import Pipeline, all_passes, all_pipelines, lookup, unknown_pass


def overview() -> str:
    passes = {
        name: [(inspect.getdoc(cls) or "").partition("\n")[0], *option_lines(cls)]
        for name, cls in all_passes().items()
    }
    pipelines = {name: [found.summary, ", ".join(found.steps)] for name, found in all_pipelines().items()}
    width = max(map(len, [*passes, *pipelines])) + 4
    lines = []
    for title, entries in (("Passes:", passes), ("\nPipelines:", pipelines)):
        lines.append(title)
        for name, paragraphs in entries.items():
            wrapped = [
                line
                for paragraph in paragraphs
                for line in textwrap.wrap(paragraph, 112 - width, break_on_hyphens=False)
            ]
            lines.append(f"  {name}".ljust(width) + ("\n" + " " * width).join(wrapped))
    return "\n".join(lines)


def describe(name: str) -> str:
    if (found := lookup(name)) is None:
        raise unknown_pass(name)
    if isinstance(found, Pipeline):
        body = [found.summary, "\n".join(found.steps)]
    else:
        body = [inspect.getdoc(found) or "", "\n".join(option_lines(found))]
    return f"{name}\n" + textwrap.indent("\n\n".join(filter(None, body)), "  ")


def option_lines(cls: type[PipelineStage]) -> list[str]:
    lines = []
    for name, option in options_of(cls).items():
        default = str(option.default).lower() if isinstance(option.default, bool) else option.default
        suffix = "" if default in (None, dataclasses.MISSING) else f", by default {default}"
        lines.append(f"{{{name}=...}}: {describe_type(option.type)}{suffix}")
    return lines
