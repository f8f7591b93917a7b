"""The two ways to put sequences into one call of cuDNN. All arrays are `[examples, tokens, ...]`.

cuDNN does not define what it gives for a token beyond its sequence's length, so that is never used.
"""

from __future__ import annotations

from typing import Any, Protocol

import jax
import jax.numpy as jnp

from hlopass.passes.lower_attention._sequences import NO_SEQUENCE


class Side(Protocol):
    """The queries, or the keys, of one call."""

    holds: Any
    """Whether each token is in the call."""
    lengths: Any
    starts: Any

    def there(self, array: Any) -> Any:
        """Move each token to where cuDNN expects it."""

    def back(self, array: Any) -> Any:
        """Move each token of the call to its own place again."""

    def normalizer_there(self, normalizer: Any) -> Any:
        """Turn `[examples, tokens, heads]` into cuDNN's `[sequences, heads, tokens]`."""

    def normalizer_back(self, normalizer: Any) -> Any: ...


class Gathered:
    """One sequence of each example, moved to the example's front. Every card with cuDNN takes that."""

    starts = None

    def __init__(self, numbers: Any, number: Any) -> None:
        self.holds, count = numbers == number, numbers.shape[1]
        # cuDNN gives NaN for a sequence with no keys, so an example with no such sequence gets one of zeros.
        self.lengths = jnp.maximum(1, self.holds.sum(1, jnp.int32))
        self._places = jnp.where(self.holds, jnp.cumsum(self.holds, 1, jnp.int32) - 1, count)
        self._sources = jax.vmap(lambda places: _inverse(places, count, count))(self._places)

    def there(self, array: Any) -> Any:
        return jax.vmap(_taken)(array, self._sources)

    def back(self, array: Any) -> Any:
        return jax.vmap(_taken)(array, self._places)

    def normalizer_there(self, normalizer: Any) -> Any:
        return self.there(normalizer).swapaxes(1, 2)

    def normalizer_back(self, normalizer: Any) -> Any:
        return self.back(normalizer.swapaxes(1, 2))


class InPlace:
    """A number of `slots` for sequences of any examples, which stay where they are and are named by offsets.

    The sequences are numbered through the whole batch, and each is one run of tokens. Slots that are left
    over come last, have no length and start at the batch's end.
    """

    def __init__(self, numbers: Any, first: Any, slots: int) -> None:
        self.holds = (numbers != NO_SEQUENCE) & (numbers >= first) & (numbers < first + slots)
        self._slots = jnp.where(self.holds, numbers - first, slots)
        flat = self._slots.ravel()
        edges = jnp.pad(flat[1:] != flat[:-1], 1, constant_values=True)
        starts = _inverse(jnp.where(edges[:-1], flat, slots), slots, flat.size)
        lasts = _inverse(jnp.where(edges[1:], flat, slots), slots, flat.size - 1)
        self.lengths, self.starts = lasts + 1 - starts, starts

    def there(self, array: Any) -> Any:
        return array

    back = there

    def normalizer_there(self, normalizer: Any) -> Any:
        tokens = self.starts[:, None] + jnp.arange(normalizer.shape[1])
        return _taken(normalizer.reshape(self.holds.size, -1), tokens).swapaxes(1, 2)

    def normalizer_back(self, normalizer: Any) -> Any:
        places = jnp.arange(self.holds.size).reshape(self.holds.shape) - _taken(self.starts, self._slots)
        return normalizer.at[self._slots, :, places].get(mode="clip")


def _inverse(places: Any, count: int, default: int) -> Any:
    """Return, for each of `count` places, the index at which `places` has it, or else the `default`."""
    return (
        jnp.full(count, default, jnp.int32)
        .at[places]
        .set(jnp.arange(len(places), dtype=jnp.int32), mode="drop")
    )


def _taken(array: Any, indices: Any) -> Any:
    """Look up rows, with zeros for an index past the end."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
