"""Refuses nesting that would overflow the stack in MLIR's recursive parser, printer or walker."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir
from numpy.typing import NDArray

from hlopass.errors import HlopassError, SourceLocation
from hlopass.support import MAX_ALIAS_BYTES, MAX_LOCATION_NESTING, MAX_NESTING

_ADVANCE = ir.WalkResult.ADVANCE
_DEEP_STACK_BYTES = 256 << 20  # Address space only, until it is used.
# A pattern that starts with one fixed byte is searched for many times faster than one that has a choice.
_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"')
_STRING_OR_COMMENT = re.compile(_STRING.pattern + rb"|//[^\n]*+")
_ALIAS_SIGNS = [re.compile(sign + rb"[\w$.-]++\s*+=") for sign in (b"#", b"!")]
_ALIAS_DEFINITION = re.compile(rb"([#!][\w$.-]++)\s*+=\s*+")
_BRACKET_OR_ALIAS = re.compile(rb"[{\[(<>)\]}]|[#!][\w$.-]+")
_STEPS = bytes(1 if byte in b"{[(<" else 255 if byte in b"}])>" else 0 for byte in range(256))
_NEITHER_BRACKET_NOR_NEWLINE = bytes(byte for byte in range(256) if byte not in b"{[(<>)]}\n")


def _too_deep(source: str, line: int = 0, limit: int = MAX_NESTING) -> HlopassError:
    message = f"the nesting is deeper than the limit of {limit:,} levels"
    return HlopassError(message, SourceLocation(source, line, 1 if line else 0))


def check_text_nesting(text: bytes, source: str) -> None:
    syntax = (_STRING_OR_COMMENT if b"//" in text else _STRING).sub(b"", text)
    # HLO writes its iota shardings, `[2,4]<=[8]`, outside any string.
    syntax = syntax.replace(b"->", b"").replace(b"<=", b"")
    brackets = syntax.translate(None, _NEITHER_BRACKET_NOR_NEWLINE)
    depths = _depths(brackets)
    if depths.size and depths.max() > MAX_NESTING:
        raise _too_deep(source, brackets.count(b"\n", 0, int(np.argmax(depths > MAX_NESTING))) + 1)
    if any(sign.search(syntax) for sign in _ALIAS_SIGNS):
        _check_aliases(syntax, source)


def _depths(syntax: bytes) -> NDArray[np.int32]:
    return np.cumsum(np.frombuffer(syntax.translate(_STEPS), np.int8), dtype=np.int32)


def _check_aliases(syntax: bytes, source: str) -> None:
    """Refuse aliases that nest or grow past the limits, as a chain of short definitions can."""
    starts = list(_ALIAS_DEFINITION.finditer(syntax))
    nesting: dict[bytes, int] = {}
    sizes: dict[bytes, int] = {}
    for definition, following in zip(starts, [*(start.start() for start in starts[1:]), len(syntax)]):
        body = _definition_body(syntax[definition.end() : following])
        limit = MAX_LOCATION_NESTING if body.startswith(b"loc(") else MAX_NESTING
        depth = deepest = 0
        size = len(body)
        for token in _BRACKET_OR_ALIAS.findall(body):
            depth += (token in b"{[(<") - (token in b"}])>")
            deepest = max(deepest, depth + nesting.get(token, 0))
            size += sizes.get(token, 0)
        nesting[definition[1]], sizes[definition[1]] = deepest, size
        if deepest > limit:
            raise _too_deep(source, syntax.count(b"\n", 0, definition.start(1)) + 1, limit)
        if size > max(MAX_ALIAS_BYTES, len(syntax)):
            place = SourceLocation(source, syntax.count(b"\n", 0, definition.start(1)) + 1, 1)
            raise HlopassError(f"the alias expands past the limit of {MAX_ALIAS_BYTES:,} bytes", place)


def _definition_body(rest: bytes) -> bytes:
    """Return the text up to the first line end that is outside all brackets."""
    line = rest.partition(b"\n")[0]
    if line.translate(_STEPS).count(1) == line.translate(_STEPS).count(255):
        return line
    ends = (np.frombuffer(rest, np.uint8) == ord("\n")) & (_depths(rest) <= 0)
    return rest[: int(np.argmax(ends))] if ends.any() else rest


def read_within_limit(read: Callable[[], ir.Module], source: str) -> ir.Module:
    """Read bytecode, and refuse it if it nests too deeply. That shows only later, so use a deep stack."""
    outcome: list[ir.Module | Exception] = []

    def attempt() -> None:
        try:
            module = read()
            outcome.append(_too_deep(source) if _has_deep_regions(module.operation) else module)
        except Exception as error:
            outcome.append(error)

    thread, usual = threading.Thread(target=attempt, daemon=True), threading.stack_size(_DEEP_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _has_deep_regions(root: ir.Operation) -> bool:
    depths: dict[ir.Operation | None, int] = {None: -1}

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not len(op.regions):
            return _ADVANCE
        depth = depths[op] = depths[op.parent] + 1
        return ir.WalkResult.INTERRUPT if depth > MAX_NESTING else _ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return max(depths.values()) > MAX_NESTING
