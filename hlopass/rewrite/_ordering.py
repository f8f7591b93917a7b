"""Puts the ops of a region in order."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterable

from hlopass.analysis import Effects
from hlopass.ir import Op, Region


def in_order(ops: Iterable[Op]) -> list[Op]:
    """Return ops of one region, each once, in the order in which they stand there."""
    return sorted(
        set(ops), key=functools.cmp_to_key(lambda first, second: -1 if first.is_before(second) else 1)
    )


def restore_order(region: Region) -> None:
    """Move each op that reads a later op's result to after that op. Side effects keep their order.

    So a pass may insert its new ops at the region's end, and call this once.
    """
    *ops, terminator = region.ops
    effects, last_effect = Effects(terminator.module), None
    unplaced, missing = set(ops), dict[int, int]()
    waiting: dict[Op, list[int]] = {}
    for position, (op, following) in enumerate(zip(ops, [*ops[1:], terminator])):
        needs = {value.producer for value in op.reads}
        if op in effects:
            needs, last_effect = {*needs, last_effect}, op
        if awaited := unplaced.intersection(needs):
            missing[position] = len(awaited)
            for each in awaited:
                waiting.setdefault(each, []).append(position)
            continue
        ready = [position]
        while ready:  # The earliest goes first, so that the ops which waited keep their order.
            each = ops[heapq.heappop(ready)]
            unplaced.remove(each)
            if each is not op:
                each.move_before(following)
            for reader in waiting.pop(each, ()):
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready, reader)
    for op in filter(unplaced.__contains__, ops):
        raise op.error(f"this '{op.name}' depends on its own result")
