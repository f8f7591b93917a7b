"""Attention as people write it, for the tests of `raise-attention`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
LOWEST = np.finfo("f4").min


def inputs(length=128, heads=4, key_heads=2):
    random = np.random.default_rng(0)
    q, k, v = (
        random.normal(size=(2, length, count, 16)).astype("f4") for count in (heads, key_heads, key_heads)
    )
    is_real = np.ones((2, length), bool)
    is_real[0, :40] = is_real[1, 90:] = False  # Padding on the left leaves rows that see no key.
    return [q, k, v, is_real]


def eager(
    mask=lambda s, seen: jnp.where(seen, s, LOWEST), cap=None, window=None, change=lambda p: p, is_padded=True
):
    def attend(q, k, v, is_real):
        k, v = (jnp.repeat(each, q.shape[2] // k.shape[2], 2) for each in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3
        distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
        seen = (
            (distance >= 0)
            & (distance < (window or q.shape[1]))
            & (is_real[:, None, None] if is_padded else True)
        )
        weights = jax.nn.softmax(mask(cap * jnp.tanh(scores / cap) if cap else scores, seen))
        return jnp.einsum("bhqk,bkhd->bqhd", change(weights), v)

    return attend


def added(scores, seen):
    return scores + jnp.where(seen, 0, LOWEST)


def with_gradients(attend):
    def step(q, k, v, is_real):
        output, pull_back = jax.vjp(lambda *each: attend(*each, is_real), q, k, v)
        return output, pull_back(jnp.cos(q))

    return step


def _by_a_window(flags):
    length = flags.shape[1]
    return lax.reduce_window(flags, 0, lax.add, (1, length), (1, 1), ((0, 0), (length - 1, 0)))


def by_positions(step=1, window=None, cumsum=_by_a_window):
    """This is how `transformers` masks packed sequences."""

    def attend(q, k, v, is_real):
        places = jnp.arange(is_real.shape[1])
        positions = places - jax.lax.cummax(jnp.where(jnp.diff(is_real, prepend=True), places, 0), 1)
        rises = jnp.diff(positions, prepend=positions[:, :1] - 1)
        ids = cumsum((rises != step).astype("i4"))
        by_query, by_key = positions[:, None, :, None], positions[:, None, None]
        seen = (by_key <= by_query) & (ids[:, None, :, None] == ids[:, None, None])
        seen = seen & (by_key > by_query - window) if window else seen
        return eager(lambda scores, _: jnp.where(seen, scores, LOWEST))(q, k, v, is_real)

    return attend


def sharded(arrays):
    return [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=NamedSharding(MESH, P("data")))
        for each in arrays
    ]
