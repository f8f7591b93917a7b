"""Gathers a pass's remarks, so that one that holds for every layer is said once, with its count."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from hlopass.errors import SourceLocation
from hlopass.support import replacing_value

_LISTED_PLACES = 3
# Two remarks are the same if they differ only in the lines that they mention.
_LINE_AND_COLUMN = re.compile(r":\d+:\d+")


@dataclass
class _Repeats:
    logger: logging.Logger
    message: str
    places: dict[Hashable, SourceLocation] = field(default_factory=dict)

    def __str__(self) -> str:
        first, *others = dict.fromkeys(self.places.values())
        listed = [*map(str, others[:_LISTED_PLACES]), *["..."] * (len(others) > _LISTED_PLACES)]
        also = f", also at {', '.join(listed)}" if others else ""
        count = f" ({len(self.places)} times{also})" if len(self.places) > 1 else ""
        return f"{first}: remark: {self.message}{count}"


_GATHERED: ContextVar[dict[str, _Repeats] | None] = ContextVar("gathered", default=None)
_PRINTS: ContextVar[bool] = ContextVar("prints", default=False)


def is_heard(logger: logging.Logger) -> bool:
    return _PRINTS.get() or logger.isEnabledFor(logging.INFO)


def say(logger: logging.Logger, line: str) -> None:
    logger.info("%s", line)
    if _PRINTS.get():
        print(line, file=sys.stderr)


def remark(logger: logging.Logger, place: SourceLocation, message: str, about: Hashable = None) -> None:
    """Note a remark. Those that are `about` the same thing count as one."""
    if (gathered := _GATHERED.get()) is None:
        say(logger, f"{place}: remark: {message}")
        return
    repeats = gathered.setdefault(_LINE_AND_COLUMN.sub("", message), _Repeats(logger, message))
    repeats.places[about or len(repeats.places)] = place


@contextmanager
def gathering_remarks() -> Iterator[None]:
    """Hold the remarks back until the block ends."""
    gathered: dict[str, _Repeats] = {}
    try:
        with replacing_value(_GATHERED, gathered):
            yield
    finally:
        for repeats in gathered.values():
            say(repeats.logger, str(repeats))


def printing_remarks() -> AbstractContextManager[None]:
    """Print this thread's remarks to stderr during a block, however logging is set up."""
    return replacing_value(_PRINTS, True)
