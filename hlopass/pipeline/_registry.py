"""Finds passes and pipelines by name. Defining one registers it; there is no list to keep."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from hlopass.errors import HlopassError, unknown_name

if TYPE_CHECKING:
    from hlopass.pipeline._pass import PipelineStage

ENTRY_POINT_GROUP = "hlopass.passes"
_PASSES = "hlopass.passes"


class Pipeline(NamedTuple):
    summary: str
    steps: tuple[str, ...]


_BUILT_INS: dict[str, type[PipelineStage] | Pipeline] = {}
# These are users' definitions. The last of a name holds, so that a notebook's cell can run again.
_DEFINED: dict[str, type[PipelineStage] | Pipeline] = {}


def is_built_in(home: str) -> bool:
    """Whether the Python module of this name is one that defines hlopass's own passes."""
    return home.startswith((f"{_PASSES}.", "hlopass.pipeline."))


def register_stage(cls: type[PipelineStage]) -> None:
    _define(cls.name, cls, cls.__module__)


def register_pipeline(name: str, summary: str, steps: Sequence[str]) -> None:
    """Name a list of passes, each written as in a pipeline string, for `--pipeline` and `--passes`."""
    pipeline = Pipeline(summary, (steps,) if isinstance(steps, str) else tuple(steps))
    _define(name, pipeline, sys._getframe(1).f_globals.get("__name__", ""))


def _define(name: str, definition: type[PipelineStage] | Pipeline, home: str) -> None:
    if is_built_in(home):
        _BUILT_INS[name] = definition
    elif _built_in(name):
        raise HlopassError(f"'{name}' is the name of a built-in pass or pipeline; choose another")
    else:
        _DEFINED[name] = definition


def _built_in(name: str) -> type[PipelineStage] | Pipeline | None:
    """Return the built-in of this name, if there is one. Only the file that would define it is imported."""
    if name not in _BUILT_INS:
        stem = name.replace("-", "_")
        has_a_file = stem.isidentifier() and importlib.util.find_spec(f"{_PASSES}.{stem}")
        importlib.import_module(f"{_PASSES}.{stem if has_a_file else '_pipelines'}")
    return _BUILT_INS.get(name)


def lookup(name: str) -> type[PipelineStage] | Pipeline | None:
    """Find a pass or a pipeline. Installed packages are searched only as a last resort."""
    return _DEFINED.get(name) or _built_in(name) or _everything().get(name)


def unknown_pass(name: str) -> HlopassError:
    return unknown_name("pass or pipeline", name, _everything())


def all_passes() -> dict[str, type[PipelineStage]]:
    return {name: found for name, found in _everything().items() if not isinstance(found, Pipeline)}


def all_pipelines() -> dict[str, Pipeline]:
    return {name: found for name, found in _everything().items() if isinstance(found, Pipeline)}


def _everything() -> dict[str, type[PipelineStage] | Pipeline]:
    _load_everything()
    return dict(sorted((_BUILT_INS | _DEFINED).items()))


@cache
def _load_everything() -> None:
    from importlib.metadata import entry_points

    for module in pkgutil.iter_modules(importlib.import_module(_PASSES).__path__):
        importlib.import_module(f"{_PASSES}.{module.name}")
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise HlopassError(f"cannot load the passes in '{entry.value}': {error!r}") from error
