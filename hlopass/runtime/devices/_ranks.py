"""Lets one rank's module be called in its own shapes, although its executable has a row for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hlopass.compat import xla
from hlopass.compiling import Buffer
from hlopass.ir import dtype_named
from hlopass.runtime._arrays import host_array
from hlopass.runtime._stacking import of_one_rank, rank_dimension


def lacks_rows(array: Any, buffer: Buffer) -> bool:
    return tuple(getattr(xla.key_data(array), "shape", ())) == of_one_rank(buffer).shape


def for_every_rank(array: Any, buffer: Buffer, label: str) -> Any:
    """Give each rank a copy of an array that has one rank's shape."""
    if not lacks_rows(array, buffer):
        return array
    own = host_array(xla.key_data(array), dtype_named(buffer.dtype), label)
    return np.broadcast_to(np.expand_dims(own, rank_dimension(buffer)), buffer.shape)


def of_first_rank(results: Sequence[Any], buffers: Sequence[Buffer]) -> list[Any]:
    return [
        jax.lax.index_in_dim(result, 0, rank_dimension(buffer), keepdims=False)
        for result, buffer in zip(results, buffers)
    ]
