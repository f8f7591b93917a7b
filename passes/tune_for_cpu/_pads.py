"""Sums of padded rows as concatenations. XLA's loop over a padded row takes one element at a time."""

from __future__ import annotations

from typing import NamedTuple

from hlopass.ir import Op
from hlopass.passes.tune_for_cpu._arrays import Array, operands_of


class _Piece(NamedTuple):
    """An array with zeros before and after each of its rows."""

    before: int
    after: int
    array: Array


def join_pads(op: Op) -> Array | None:
    """Return the result of an `add` of two pieces that lie side by side, as the gradients of slices do."""
    pieces = [piece for piece in map(_piece, operands_of(op)) if piece]
    if len(pieces) != 2:
        return None
    first, second = sorted(pieces, key=lambda piece: piece.before)
    *rows, width = first.array.shape
    if first.before + width != second.before:
        return None
    shape = (*rows, width + second.array.shape[-1])
    joined = first.array.apply("concatenate", second.array, shape=shape, dimension=len(rows)).stored()
    return joined.pad(joined.filled(0), [*[(0, 0, 0)] * len(rows), (first.before, second.after, 0)])


def _piece(padded: Array) -> _Piece | None:
    if not padded.shape or not (source := padded.source("pad")):
        return None
    array, pad = source
    (*lows, before), (*highs, after) = pad.attributes["edge_padding_low"], pad.attributes["edge_padding_high"]
    if any([*lows, *highs, *pad.attributes["interior_padding"]]) or min(before, after) < 0:
        return None
    filler = pad.operands[1].constant
    return _Piece(before, after, array) if filler is not None and filler == 0 else None
