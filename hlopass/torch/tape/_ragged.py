"""Keeps the tensors whose length depends on values out of the programs, once that length has changed.

`logits[mask]` has another length at each step, and so would each program that holds it. Such a tensor is
*ragged*. PyTorch computes with it, until an op gives a result without that length, as a loss is. A fixed
tensor that happens to have the length is taken for ragged too, which costs only time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from hlopass.compat.tensors import has_storage, storage_of
from hlopass.torch.state import tensors_in
from hlopass.torch.tape._ops import AtenOp


class RaggedTensors:
    """The ragged tensors of one call. Their storages carry this object as a mark."""

    def __init__(self, seen: dict[Hashable, int | None]) -> None:
        """`seen` has, for each line of the function, the one length that it has given, or else None."""
        self._seen = seen
        self.lengths: set[int] = set()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(has_storage(tensor) and getattr(storage_of(tensor), "ragged_in", None) is self)

    def note_source(self, line: Hashable, returned: Any) -> None:
        """Hear of an op whose result's shape depends on values."""
        for result in tensors_in(returned):
            if result.ndim and self._seen.setdefault(line, len(result)) != len(result):
                self._seen[line] = None
                self.lengths.add(len(result))
                self._mark(result)

    def are_used_by(self, op: AtenOp, args: Sequence[Any]) -> bool:
        """Whether an op takes a ragged tensor or is told to make one, and PyTorch has a kernel for it."""
        if not op.runs_anywhere:
            return False
        sizes = [value[0] for value in args[:2] if type(value) is list and value and type(value[0]) is int]
        is_made = any(size > 1 and size in self.lengths for size in sizes)
        return is_made or any(operand in self for operand in tensors_in(args))

    def note_results(self, op: AtenOp, args: Sequence[Any], returned: Any) -> None:
        """Hear of an op that has run for that reason. An operand may be a chunk of a ragged tensor."""
        if op.writes:
            return
        chunks = {len(operand) for operand in tensors_in(args) if operand.ndim and operand in self}
        for result in tensors_in(returned):
            if result.ndim and len(result) in self.lengths | chunks:
                self._mark(result)

    def _mark(self, tensor: torch.Tensor) -> None:
        if has_storage(tensor):
            storage_of(tensor).ragged_in = self
