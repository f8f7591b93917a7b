import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlopass
from hlopass.analysis import Dimensions
from hlopass.rewrite import in_chunks
from support import execute, exported

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 12, 5)).astype("f4")
W = RANDOM.normal(size=(5, 7)).astype("f4")
LABELS = RANDOM.integers(0, 7, (2, 12)).astype("i4")


def chunked(function, *arrays, dim=1, count=3, first="inline", **options):
    module = hlopass.run(exported(function, *arrays), first)
    [dimension] = Dimensions.of(module)[module.main.inputs[0].value][dim]
    in_chunks(module.main.ops[:-1], dimension, count, **options)
    module.verify()
    return module


def assert_same(module, function, *arrays, tolerance=1e-5):
    for actual, expected in zip(execute(module, *arrays), jax.tree.leaves(function(*arrays)), strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), tolerance, tolerance)


def loss(x, w, labels):
    logits = x.reshape(24, 5) @ w
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels.reshape(24), 7)).sum() / 24


@pytest.mark.parametrize(("dim", "count"), [(0, 2), (1, 3), (1, 12), (1, 1)])
def test_a_loss_and_its_gradients_never_hold_all_logits(dim, count):
    step = jax.value_and_grad(loss, (0, 1))
    module = chunked(step, X, W, LABELS, dim=dim, count=count)
    assert_same(module, step, X, W, LABELS)
    assert {op.result.shape for op in module.find("stablehlo.exponential")} == {(24 // count, 7)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + jnp.arange(12)[:, None],
        lambda x: x * lax.broadcasted_iota("f4", x.shape, 2) + lax.broadcasted_iota("f4", x.shape, 1),
        lambda x: jnp.concatenate([x[..., 1:3], -x], 2).transpose(1, 2, 0),
        lambda x: jnp.cumsum(x, 2) + jnp.sort(x, 2)[::-1],
        lambda x: jnp.pad(x, ((1, 0), (0, 0), (0, 2))),
        lambda x: x[np.array([1, 0, 1])],
        lambda x: jnp.asarray(W)[(x[..., 0] > 0).astype("i4")],
        lambda x: jnp.ones((3, 5)).at[(x[..., 0] > 0).astype("i4")].add(x),
        lambda x: (x.argmax(2), (x > 0).sum()),
    ],
)
def test_ops_that_keep_or_sum_the_dimension(function):
    assert_same(chunked(function, X), function, X)


def test_interleaved_chunks_are_put_back_in_order():
    step = jax.value_and_grad(loss, (0, 1))
    assert_same(chunked(step, X, W, LABELS, interleave=True), step, X, W, LABELS)


def test_a_call_gets_a_smaller_function_unless_that_counts_along_the_dimension():
    inner = jax.jit(lambda x, y: (jnp.where(x > 0, y, 2), jnp.ones_like(x), jnp.arange(5.0)))

    def function(x):
        first, ones, counted = inner(x, -x)
        return inner(first + ones, jnp.zeros_like(x))[0], counted

    assert_same(chunked(function, X, first=""), function, X)
    with pytest.raises(hlopass.HlopassError, match="'func.call' cannot run in chunks"):
        chunked(lambda x: jax.jit(lambda x: x + jnp.arange(12)[:, None])(x), X, first="")


def test_sums_that_are_added_share_a_total_unless_one_starts_from_a_value():
    def function(x, start):
        rows = (x[..., 0] > 0).astype("i4")
        return jnp.full((5, 5), start).at[rows].add(x) + jnp.einsum("btd,bte->de", x, x).T

    for start, totals in ((0.0, 1), (1.0, 2)):
        module = chunked(lambda x, start=start: function(x, start), X)
        assert_same(module, lambda x, start=start: function(jnp.asarray(x), start), X)
        assert len(module.find("stablehlo.while")[0].results) == 1 + totals


def test_narrow_floats_are_summed_in_float32():
    x = np.ones((1, 1024, 1), jnp.bfloat16)
    module = chunked(lambda x: jnp.einsum("btd,bte->de", x, x), x, count=1024)
    assert execute(module, x)[0] == 1024


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.cumsum(x, 1),
        lambda x: x[:, ::-1],
        lambda x: jnp.sort(x, 1),
        lambda x: x[:, 1:],
        lambda x: x.max(1),
        lambda x: x - x.sum(1, keepdims=True),
        lambda x: jnp.einsum("bqd,bkd->bqk", x, x),
        lambda x: x[:, np.arange(12) * 5 % 12],
        lambda x: lax.pad(x, 0.0, ((0, 0, 0), (1, -1, 0), (0, 0, 0))),
        lambda x: lax.conv(x.transpose(0, 2, 1), jnp.ones((5, 5, 3)), (1,), "SAME"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
        lambda x: x.at[:, np.arange(12) * 5 % 12].add(x),
        lambda x: lax.dynamic_update_slice(x, x[:, :2], (0, 3, 0)),
        lambda x: jnp.fft.fft(x, axis=1),
        lambda x: jnp.concatenate([x, x], 1),
        lambda x: x * lax.rng_bit_generator(jnp.zeros(4, "u4"), x.shape)[1],
    ],
)
def test_what_needs_the_whole_dimension_is_refused_before_any_edit(function):
    module = hlopass.run(exported(function, X), "inline")
    before, [dimension] = str(module), Dimensions.of(module)[module.main.inputs[0].value][1][:1]
    with pytest.raises(hlopass.HlopassError, match="cannot run in chunks"):
        in_chunks(module.main.ops[:-1], dimension, 2)
    assert str(module) == before


def test_chunks_must_be_equal():
    with pytest.raises(hlopass.HlopassError, match="12 cannot be cut into 5 equal chunks"):
        chunked(jnp.sin, X, count=5)
