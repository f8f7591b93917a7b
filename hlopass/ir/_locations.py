"""From MLIR locations and diagnostics to hlopass errors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from jaxlib.mlir import ir

from hlopass.errors import HlopassError, SourceLocation, abridged

# jaxlib's accessors for locations differ between versions; their printed form does not.
_STRING = r'"(?:[^"\\]|\\.)*"'
_FILE_POSITION = re.compile(rf"({_STRING}):(\d+):(\d+)")
_NAME = re.compile(rf"loc\(({_STRING})[()]")
_NESTED_NAMES = re.compile(rf"loc\((?:{_STRING}(?=[()])\(?)+")


def _unquoted(literal: str, context: ir.Context) -> str:
    text: str = ir.StringAttr(ir.Attribute.parse(literal, context)).value_bytes.decode(errors="replace")
    return text


def source_location(location: ir.Location, source: str) -> SourceLocation:
    """The innermost file position in `location`, or just the file `source` if it has none."""
    position = _FILE_POSITION.search(str(location))
    if position is None:
        return SourceLocation(source)
    file = _unquoted(position[1], location.context)
    return SourceLocation(source if file == "-" else file, int(position[2]), int(position[3]))


def location_name(location: ir.Location) -> str | None:
    name = _NAME.match(str(location))
    return _unquoted(name[1], location.context) if name else None


def name_scope(location: ir.Location) -> str:
    """Return the scopes in an op's name. JAX puts the primitive after them, and may put it in front too."""
    names = _NESTED_NAMES.match(str(location))
    quoted = re.findall(_STRING, names[0]) if names else []
    paths = (_unquoted(literal, location.context) for literal in quoted)
    return next((path.rpartition("/")[0] for path in paths if "/" in path), "")


def error_at(location: ir.Location, source: str, message: str, notes: Iterable[str] = ()) -> HlopassError:
    error = HlopassError(message, source_location(location, source), notes)
    if error.location and error.location.file != source:  # Debug info points at the Python source.
        error.notes.append(f"in {source}")
    return error


@contextmanager
def reporting_diagnostics(context: ir.Context, source: str, prefix: str = "") -> Iterator[None]:
    """Turn a native failure, with the first diagnostic behind it, into a located error."""
    emitted: list[tuple[ir.Location, str]] = []

    def record(diagnostic: ir.Diagnostic) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            emitted.append((diagnostic.location, diagnostic.message))
        return True

    handler = context.attach_diagnostic_handler(record)
    try:
        yield
    except (ir.MLIRError, ValueError, RuntimeError) as failure:
        emitted += [(cause.location, cause.message) for cause in getattr(failure, "error_diagnostics", ())]
        location, message = emitted[0] if emitted else (ir.Location.unknown(context), str(failure))
        raise error_at(location, source, prefix + abridged(message.strip(), 600)) from None
    finally:
        handler.detach()
