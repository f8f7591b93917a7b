"""`optimize` sees through a scan over layers."""

import jax
import jax.numpy as jnp
import pytest

import hlopass

LAYERS, LENGTH, WIDTH = 5, 128, 8


def layer(x, w):
    q, k, v = (jnp.einsum("btd,de->bte", x, each)[:, :, None] for each in w[:3])
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0]
    return x + jnp.tanh(x @ w[3]) @ w[4], None


def module(body=layer, **settings):
    def step(weights, x):
        gradients = jax.grad(
            lambda weights: jnp.square(jax.lax.scan(body, x, weights, **settings)[0]).mean()
        )(weights)
        return jax.tree.map(lambda w, g: w - g, weights, gradients)

    weights = [jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), "f4")] * 5
    return hlopass.jax.export(step, (weights, jax.ShapeDtypeStruct((2, LENGTH, WIDTH), "f4")), donate=0)


@pytest.mark.parametrize("settings", [{}, {"reverse": True}, {"body": jax.checkpoint(layer)}])
def test_attention_is_raised_and_only_each_layers_input_is_stacked(settings):
    before = module(**settings)
    after = hlopass.run(before, "optimize")
    stacks = [
        each.shape
        for op in after.find("stablehlo.while")
        for each in op.results
        if each.shape[3:] and each.shape[0] == LAYERS
    ]
    assert set(stacks) == {(LAYERS, 2, LENGTH, WIDTH)}
    assert after.main.type == before.main.type and not after.find("stablehlo.exponential")
    assert hlopass.check(before, hlopass.run(before, "optimize", target="cpu"))


def test_a_loop_over_time_stays():
    def loss(w, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    before = hlopass.jax.export(
        lambda w, xs: w - jax.grad(loss)(w, xs), (jnp.ones((4, 4)), jnp.ones((9, 2, 4))), donate=0
    )
    assert len(hlopass.run(before, "inline,unroll-layers").find("stablehlo.while")) == 2
