"""Refuses nesting that would overflow the stack in MLIR's recursive parser, printer or walker."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable

import numpy as np
from jaxlib.mlir import ir

from hlopass._errors import HlopassError, SourceLocation
from hlopass._limits import MAX_NESTING
from hlopass.ir._walk import blocks_of, ops_in

_DEEP_STACK_BYTES = 256 << 20  # Address space only, until it is used.
_NOT_SYNTAX = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*+')
_STEPS = bytes(1 if byte in b"{[(<" else 255 if byte in b"}])>" else 0 for byte in range(256))
_NEITHER_BRACKET_NOR_NEWLINE = bytes(byte for byte in range(256) if byte not in b"{[(<>)]}\n")


def _too_deep(source: str, line: int = 0) -> HlopassError:
    message = f"the nesting is deeper than the limit of {MAX_NESTING} levels"
    return HlopassError(message, SourceLocation(source, line, 1 if line else 0))


def check_text_nesting(text: bytes, source: str) -> None:
    # HLO writes its iota shardings, `[2,4]<=[8]`, outside any string.
    syntax = _NOT_SYNTAX.sub(b"", text).replace(b"->", b"").replace(b"<=", b"")
    brackets = syntax.translate(None, _NEITHER_BRACKET_NOR_NEWLINE)
    depths = np.cumsum(np.frombuffer(brackets.translate(_STEPS), np.int8), dtype=np.int32)
    if depths.size and depths.max() > MAX_NESTING:
        raise _too_deep(source, brackets.count(b"\n", 0, int(np.argmax(depths > MAX_NESTING))) + 1)


def read_within_limit(read: Callable[[], ir.Module], source: str) -> ir.Module:
    """Bytecode shows its depth only once it is read, so it is read, and if need be freed, on a deep stack."""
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
    level = [root]
    for _ in range(MAX_NESTING + 1):
        level = [
            op for outer in level for block in blocks_of(outer) for op in ops_in(block) if len(op.regions)
        ]
        if not level:
            return False
    return True
