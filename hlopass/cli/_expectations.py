"""Test files as mlir-opt reads them: parts between `// -----`, and `// expected-error` comments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from hlopass.errors import HlopassError, SourceLocation

SEPARATOR = "// -----"
_SEPARATOR_LINE = re.compile(rb"^[ \t]*// -----[ \t\r]*$", re.MULTILINE)
_EXPECTATION = re.compile(
    r"//\s*expected-(error|note)(-re)?\s*(?:@([+-][0-9]+|above|below|unknown))?\s*\{\{(.*)\}\}"
)


class _Expectation(NamedTuple):
    kind: str
    written_at: int
    line: int
    text: str
    pattern: re.Pattern[str]


def split_parts(data: bytes) -> Iterator[bytes]:
    """Yield the parts, each moved down to its own lines, so that errors point into the whole file."""
    lines_before = 0
    for part in _SEPARATOR_LINE.split(data):
        yield b"\n" * lines_before + part
        lines_before += part.count(b"\n")


def unmet_expectations(part: bytes, source: str, error: HlopassError | None) -> list[HlopassError]:
    """Return what is missing or unexpected. A note may be any of the error's, as they have no lines."""
    line = error.location.line if error and error.location else 0
    problems, is_expected = [], False
    for expected in _expectations(part.decode(errors="replace").split("\n"), source):
        if expected.kind == "note":
            is_met = error is not None and any(map(expected.pattern.search, error.notes))
        else:
            is_met = bool(error and expected.line == line and expected.pattern.search(error.message))
            is_expected |= is_met
        if not is_met:
            message = f'expected {expected.kind} "{expected.text}" was not produced'
            problems.append(HlopassError(message, SourceLocation(source, expected.written_at, 1)))
    if error and not is_expected:
        problems.insert(0, HlopassError(f"unexpected error: {error.message}", error.location, error.notes))
    return problems


def _expectations(lines: list[str], source: str) -> Iterator[_Expectation]:
    found = {number: match for number, text in enumerate(lines, 1) if (match := _EXPECTATION.search(text))}
    for number, match in found.items():
        kind, is_regex, where, text = match.groups()
        if where in ("above", "below"):
            line = number
            while line in found:
                line += 1 if where == "below" else -1
        else:
            line = 0 if where == "unknown" else number + int(where or 0)
        pieces = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        parts = (piece if index % 2 else re.escape(piece) for index, piece in enumerate(pieces))
        try:
            pattern = re.compile("".join(parts))
        except re.error as error:
            place = SourceLocation(source, number, 1)
            raise HlopassError(f"invalid regular expression: {error}", place) from None
        yield _Expectation(kind, number, line, text, pattern)
