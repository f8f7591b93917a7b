"""Sharded JAX programs. Each takes one 8x8 array, whose rows are split over `data`."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.arange(64, dtype=np.float32).reshape(8, 8)
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@cache
def jitted(name):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
    return jax.jit(lambda x: PROGRAMS[name](mesh, x), in_shardings=NamedSharding(mesh, P("data")))


def manual(mesh, body, inputs, outputs, axes=()):
    return jax.shard_map(
        body, mesh=mesh, in_specs=inputs, out_specs=outputs, axis_names=set(axes), check_vma=False
    )


def constrained(mesh, x, *spec):
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))


@program
def open_dimensions(mesh, x):
    return constrained(mesh, constrained(mesh, x * 2, P.UNCONSTRAINED, "model") + 1, ("model", "data"))


@program
def collectives(mesh, x):
    def body(x):
        shifted = lax.ppermute(x, "model", [(i, (i + 1) % 4) for i in range(4)])
        swapped = lax.all_to_all(x, "model", 0, 1, tiled=True)
        return (
            shifted + lax.axis_index("model"),
            lax.psum(x, "data"),
            swapped,
            lax.all_gather(x, ("model", "data")),
        )

    return manual(
        mesh, body, P("data", "model"), (P("data", "model"), P(None, "model"), P(("data", "model")), P())
    )(x)


@program
def without_inputs(mesh, x):
    return (
        x
        + manual(mesh, lambda: jnp.full((4, 2), lax.axis_index(("model", "data"))), (), P("data", "model"))()
    )


@program
def passes_through(mesh, x):
    spec = P("data", "model")
    return manual(mesh, lambda x, unused: (x, jnp.ones((1, 1))), spec, (P("model", "data"), spec))(x, -x)


@program
def partly_manual(mesh, x):
    def body(x):
        return lax.psum(x * 2, "data")

    return manual(mesh, body, P("data"), P(), ["data"])(constrained(mesh, x, "data", "model"))


@program
def partly_manual_over_each_axis(mesh, x):
    x = manual(mesh, lambda x: x - x.max(), P("data"), P("data"), ["data"])(x)
    return manual(mesh, lambda x: x - x.max(), P(None, "model"), P(None, "model"), ["model"])(x)


@program
def nested(mesh, x):
    inner = manual(None, lambda x: x - lax.pmax(x, "model"), P(None, "model"), P(None, "model"), ["model"])
    return manual(mesh, lambda x: inner(x + x.sum()) * 2, P("data"), P("data"), ["data"])(x)


@program
def nested_in_one_dimension(mesh, x):
    inner = manual(None, lambda x: x * x.sum(), P("data"), P("data"), ["data"])
    return manual(mesh, lambda x: inner(x), P("model"), P("model"), ["model"])(x)


@program
def inside_loop(mesh, x):
    shift = manual(mesh, lambda x: lax.ppermute(x, "data", [(0, 1), (1, 0)]) + 1, P("data"), P("data"))
    return lax.fori_loop(0, 3, lambda i, x: lax.cond(i > 0, shift, jnp.negative, x), x)


@program
def around_loop(mesh, x):
    def body(x):
        return lax.fori_loop(0, 3, lambda i, x: lax.psum(x, "model") / 4 + lax.axis_index("data") * i, x)

    return manual(mesh, body, P("data", "model"), P("data", "model"))(x)


@program
def function_inside_and_outside(mesh, x):
    centred = jax.jit(lambda x: x - x.mean())
    return centred(x[:4]), manual(mesh, centred, P("data"), P("data"))(x)


@program
def two_meshes(mesh, x):
    other = Mesh(mesh.devices.reshape(4, 2), ("a", "b"))
    return constrained(mesh, manual(other, lambda x: lax.psum(x, "b"), P("a", "b"), P("a"))(x), None, "model")


@program
def axis_of_size_one(mesh, x):
    other = Mesh(mesh.devices.reshape(2, 1, 4), ("a", "one", "b"))
    x = manual(other, lambda x: x * 2, P("one"), P("one"), ["one"])(x)
    return manual(other, lambda x: x - x.max(), P(("a", "one")), P(("a", "one")), ["a", "one"])(x)


@program
def prng_keys(mesh, x):
    keys = constrained(mesh, jax.random.split(jax.random.key(0), 8), ("data", "model"))
    return x + manual(mesh, jax.vmap(lambda key: jax.random.key_data(key)[0] % 7), P("data"), P("data"))(keys)


@program
def several_results(mesh, x):
    x, y = jax.jit(lambda x: lax.sort((-x, x)), out_shardings=NamedSharding(mesh, P("model")))(x)
    return jax.jit(lambda x: constrained(mesh, x, P.UNCONSTRAINED, None))(x), y
