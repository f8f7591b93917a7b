"""Reads a sharding in either notation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hlopass._errors import HlopassError, abridged
from hlopass.sharding._gspmd import parse_gspmd
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._shardy import parse_shardy


def parse(text: str, meshes: Mapping[str, Mesh] | None = None) -> Sharding:
    """Read one GSPMD or Shardy sharding. `meshes` gives the meaning of Shardy's `@mesh` references."""
    sharding = parse_any(text, meshes or {})
    if isinstance(sharding, tuple):
        raise HlopassError(f"'{abridged(text)}' holds several shardings; use parse_tuple")
    return sharding


def parse_tuple(text: str, meshes: Mapping[str, Mesh] | None = None) -> tuple[Sharding, ...]:
    """Read a GSPMD tuple sharding or Shardy's `sharding_per_value`."""
    sharding = parse_any(text, meshes or {})
    return sharding if isinstance(sharding, tuple) else (sharding,)


def parse_any(text: str, meshes: Mapping[str, Mesh]) -> Sharding | tuple[Sharding, ...]:
    with blaming(text):
        return parse_shardy(text, meshes) if text.lstrip().startswith(("#", "<")) else parse_gspmd(text)


@contextmanager
def blaming(text: str) -> Iterator[None]:
    try:
        yield
    except HlopassError as error:
        raise HlopassError(f"invalid sharding '{abridged(text)}': {error.message}") from None
