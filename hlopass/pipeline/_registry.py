"""Finds passes and pipelines by name. Defining one registers it; there is no list to keep."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from hlopass._errors import HlopassError, unknown_name

if TYPE_CHECKING:
    from hlopass.pipeline._pass import Pass

ENTRY_POINT_GROUP = "hlopass.passes"
_BUILT_IN = "hlopass.passes"
_PIPELINES = f"{_BUILT_IN}._pipelines"


class Pipeline(NamedTuple):
    summary: str
    steps: tuple[str, ...]


# The last definition of a name holds, so that a notebook's cell can run again.
_DEFINED: dict[str, type[Pass] | Pipeline] = {}


def register_pass(cls: type[Pass]) -> None:
    if not cls.__module__.startswith(f"{_BUILT_IN}."):
        _make_way_for(cls.name)
    _DEFINED[cls.name] = cls


def register_pipeline(name: str, summary: str, steps: Sequence[str]) -> None:
    """Name a list of passes, each written as in a pipeline string, for `--pipeline` and `--passes`."""
    _make_way_for(name)
    _DEFINED[name] = Pipeline(summary, (steps,) if isinstance(steps, str) else tuple(steps))


def _make_way_for(name: str) -> None:
    if _built_in_module(name):
        raise HlopassError(f"'{name}' is the name of a built-in pass; choose another")
    importlib.import_module(_PIPELINES)  # Now, or they would later replace what the user defines.


def _built_in_module(name: str) -> str | None:
    module = f"{_BUILT_IN}.{name.replace('-', '_')}"
    return module if name.replace("-", "_").isidentifier() and importlib.util.find_spec(module) else None


def lookup(name: str) -> type[Pass] | Pipeline:
    """Imports only the pass that is asked for, and searches installed packages only as a last resort."""
    importlib.import_module(_built_in_module(name) or _PIPELINES)
    if name not in _DEFINED:
        _load_everything()
    found = _DEFINED.get(name)
    if found is None:
        raise unknown_name("pass or pipeline", name, _DEFINED)
    return found


def all_passes() -> dict[str, type[Pass]]:
    _load_everything()
    return {name: each for name, each in sorted(_DEFINED.items()) if not isinstance(each, Pipeline)}


def all_pipelines() -> dict[str, Pipeline]:
    _load_everything()
    return {name: each for name, each in sorted(_DEFINED.items()) if isinstance(each, Pipeline)}


@cache
def _load_everything() -> None:
    from importlib.metadata import entry_points

    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        importlib.import_module(f"{_BUILT_IN}.{module.name}")
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise HlopassError(f"cannot load the passes in '{entry.value}': {error!r}") from error
