"""XLA's HLO text and protos, on their way to jaxlib's importer."""

from __future__ import annotations

import math
import re

from hlopass._errors import HlopassError, SourceLocation, abridged

# The tag of field 1 with a length: a module's name, or the message that wraps the module.
PROTO_FIELD_1 = b"\x0a"
_HEADER = re.compile(r"(?>\s+|//[^\n]*|/\*.*?\*/)*+HloModule\b", re.DOTALL)
_DEVICE_LIST = re.compile(r"devices\s*=\s*\[([0-9,\s]*)\]\s*([0-9][0-9,\s]*)")
_NUMBER = re.compile(r"[0-9]{1,18}")


def is_hlo_text(text: str) -> bool:
    return _HEADER.match(text) is not None


def check_device_lists(text: str, source: str) -> None:
    """XLA's parser writes past the end of its array when a list has more devices than tiles."""
    for match in _DEVICE_LIST.finditer(text):
        tiles, devices = math.prod(map(int, _NUMBER.findall(match[1]))), len(_NUMBER.findall(match[2]))
        if tiles != devices:
            raise HlopassError(
                f"the sharding '{abridged(match[0].strip())}' lists {devices} devices for {tiles} tiles",
                SourceLocation(source, text.count("\n", 0, match.start()) + 1, 1),
            )


def unwrap_module(proto: bytes) -> bytes:
    """XLA dumps an HloProto or an HloSnapshot. Each holds the next in field 1, a module's name field."""
    while True:
        size, start = 0, 1
        for shift, byte in enumerate(proto[1:11]):
            size |= (byte & 0x7F) << 7 * shift
            start += 1
            if byte < 0x80:
                break
        if not proto.startswith(PROTO_FIELD_1, start):
            return proto
        proto = proto[start : start + size]
