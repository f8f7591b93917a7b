"""Spares long work that makes many objects the passes of Python's garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pausing_the_collector() -> Iterator[None]:
    """With PyTorch and a model loaded, each full pass takes a quarter of a second, and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
