"""`simplify` leaves every bit of every result as it was."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import hlopass
from support import execute, exported

AWKWARD = np.array([[0.0, -0.0, np.nan, np.inf], [-np.inf, 1.5, -2.0, 3e38]], "f4")
CONSTANTS = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, np.inf, np.nan])
STEPS = {
    "add": lambda x, c: x + c,
    "subtract": lambda x, c: x - c,
    "subtract from": lambda x, c: c - x,
    "multiply": lambda x, c: x * c,
    "divide": lambda x, c: x / c,
    "maximum": jnp.maximum,
    "negate": lambda x, _: -x,
    "cancel": lambda x, _: x - x,
    "transpose": lambda x, _: x.T,
    "reshape": lambda x, _: x.reshape(-1).reshape(x.shape[::-1]),
    "broadcast": lambda x, _: jnp.broadcast_to(x[None], (2, *x.shape))[1],
    "narrow": lambda x, _: x.astype(jnp.bfloat16).astype("f4"),
    "select": lambda x, c: lax.select(jnp.full(x.shape, c) > 0, x, -x),
    "compare": lambda x, _: lax.select(x == x, x, jnp.zeros_like(x)),
    "indicators": lambda x, c: jnp.where(x > 0, 1.0, 0.0) * jnp.where(x < c, 1.0, 0.0),
    "flags": lambda x, c: lax.select((x > 0).astype("u1") & (x < c).astype("u1") == 0, x, -x),
    "gram": lambda x, _: ((finite(x).T @ finite(x)).T[None].reshape(-1, x.shape[1]) @ finite(x).T).T,
    "split": lambda x, _: jnp.concatenate([x[:1], x[1:]]),
}


def finite(x):
    """Small whole numbers, whose sums are the same in any order."""
    return jnp.round(jnp.clip(jnp.nan_to_num(x), 1, 4))


def interpreted(module):
    """XLA's own simplifier is not exact, so it is turned off."""
    options = {"xla_disable_hlo_passes": "algsimp,simplify-fp-conversions"}
    return np.asarray(hlopass.compile(module, cache=False, options=options)(AWKWARD)[0])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), CONSTANTS), min_size=1, max_size=6))
def test_no_result_changes(steps):
    def program(x):
        for name, constant in steps:
            x = STEPS[name](x, np.float32(constant))
        return x

    before = exported(program, AWKWARD)
    after = hlopass.run(before, "inline,simplify")
    old, new = interpreted(before), interpreted(after)
    np.testing.assert_array_equal(old, new)
    assert (np.signbit(old) == np.signbit(new))[~np.isnan(old)].all()
    assert len(after.find()) <= len(hlopass.run(before, "inline").find())


def test_no_constant_grows():
    module = exported(
        lambda x: x + jnp.broadcast_to(np.arange(4, dtype="f4") * 2, (512, 4)), np.ones((512, 4), "f4")
    )
    after = hlopass.run(module, "simplify")
    assert max(op.result.constant.size for op in after.find("stablehlo.constant")) == 4
    assert (execute(after, np.zeros((512, 4), "f4"))[0][-1] == [0, 2, 4, 6]).all()


def test_many_picked_elements_become_one_gather():
    def interleave(a, b, c):
        return lax.concatenate([c, *(each[i : i + 1] for i in reversed(range(6)) for each in (a, b))], 0)

    arrays = np.arange(6.0, dtype="f4"), np.array([-0.0, np.nan, 7, 8, 9, 10], "f4"), np.ones(1, "f4")
    before = exported(interleave, *arrays)
    after = hlopass.run(before, "simplify")
    assert (len(after.find("stablehlo.slice")), len(after.find("stablehlo.gather"))) == (0, 1)
    assert execute(after, *arrays)[0].tobytes() == execute(before, *arrays)[0].tobytes()
