"""Counts the collectives in compiled HLO. jaxlib shows an instruction's shape only as text."""

from __future__ import annotations

import math
import re
from typing import Any

from hlopass.compiling._report import CollectiveCount

_KINDS = "all-(?:gather|reduce|to-all)|collective-(?:broadcast|permute)|ragged-all-to-all|reduce-scatter"
_OPCODE = re.compile(rf" ({_KINDS})(-done)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+([0-9]+)[a-z0-9]*)\[([0-9,]*)\]")
_CHANNEL = re.compile(r"channel_id=[0-9]+")
# The TPU compiler spreads one collective over a chain of fusions, each of which holds a copy of it.
_CHAIN = re.compile(r'chain_id="[0-9]+"')


def count_collectives(hlo_module: Any) -> tuple[CollectiveCount, ...]:
    """Count the collectives by kind. An asynchronous one counts at its end, which has its result's shape."""
    text: str = hlo_module.to_string()
    sizes: dict[str, dict[object, int]] = {}
    for match in _OPCODE.finditer(text):
        before = text[text.rfind("\n", 0, match.start()) : match.start()]
        after = text[match.end() : text.find("\n", match.end())]
        chain, channel = _CHAIN.search(after), _CHANNEL.search(after)
        identity = (chain[0], channel[0]) if chain and channel else match.start()
        sizes.setdefault(match[1], {})[identity] = _bytes(before.partition(" = ")[2])
    return tuple(
        CollectiveCount(kind, len(moves), sum(moves.values())) for kind, moves in sorted(sizes.items())
    )


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    sizes = (int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays)
    return sum(sizes) // 8
