"""`Constants` sees a `cumsum` however JAX spells it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlopass
from hlopass.analysis import Constants

NUMBERS = np.arange(12, dtype="i4").reshape(3, 4) % 5


def result_of(function, platform, *arrays):
    module = hlopass.parse(jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)))
    module = hlopass.run(module, "inline")
    return Constants(module), module.main.body.returned[0]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cumsum_is_known_on_every_platform(platform, axis):
    constants, value = result_of(lambda: lax.cumsum(jnp.asarray(NUMBERS), axis), platform)
    np.testing.assert_array_equal(constants[value], NUMBERS.cumsum(axis))
    constants, value = result_of(lambda: lax.cumsum(jnp.ones((3, 4), "i4"), axis), platform)
    np.testing.assert_array_equal(constants[value], np.ones((3, 4)).cumsum(axis))
    constants, value = result_of(lambda x: lax.cumsum(x, axis), platform, NUMBERS)
    assert constants[value] is None
    assert constants.running_sum(value) == (value.module.main.body.arguments[0], axis)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    "function",
    [lambda x: lax.cumsum(x, 1, reverse=True), lambda x: lax.cummax(x, 1)],
)
def test_what_only_looks_like_a_cumsum_is_not_one(platform, function):
    constants, value = result_of(lambda: function(jnp.asarray(NUMBERS)), platform)
    assert constants[value] is None and constants.running_sum(value) is None


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_a_cumsum_for_a_gpu_runs_on_a_cpu_once_it_is_expanded(axis, dtype):
    given = NUMBERS.astype(dtype)
    traced = jax.jit(lambda x: lax.cumsum(x, axis)).trace(given)
    after = hlopass.run(hlopass.parse(traced.lower(lowering_platforms=("cuda",))), "expand-scans")
    assert not after.find("chlo.scan")
    np.testing.assert_array_equal(hlopass.compile(after, cache=False)(given)[0], given.cumsum(axis))
