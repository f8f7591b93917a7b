"""What the kernels for Triton share: blocks of queries and keys, and a program for each block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from hlopass.passes.lower_attention._settings import triton_settings

# A block's rows take this many bytes, so that a program's blocks fit in the 99 KiB of the smallest cards.
_BLOCK_BYTES, _MOST_ROWS = 16 << 10, 64
_FEWEST = 16
"""Triton multiplies no matrix with a shorter side."""


@dataclass(frozen=True)
class Grid:
    """Pads the lengths to whole blocks, and the features to a power of two."""

    rows: int
    interprets: bool

    @classmethod
    def of(cls, k: Any, v: Any, *, interprets: bool) -> Grid:
        row_bytes = _width(max(k.shape[1], v.shape[1])) * k.dtype.itemsize
        return cls(min(_MOST_ROWS, _BLOCK_BYTES // row_bytes), interprets)

    def length(self, length: int) -> int:
        return length + -length % self.rows

    def padded(self, array: Any) -> Any:
        *groups, length, features = array.shape
        more = [(0, self.length(length) - length), (0, _width(features) - features)]
        return jnp.pad(array, [(0, 0)] * len(groups) + more)

    def padded_rows(self, array: Any) -> Any:
        return jnp.pad(array, [(0, 0), (0, self.length(array.shape[1]) - array.shape[1])])

    def part(self, block: Any) -> Any:
        return pl.ds(block * self.rows, self.rows)

    def call(
        self, name: str, body: Callable[..., None], inputs: Sequence[Sequence[Any]], results: Sequence[Any]
    ) -> Any:
        """Run `body` for each block of the first list of inputs. It gets the other lists whole."""
        own, *others = inputs
        *groups, length, _ = own[0].shape

        def block(array: Any) -> Any:
            features = array.shape[len(groups) + 1 :]
            return pl.BlockSpec(
                (*[None] * len(groups), self.rows, *features),
                lambda at, *head: (*head, at, *[0] * len(features)),
            )

        def whole(array: Any) -> Any:
            return pl.BlockSpec(array.shape, lambda *_: (0,) * array.ndim)

        return pl.pallas_call(
            body,
            out_shape=list(results),
            grid=(length // self.rows, *groups),
            in_specs=[list(map(block, own)), *(list(map(whole, each)) for each in others)],
            out_specs=list(map(block, results)),
            name=name,
            **triton_settings(interprets=self.interprets),
        )(*map(list, inputs))


def like(array: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    return jax.ShapeDtypeStruct(shape or array.shape, dtype or array.dtype)


def product(left: Any, right: Any, left_dim: int, right_dim: int) -> Any:
    return lax.dot_general(
        left, right, (((left_dim,), (right_dim,)), ((), ())), preferred_element_type=jnp.float32
    )


def _width(features: int) -> int:
    return max(_FEWEST, 1 << (features - 1).bit_length())
