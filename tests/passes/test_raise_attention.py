"""Each variant keeps its results and gradients, with inputs large enough that a wrong mask or scale shows."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from support import exported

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


VARIANTS = {
    "selected, with a window": (eager(window=50), {}),
    "added": (eager(added), {}),
    "added and capped, of an awkward length": (eager(added, cap=2.0), {"length": 150}),
    "jax.nn": (
        lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(31, 0)),
        {},
    ),
    "jax.nn with lengths": (
        lambda q, k, v, real: jax.nn.dot_product_attention(
            q, k, v, query_seq_lengths=real.sum(1), key_value_seq_lengths=real.sum(1)
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_results_and_gradients_stay(name, caplog):
    attend, sizes = VARIANTS[name]
    arrays = inputs(**sizes)
    before = exported(with_gradients(attend), *arrays)
    with caplog.at_level(logging.INFO, "hlopass.passes"):
        after = hlopass.run(before, "raise-attention", target="cpu")
    assert "with its backward pass" in caplog.text
    assert hlopass.check(before, after, arrays, atol=2e-4)


def sharded(arrays):
    return [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=NamedSharding(MESH, P("data")))
        for each in arrays
    ]


def test_a_group_may_be_split_over_the_mesh():
    arrays = inputs(key_heads=1)
    before = exported(with_gradients(eager(added)), *sharded(arrays))
    after = hlopass.run(before, "raise-attention", target="cpu")
    assert len(after.find("sdy.manual_computation")) == 2
    assert hlopass.check(before, after, arrays, atol=2e-4)


@pytest.mark.libtpu
def test_the_tpu_runs_each_kernel_once_and_builds_no_scores():
    before = exported(with_gradients(eager(added)), *sharded(inputs(length=4096, heads=8, key_heads=4)))
    after = hlopass.run(before, "optimize")
    assert len(after.find("stablehlo.custom_call", target="tpu_custom_call")) == 3
    assert hlopass.compile(after, "v5e:2x4").report.memory.total < 4 * 4096**2


NEAR_MISSES = {
    "dropout": (
        eager(change=lambda p: p * jax.random.bernoulli(jax.random.key(0), 0.9, p.shape)),
        "as by dropout",
    ),
    "a bias": (eager(lambda s, _: s + jnp.sin(jnp.arange(128.0))), "adds a bias"),
    "a strided mask": (
        eager(lambda s, _: jnp.where((jnp.arange(128)[:, None] - jnp.arange(128)) % 2 == 0, s, LOWEST)),
        "band",
    ),
    "a mild penalty": (eager(lambda s, seen: jnp.where(seen, s, -5.0)), "not a sum of scores and masks"),
    "weights that are used again": (eager(change=lambda p: p / jnp.sort(p)[..., -1:]), "used elsewhere"),
    "a penalty that leaves the scores": (eager(lambda s, seen: s + jnp.where(seen, 0, -1e4)), "all padding"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays(name, caplog):
    attend, reason = NEAR_MISSES[name]
    with caplog.at_level(logging.INFO, "hlopass.passes"):
        after = hlopass.run(exported(attend, *inputs()), "raise-attention")
    assert reason in caplog.text
    assert len(after.find("stablehlo.dot_general")) == 2


def test_a_backward_pass_that_is_not_the_gradient_stays(caplog):
    @jax.custom_vjp
    def softmax(scores):
        return jax.nn.softmax(scores)

    softmax.defvjp(lambda scores: (softmax(scores),) * 2, lambda weights, pulled: (weights * pulled,))

    def attend(q, k, v, _):
        return jnp.einsum("bhqk,bkhd->bqhd", softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)

    with caplog.at_level(logging.INFO, "hlopass.passes"):
        hlopass.run(exported(with_gradients(attend), *inputs(key_heads=4)), "raise-attention")
    assert "not the gradient of its softmax" in caplog.text


@pytest.mark.parametrize("shape", [(256, 256), (128, 384), (384, 128)])
def test_a_mask_that_is_kept_by_its_diagonals_equals_jaxs(shape):
    from hlopass.passes.raise_attention._splash import _CausalMask, _LocalMask, splash

    for ours, theirs, settings in (
        (_CausalMask, splash.CausalMask, [3]),
        (_LocalMask, splash.LocalMask, [(40, 0), 0]),
        (_LocalMask, splash.LocalMask, [(40, None), 0]),
    ):
        for block in (np.s_[:, :], np.s_[64:128, 0:128]):
            np.testing.assert_array_equal(ours(shape, *settings)[block], theirs(shape, *settings)[block])
