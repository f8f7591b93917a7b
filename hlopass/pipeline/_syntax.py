"""Pipeline strings, as in mlir-opt: `a,b{option=value other='two words'}`."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn

from hlopass.errors import HlopassError, abridged

_WRAPPER = re.compile(r"\s*builtin\.module\s*\((.*)\)\s*", re.DOTALL)
_NAME = re.compile(r"\s*([A-Za-z_][\w-]*)\s*")
_OPTION = re.compile(r"""([A-Za-z_][\w.-]*)(?:=(?:"([^"]*)"|'([^']*)'|\{([^{}]*)\}|([^\s{}"']*)))?\s*""")
_SPACE = re.compile(r"\s*")


class Invocation(NamedTuple):
    name: str
    options: dict[str, str]


def parse_pipeline(text: str) -> list[Invocation]:
    if wrapped := _WRAPPER.fullmatch(text):
        text = wrapped[1]
    position = 0

    def fail(expected: str) -> NoReturn:
        found = repr(abridged(text[position:], 40)) if position < len(text) else "the end"
        raise HlopassError(f"in the pipeline {abridged(text)!r}: expected {expected} but found {found}")

    def take(pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        nonlocal position
        match = pattern.match(text, position) or fail(expected)
        position = match.end()
        return match

    def accept(symbol: str) -> bool:
        nonlocal position
        found = text.startswith(symbol, position)
        position += found
        take(_SPACE, "")
        return found

    invocations: list[Invocation] = []
    while text.strip() and (not invocations or accept(",")):
        invocation = Invocation(take(_NAME, "a pass name")[1], {})
        invocations.append(invocation)
        if accept("{"):
            while not accept("}"):
                name, *values = take(_OPTION, "option=value or '}'").groups()
                if name in invocation.options:
                    raise HlopassError(f"the option '{name}' of '{invocation.name}' is given twice")
                invocation.options[name] = next((value for value in values if value is not None), "true")
    if text[position:].strip():
        fail("','")
    return invocations
