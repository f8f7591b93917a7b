import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.jax import _rows
from support import ROLLED

LAYERS = 5


def weights(sharding=None):
    random = np.random.default_rng(0)
    layers = [
        {name: random.normal(size=(8, 8)).astype("f4") / 4 for name in ("up", "down")} for _ in range(LAYERS)
    ]
    return jax.device_put({"layers": layers, "head": np.ones(8, "f4")}, sharding)


def loss(params, x):
    for layer in params["layers"]:
        x = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
    return jnp.square(x @ params["head"]).mean()


def step(params, momentum, key, x, *, rate):
    key, draw = jax.random.split(key)
    value, gradients = jax.value_and_grad(loss)(params, x + jax.random.normal(draw, x.shape))
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradients)
    return jax.tree.map(lambda p, m: p - rate * m, params, momentum), momentum, key, {"loss": value}


def train(jitted, sharding, steps=3):
    state = weights(sharding), jax.tree.map(jnp.zeros_like, weights(sharding)), jax.random.key(1)
    x = jax.device_put(np.ones((16, 8), "f4"), sharding)
    for _ in range(steps):
        *state, metrics = jitted(*state, x=x, rate=1e-3)
    return state[:2], metrics


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_loop_agrees_with_jax_and_stacks_only_once(is_sharded, monkeypatch, capsys):
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[3, 1, 0, 2]], ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data")) if is_sharded else None
    options = {"donate_argnums": (0, 1), "static_argnames": "rate"}
    expected, stacked, stack = train(jax.jit(step, **options), sharding), [], jnp.stack
    monkeypatch.setattr(_rows.jnp, "stack", lambda layers: stacked.append(layers) or stack(layers))
    found = train(hlopass.jax.jit(step, pipeline=ROLLED, verbose=True, **options), sharding)
    assert len(stacked) == 4 and all(each.is_deleted() for layers in stacked for each in layers)
    assert capsys.readouterr().err.count("remark: recomputed") == 1
    assert not any("array" in each.__dict__ for each in jax.tree.leaves(found[0][0]["layers"]))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def test_a_row_serves_wherever_an_array_does():
    jitted = hlopass.jax.jit(step, pipeline=ROLLED, static_argnames="rate")
    params, x = train(jitted, None, 1)[0][0], np.ones((2, 8), "f4")
    plain = jax.tree.map(np.asarray, train(jitted, None, 1)[0][0])
    row, same = params["layers"][2]["up"], plain["layers"][2]["up"]
    assert isinstance(row, _rows.Row) and isinstance(row, jax.Array)
    assert float(jax.jit(lambda x: loss(params, x))(x)) == pytest.approx(float(loss(plain, x)), rel=1e-5)
    assert float(jax.jit(loss)(params, x)) == pytest.approx(float(loss(plain, x)), rel=1e-5)
    np.testing.assert_allclose(jax.grad(loss)(params, x)["head"], jax.grad(loss)(plain, x)["head"], rtol=1e-4)
    for use in (
        lambda a: 1 - a * a,
        lambda a: a.T[1:, 0],
        lambda a: a.sum(0),
        jnp.exp,
        jax.device_get,
        jax.device_put,
        copy.deepcopy,
    ):
        np.testing.assert_allclose(use(row), use(same), rtol=1e-5, atol=1e-6)


def test_an_edited_layer_and_another_static_are_seen():
    ours, theirs = (
        hlopass.jax.jit(pipeline=ROLLED, static_argnames="rate")(step),
        jax.jit(step, static_argnames="rate"),
    )
    (params, momentum), _ = train(ours, None, 1)
    params["layers"].reverse()
    params["layers"][1]["up"] = params["layers"][1]["up"].at[0].set(1)
    given = params, momentum, jax.random.key(0), jnp.ones((16, 8))
    for found, wanted in zip(*(jax.tree.leaves(each(*given, rate=0.5)[0]) for each in (ours, theirs))):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_plain_optimize_under_intercept_keeps_the_signature():
    with hlopass.jax.intercept(ROLLED):
        _, found = train(jax.jit(step, static_argnames="rate", donate_argnums=(0, 1)), None)
    np.testing.assert_allclose(
        found["loss"], train(jax.jit(step, static_argnames="rate"), None)[1]["loss"], rtol=1e-4
    )


@pytest.mark.parametrize("mesh", [{"x": 2, "y": 4}, "JAX's own"])
def test_automatic_shardings_are_chosen_and_compiled_once(mesh, capsys):
    mesh = mesh if isinstance(mesh, dict) else jax.make_mesh((2, 4), ("x", "y"))
    options = {"donate_argnums": (0, 1), "static_argnames": "rate"}
    expected = train(jax.jit(step, **options), None)
    found = train(
        hlopass.jax.jit(step, pipeline=ROLLED, mesh=mesh, shardings="auto", verbose=True, **options), None
    )
    said = capsys.readouterr().err
    assert said.count("remark: chose that") == said.count("remark: recomputed") == 1
    assert not found[0][0]["layers"][0]["up"].sharding.is_fully_replicated
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected))):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        assert len(ours.sharding.device_set) == 8


def test_automatic_shardings_keep_what_was_placed_and_need_a_mesh():
    mesh, params = jax.sharding.Mesh(jax.devices()[:4], ("x",)), weights()
    gradient, x = hlopass.jax.jit(jax.grad(loss), shardings="auto"), np.ones((16, 8), "f4")
    with pytest.raises(hlopass.HlopassError, match="needs a mesh"):
        gradient(params, x)
    placed = params | {"head": jax.device_put(params["head"], jax.NamedSharding(mesh, jax.P("x")))}
    np.testing.assert_allclose(gradient(placed, x)["head"], jax.grad(loss)(params, x)["head"], rtol=1e-4)
    with pytest.raises(hlopass.HlopassError, match='goes with shardings="auto"'):
        hlopass.jax.jit(loss, mesh=mesh)


def test_passes_that_want_more_devices_than_jax_uses_are_refused():
    gradient = hlopass.jax.jit(jax.grad(loss), pipeline="auto-shard{strategy=data=4}")
    with pytest.raises(hlopass.HlopassError, match="a module for 4 devices, and JAX runs it on 1"):
        gradient(weights(), np.ones((16, 8), "f4"))


def test_a_repeated_call_skips_python_and_leaves_out_what_is_not_used(monkeypatch):
    function = hlopass.jax.jit(lambda unused, x, power: {"y": x**power}, static_argnames="power")
    assert function(jnp.ones(2), jnp.full(3, 2.0), power=2)["y"].tolist() == [4] * 3
    assert function(jnp.ones(2), jnp.full(3, 2.0), power=3)["y"].tolist() == [8] * 3
    monkeypatch.delattr("hlopass.jax._program.RewrittenProgram.__call__")
    assert function(jnp.ones(2), jnp.full(3, 3.0), power=2)["y"].tolist() == [9] * 3


def residual_step(layers, x):
    def loss(layers):
        return jnp.square(functools.reduce(lambda x, w: x + jax.nn.gelu(x @ w[0]) @ w[1], layers, x)).sum()

    return jax.tree.map(lambda w, g: w - 0.1 * g, layers, jax.grad(loss)(layers))


RESIDUAL_LAYERS = [(np.zeros((32, 256), np.float32), np.zeros((256, 32), np.float32))] * 8


def test_automatic_shardings_leave_the_limit_to_optimize():
    arguments = RESIDUAL_LAYERS, np.ones((4096, 32), np.float32)
    placed = functools.partial(hlopass.jax.jit, residual_step, memory="14M", shardings="auto", mesh={"x": 4})
    with pytest.raises(hlopass.errors.DoesNotFitError):
        placed(pipeline="bridge")(*arguments)
    assert len(placed(pipeline="optimize")(*arguments)) == len(RESIDUAL_LAYERS)


@pytest.mark.parametrize("way_in", ["jit", "intercept"])
def test_the_passes_are_told_the_layers(way_in):
    """Without the names, the first layer would be guessed as two, since its input depends on no weight."""
    found = []

    class NoteLayers(hlopass.Pass):
        def apply(self, module, context):
            found.extend(layer.output.shape for layer in hlopass.analysis.Step.of(module).layers)
            return False

    passes = ["inline", NoteLayers()]
    arguments = RESIDUAL_LAYERS, np.ones((16, 32), np.float32)
    if way_in == "jit":
        hlopass.jax.jit(residual_step, pipeline=passes)(*arguments)
    else:
        with hlopass.jax.intercept(passes):
            jax.jit(residual_step)(*arguments)
    assert set(found) == {(16, 32)}
