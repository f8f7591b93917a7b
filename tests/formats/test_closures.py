"""A `Lowered` takes the function's own arguments, although JAX may pass closed-over arrays before them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from support import execute

TABLE = np.arange(400, dtype="f4")
X = np.full(400, 2, "f4")


@pytest.mark.parametrize("unused", [0, 1, 2])
@pytest.mark.parametrize("table", [TABLE, TABLE.astype("f8"), TABLE.astype(jnp.bfloat16)])
def test_an_argument_never_takes_the_place_of_a_closed_over_array(table, unused):
    arrays = [*[-X] * unused, X]
    jitted = jax.jit(lambda *arrays: arrays[-1] * table, donate_argnums=unused)
    module = hlopass.parse(jitted.lower(*arrays))
    assert [port.is_donated for port in module.main.inputs] == [True]
    np.testing.assert_array_equal(execute(module, *arrays)[0], 2 * table.astype("f4"))


def test_sharded_arrays_and_keys_are_closed_over_too():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("d",)), jax.P("d"))
    table, keys = jax.device_put(TABLE, split), jax.random.split(jax.random.key(0), 400)
    jitted = jax.jit(lambda x: x * table + jax.vmap(jax.random.uniform)(keys), in_shardings=split)
    np.testing.assert_allclose(execute(hlopass.parse(jitted.lower(X)), X)[0], jitted(X), rtol=1e-6)
