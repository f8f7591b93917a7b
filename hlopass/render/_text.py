"""Aligned plain text, which pipes and logs keep intact."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hlopass.support import format_bytes

LISTED_ROWS = 8
NO_SCOPE = "(no module)"


def table(title: str, rows: Iterable[Sequence[object]]) -> str:
    """Align rows under a title. What does not print is escaped, so that no name can move the cursor."""
    cells = [[text if text.isprintable() else repr(text)[1:-1] for text in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = (
        "  ".join(["", *(cell.ljust(width) for cell, width in zip(row, widths) if width)]) for row in cells
    )
    return "\n".join([title, *map(str.rstrip, lines)]) if cells else ""


def paragraphs(*texts: str) -> str:
    """Join the texts that are not empty."""
    return "\n\n".join(filter(None, texts))


def size_rows(sums: Mapping[str, int]) -> list[tuple[str, str]]:
    return [(format_bytes(size), name or NO_SCOPE) for name, size in sums.items()][:LISTED_ROWS]


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"
