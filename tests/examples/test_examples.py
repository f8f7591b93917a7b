import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.testing import assert_same_results
from support import EXAMPLES, execute, exported

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(4, 16)).astype("f4"), RANDOM.normal(size=(16, 8)).astype("f4")


def example(name, attribute=None):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[attribute or name]


@pytest.mark.parametrize("name", ["bf16_matmuls", "int8_weights"])
def test_an_example_is_short(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 30


def test_bf16_matmuls(golden):
    before = hlopass.parse("""
        func.func @main(%x: tensor<4x16xf32>, %w: tensor<16x8xf32>) -> tensor<4x8xf32> {
          %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
              : (tensor<4x16xf32>, tensor<16x8xf32>) -> tensor<4x8xf32>
          return %y : tensor<4x8xf32>
        }""")
    after = hlopass.run(before, example("bf16_matmuls"))
    golden(after)
    rounded = [each.astype(jnp.bfloat16).astype("f4") for each in (X, W)]
    np.testing.assert_allclose(execute(after, X, W)[0], rounded[0] @ rounded[1], atol=1e-5)


def test_int8_weights():
    def quantized(arrays):
        x, weight = arrays
        scales = np.abs(weight).max(axis=0) / 127
        return [x, np.round(weight / scales).astype("i1"), scales]

    before = exported(lambda x, weight: x @ weight, X, W)
    after = hlopass.run(before, example("int8_weights", "Int8Weights"))
    assert [str(port.type) for port in after.main.inputs[1:]] == ["tensor<16x8xi8>", "tensor<8xf32>"]
    assert hlopass.check(before, hlopass.Adapted(after, quantized), [X, W], atol=0.1)
    assert not hlopass.check(before, hlopass.Adapted(after, quantized), [X, W], atol=1e-6)


def jax_norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def test_rms_norm_as_jax_writes_it():
    before = exported(jax_norm, X)
    after = hlopass.run(before, example("rms_norm"))
    assert len(after.main.find(target="example.rms_norm")) == 1
    assert_same_results(before, after)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: x * jax.lax.rsqrt(jnp.mean(x * x, axis=0, keepdims=True) + 1e-6),
        lambda x: x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1)[None] + 1e-6),
        lambda x: x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) / 3 + 1e-6),
        lambda x: x.T * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6),
    ],
)
def test_rms_norm_leaves_what_only_looks_like_it(near_miss):
    module = exported(near_miss, np.ones((8, 8), "f4"))
    assert not hlopass.run(module, example("rms_norm")).find("stablehlo.composite")
