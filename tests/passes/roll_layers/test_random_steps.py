"""Random layered training steps must roll into loops, and give what `jax.jit` gives."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from oracle import run_with_jaxlib

SEEDS = range(int(os.environ.get("HLOPASS_TEST_SEEDS", 10)))
BLOCKS = [
    lambda x, w: x + jnp.tanh(x @ w),
    lambda x, w: jax.nn.softmax(x @ w) * x + x,
    lambda x, w: (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1)) @ w,
    lambda x, w: jax.shard_map(jnp.sin, in_specs=P("d"), out_specs=P("d"))(x @ w),
    lambda x, w: jax.lax.with_sharding_constraint(x @ w, P(None, "d")) - x,
    lambda x, w: jax.checkpoint(lambda x, w: jnp.cos(x @ w))(x, w),
]


def random_step(rng):
    blocks, has_skip, is_clipped = (
        rng.choices(BLOCKS, k=rng.randint(1, 3)),
        rng.random() < 0.3,
        rng.random() < 0.5,
    )

    def loss(layers, x):
        first = x = x * 0.5
        for weights in layers:
            for block, w in zip(blocks, weights):
                x = block(x, w)
            x = x + first if has_skip else x
        return (x * x).mean()

    def step(layers, x):
        value, gradients = jax.value_and_grad(loss)(layers, x)
        scale = (
            jax.lax.rsqrt(1 + sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients))) if is_clipped else 1
        )
        return value, jax.tree.map(lambda w, g: w - scale * g, layers, gradients)

    return step, len(blocks)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_step_rolls_and_keeps_its_results(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    step, width = random_step(rng)
    layers = [
        [numbers.standard_normal((8, 8), np.float32) / 3 for _ in range(width)]
        for _ in range(rng.randint(5, 7))
    ]
    x = numbers.standard_normal((4, 8), np.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",), axis_types=(AxisType.Auto,))
    with jax.set_mesh(mesh):
        lowered = jax.jit(step, in_shardings=NamedSharding(mesh, rng.choice([P(), P("d")]))).lower(layers, x)
        expected = jax.tree.leaves(lowered.compile()(layers, x))
    bridged = hlopass.run(hlopass.parse(lowered.as_text()), sharding=rng.choice(["shardy", "gspmd"]))
    rolled = hlopass.run(bridged, "roll-layers")
    assert rolled.find("stablehlo.while")
    for result, wanted in zip(
        run_with_jaxlib(rolled.text(), jax.tree.leaves((layers, x)), 2), expected, strict=True
    ):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-4)
