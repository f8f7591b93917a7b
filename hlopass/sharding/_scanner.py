"""A tokenizer for the two sharding notations."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from hlopass.errors import HlopassError, abridged

T = TypeVar("T")

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|/\*.*?\*/|[0-9]+|[A-Za-z_#][\w.$-]*|<=|\S""", re.DOTALL)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)", re.DOTALL)
_NAMED_ESCAPES = {b"n": b"\n", b"t": b"\t"}
_LONGEST_INTEGER = 18


class Scanner:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = [token for token in reversed(_TOKEN.findall(text)) if token[:2] != "/*"]

    def peek(self) -> str:
        """The next token, or "" at the end."""
        return self._tokens[-1] if self._tokens else ""

    def take(self) -> str:
        return self._tokens.pop() if self._tokens else self.fail("more")

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        if found:
            self._tokens.pop()
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                self.fail(f"'{token}'")

    def expect_end(self) -> None:
        if self._tokens:
            self.fail("the end")

    def fail(self, expected: str) -> NoReturn:
        found = f"'{abridged(self.peek())}'" if self._tokens else "the end"
        raise HlopassError(f"expected {expected} but found {found}")

    def choice(self, tokens: Sequence[str]) -> str:
        return self.take() if self.peek() in tokens else self.fail(" or ".join(tokens))

    def integer(self) -> int:
        token = self.peek()
        if not (token.isascii() and token.isdigit() and len(token) <= _LONGEST_INTEGER):
            self.fail("a number")
        return int(self.take())

    def string(self) -> str:
        if len(self.peek()) < 2 or self.peek()[0] not in "\"'":
            self.fail("a quoted name")
        return _ESCAPE.sub(_unescaped, self.take()[1:-1].encode(errors="replace")).decode(errors="replace")

    def items(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        """Read a list with commas between its items. `opening` is empty if the bracket was already read."""
        if opening:
            self.expect(opening)
        found: list[T] = []
        while not self.accept(closing):
            if found and not self.accept(","):
                self.fail(f"',' or '{closing}'")
            found.append(item())
        return found


def _unescaped(escape: re.Match[bytes]) -> bytes:
    body = escape[1]
    return bytes([int(body, 16)]) if len(body) == 2 else _NAMED_ESCAPES.get(body, body)


def quoted(name: str) -> str:
    """An MLIR string literal."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in name.encode()
    )
    return f'"{"".join(plain)}"'
