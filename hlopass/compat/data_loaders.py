"""The private names of PyTorch's DataLoader."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

Edit = Callable[[Any], Any]


@contextmanager
def editing_batches(edit_for: Callable[[Any], Edit]) -> Iterator[None]:
    """Pass each batch of every DataLoader through the edit that `edit_for` makes of its collator each epoch.

    All loaders and their wrappers end in this iterator, in the main process, whenever they were built.
    """
    original = _BaseDataLoaderIter.__next__
    edits: weakref.WeakKeyDictionary[_BaseDataLoaderIter, Edit] = weakref.WeakKeyDictionary()

    def next_edited(self: _BaseDataLoaderIter) -> Any:
        batch = original(self)
        if self not in edits:
            edits[self] = edit_for(self._collate_fn)
        return edits[self](batch)

    _BaseDataLoaderIter.__next__ = next_edited
    try:
        yield
    finally:
        _BaseDataLoaderIter.__next__ = original
