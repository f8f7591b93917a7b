"""Random draws, from XLA's generator of bits. They have PyTorch's distributions, but not its values."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.composites import DRAW_BITS, draw
from hlopass.torch.recorder.lowerings._table import Result, cast, is_float, lowers, wide, widened


def key_from(seed: Array) -> Array:
    halves = lax.bitcast_convert_type(jnp.asarray(seed), np.uint32)
    return jax.random.wrap_key_data(jnp.concatenate([halves, halves]), impl="rbg")


def _uniform(key: Array, out: Result) -> Array:
    return jax.random.uniform(key, out.shape, np.float64 if out.dtype == np.float64 else np.float32)


@lowers("rand rand_like", draws=True)
def _rand(out: Result, key: Array, *_: Any, **__: Any) -> Array:
    """Draw in the result's own dtype, since a wider number could round up to 1."""
    return jax.random.uniform(key, out.shape, out.dtype)


@lowers("uniform", draws=True)
def _uniform_between(out: Result, key: Array, x: Array, low: float = 0, high: float = 1) -> Array:
    drawn = cast(low + (high - low) * _uniform(key, out), out.dtype)
    return jnp.where(drawn == cast(high, out.dtype), cast(low, out.dtype), drawn)


@lowers("randn randn_like", draws=True)
def _randn(out: Result, key: Array, *_: Any, **__: Any) -> Array:
    return jax.random.normal(key, out.shape, wide(out.dtype))


@lowers("normal", draws=True)
def _normal(out: Result, key: Array, mean: Any = 0, deviation: Any = 1, *_: Any, **__: Any) -> Array:
    return _randn(out, key) * cast(deviation, wide(out.dtype)) + cast(mean, wide(out.dtype))


lowers("normal_functional", draws=True)(lambda out, key, x, *moments: _normal(out, key, *moments))


@lowers("bernoulli", draws=True)
def _bernoulli(out: Result, key: Array, x: Array, chance: Any = None) -> Array:
    """Draw flags. With one chance for all, as in dropout, an attention's kernel can draw a block again."""
    chance = x if chance is None else chance
    if len(out.shape) < 2 or np.ndim(chance) or out.dtype == np.float64:
        drawn = _uniform(key, out)
        return drawn < cast(chance, drawn.dtype)
    *rows, count = out.shape
    words = jax.random.bits(key, (math.prod(rows) + count,), np.uint32)
    threshold = jnp.ceil(cast(chance, np.dtype(np.float32)) * 2**DRAW_BITS).astype(np.uint32)
    return draw(words[count:].reshape(*rows, 1), words[:count], threshold)


def _integers(out: Result, key: Array, low: int, high: int | None) -> Array:
    if high is None:  # These are all that the dtype holds exactly.
        exact = 2 ** (jnp.finfo(out.dtype).nmant + 1) if is_float(out.dtype) else 1
        high = 1 + (np.iinfo(out.dtype).max if out.dtype.kind in "iu" else exact)
    offsets = jax.random.bits(key, out.shape, np.uint64) % np.uint64(high - low)
    return offsets.astype(np.int64) + low


lowers("randint.default randint.generator", draws=True)(
    lambda out, key, high, _, **__: _integers(out, key, 0, high)
)
lowers("randint.low randint.low_generator", draws=True)(
    lambda out, key, low, high, _, **__: _integers(out, key, low, high)
)
lowers("randint_like.default randint_like.generator random.to", draws=True)(
    lambda out, key, _, high, **__: _integers(out, key, 0, high)
)
lowers("randint_like.low_dtype randint_like.low_generator_dtype random.from", draws=True)(
    lambda out, key, _, *ends, **__: _integers(out, key, *ends)
)
lowers("random.default", draws=True)(lambda out, key, _: _integers(out, key, 0, None))


@lowers("randperm", draws=True)
def _permutation(out: Result, key: Array, count: int, **_: Any) -> Array:
    return jnp.argsort(jax.random.bits(key, (count,), np.uint64))


@lowers("multinomial", draws=True)
def _multinomial(out: Result, key: Array, chances: Array, count: int, replacement: bool = False) -> Array:
    logits = jnp.log(widened(chances))
    if replacement:
        return jax.random.categorical(key, logits[..., None, :], shape=out.shape)
    noisy = logits + jax.random.gumbel(key, logits.shape, logits.dtype)
    return jnp.argsort(noisy, descending=True)[..., :count]


lowers("poisson", draws=True)(
    lambda out, key, rates, *_: jax.random.poisson(_splittable(key), widened(rates))
)
lowers("_standard_gamma", draws=True)(
    lambda out, key, x, *_: jax.random.gamma(_splittable(key), widened(x), dtype=wide(x.dtype))
)


def _splittable(key: Array) -> Array:
    """Return a key of JAX's default kind, which the draws that it makes in a loop need."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="threefry2x32")
