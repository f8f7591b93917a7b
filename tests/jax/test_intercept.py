import asyncio
import logging
from dataclasses import dataclass
from functools import partial

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.dialects import stablehlo
from hlopass.jax import intercept
from support import run_python

X = np.arange(8, dtype=np.float32)


@hlopass.pattern("stablehlo.sine")
def sine_to_cosine(op):
    """It changes results, so a test can tell whether a program went through it."""
    return stablehlo.cosine(op.operands[0])


def test_inside_and_outside_share_no_executable():
    function = jax.jit(lambda x: jnp.sin(x))
    for _ in range(2):
        for call in (function, jnp.sin):
            np.testing.assert_allclose(call(X), np.sin(X), atol=1e-6)
            with intercept(sine_to_cosine):
                np.testing.assert_allclose(call(X), np.cos(X), atol=1e-6)
                with intercept("cse"):
                    np.testing.assert_allclose(call(X), np.sin(X), atol=1e-6)


def test_equal_blocks_compile_once():
    traces = []

    @intercept("simplify")
    @jax.jit
    def function(x):
        traces.append(x)
        return x + 1

    assert [function(X)[0], function(X)[0], len(traces)] == [1, 1, 1]


def test_a_pass_that_keeps_notes_is_not_taken_for_its_twin():
    @dataclass(frozen=True)
    class NoteNames(hlopass.Pass):
        names: list

        def apply(self, module, context):
            self.names.append(module.name)
            return False

    for names in ([], []):
        with intercept(NoteNames(names)):
            jnp.cos(X)
        assert names == ["jit_cos"]


@pytest.mark.parametrize("pipeline", ["bridge", "simplify", "optimize"])
def test_transforms_donation_meshes_and_callbacks_work_as_ever(pipeline):
    mesh, seen = jax.sharding.Mesh(np.array(jax.devices())[[3, 6, 1, 4, 7, 0, 5, 2]], "data"), []

    @partial(jax.jit, donate_argnums=0)
    def step(state, unused, x):
        jax.debug.callback(seen.append, x.sum())
        x = jax.shard_map(
            lambda a: a + jax.lax.axis_index("data"),
            mesh=mesh,
            out_specs=jax.P("data"),
            in_specs=jax.P("data"),
        )(x)
        return {"w": state["w"] - jax.vmap(jax.grad(lambda w, a: (w * a) ** 2))(state["w"], x)}

    state, x = jax.device_put(({"w": np.ones(8, np.float32)}, X), jax.NamedSharding(mesh, jax.P("data")))
    with intercept(pipeline):
        new = step(state, 1, x)
    jax.effects_barrier()
    assert new["w"].tolist() == (1 - 8 * X**2).tolist()
    assert (new["w"].sharding, state["w"].is_deleted(), seen) == (x.sharding, True, [28])


def test_a_site_is_bound_in_the_programs_that_have_it():
    with intercept(bind={"my.scale": lambda x: x * 3}):
        assert jax.ffi.ffi_call("my.scale", jax.ShapeDtypeStruct((8,), "float32"))(jnp.negative(X))[1] == -3


def test_a_changed_signature_is_refused():
    def layers(x, weights):
        for each in weights:
            x = jnp.tanh(x @ each) + x
        return x

    with (
        intercept("roll-layers{stack-arguments}"),
        pytest.raises(hlopass.HlopassError, match="changed the signature of jit_layers"),
    ):
        jax.jit(layers)(np.ones((4, 4)), [np.ones((4, 4))] * 6)


def test_a_pass_names_the_option_that_keeps_the_signature():
    @dataclass(frozen=True)
    class _AddArgument(hlopass.Pass):
        keeps_signature_if = ("count", 0)
        count: int = 1

        def apply(self, module, context):
            module.main.add_inputs([module.main.input(0).type] * self.count)
            return True

    with intercept(_AddArgument()):
        np.testing.assert_array_equal(jax.jit(lambda x: -x)(X), -X)
    with intercept(_AddArgument(2)), pytest.raises(hlopass.HlopassError, match="changed the signature"):
        jax.jit(lambda x: -x)(X)
    lowered = hlopass.jax.jit(lambda x: -x, pipeline=_AddArgument(2)).lower(X)
    np.testing.assert_array_equal(lowered.compile()(X), -X)


def test_a_recompile_is_explained(caplog):
    @partial(jax.jit, static_argnums=1)
    def scaled(x, scale):
        return x * scale

    with intercept("cse", explain=True), caplog.at_level(logging.WARNING, "hlopass.intercept"):
        for arguments in [(X, 2.5), (X, 2.5), (X, 3.5), (X[:4], 3.5)]:
            scaled(*arguments)
    constant, shape = caplog.messages
    assert all(each in constant for each in ("jit_scaled is compiled again", "2.5", "3.5"))
    assert "arg 0" in shape


def test_the_persistent_cache_hits_a_renamed_function(tmp_path):
    run_python(
        f"""
        import os, jax, numpy as np, hlopass
        from jax._src import compiler

        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        def first(x): return x * 2
        def renamed(y): return y * 2
        def other(x): return x * 3

        hook = vars(compiler).pop("compile_or_get_cached")
        try:
            hlopass.jax.intercept().__enter__()
        except hlopass.HlopassError as error:
            assert jax.__version__ in str(error)
        else:
            raise AssertionError("a missing hook went unnoticed")
        compiler.compile_or_get_cached = hook

        with hlopass.jax.intercept():
            for function, result, count in [(first, 2, 1), (renamed, 2, 1), (other, 3, 2)]:
                assert float(jax.jit(function)(np.float32(1))) == result
                assert len(entries := os.listdir({str(tmp_path)!r})) == count, entries
        """
    )


@pytest.mark.parametrize("stage", [lambda f: f.lower, jax.export.export], ids=["lowered", "exported"])
def test_parse_and_run_take_what_jax_staged(stage):
    staged = stage(jax.jit(lambda unused, x: x * 2))(X[:2], X)
    assert len(hlopass.parse(staged).main.inputs) == 1
    assert hlopass.compile(hlopass.run(staged), cache=False)(X[:2], X)[0].tolist() == (X * 2).tolist()


def test_a_lowering_that_is_compiled_on_both_sides_keeps_them_apart():
    function = jax.jit(lambda x: jnp.sin(x))
    for lowered in (function.lower(X), intercept(sine_to_cosine)(function.lower)(X)):
        for _ in range(2):
            assert intercept(sine_to_cosine)(lowered.compile)()(X)[0] == 1
            assert lowered.compile()(X)[0] == function(X)[0] == 0


def test_a_decorated_body_is_intercepted_whenever_it_runs_and_only_then():
    @intercept(sine_to_cosine)
    def steps():
        given = yield jnp.sin(X)[0]
        yield jnp.sin(given)[0]

    @intercept(sine_to_cosine)
    async def items():
        await asyncio.sleep(0)
        yield jnp.sin(X)[0]

    @intercept(sine_to_cosine)
    async def inside():
        await asyncio.sleep(0)
        return jnp.sin(X)[0]

    async def outside():
        return [jnp.sin(X)[0], *[each async for each in items()], jnp.sin(X)[0]]

    async def both():
        return await asyncio.gather(inside(), outside())

    started = steps()
    assert [next(started), jnp.sin(X)[0], started.send(X)] == [1, 0, 1]
    assert asyncio.run(both()) == [1, [0, 1, 0]]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_block_inside_a_transformation_says_that_it_cannot_work(transform, recwarn):
    with intercept(sine_to_cosine):
        transform(intercept(sine_to_cosine)(lambda x: jnp.sin(x)))(0.0)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="cannot run its passes"):
        transform(intercept(sine_to_cosine)(lambda x: jnp.sin(x)))(0.0)


def test_a_pass_may_emit_while_jax_folds_constants():
    @hlopass.pattern("stablehlo.sine")
    def add_steps(op):
        return hlopass.jax.emit(
            lambda x: jax.lax.fori_loop(0, 2, lambda i, x: x + jnp.ones(8), x), *op.operands
        )

    def outer(y):
        with jax.ensure_compile_time_eval():
            return jax.jit(lambda x: jnp.sin(x))(X) + y

    with intercept(add_steps):
        assert jax.jit(outer)(1.0).tolist() == (X + 3).tolist()


def test_an_argument_may_be_in_host_memory_on_a_cpu():
    device = jax.devices()[0]
    on_host = jax.device_put(X, jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host"))
    function = jax.jit(
        lambda w: jax.device_put(w, jax.sharding.SingleDeviceSharding(device, memory_kind="device")) * 2
    )
    assert intercept()(function)(on_host).tolist() == (X * 2).tolist()


def test_remarks_and_programs_are_shown_on_request(tmp_path, capsys):
    with intercept(sine_to_cosine, verbose=True, dump_to=tmp_path):
        jax.jit(lambda x: jnp.sin(jnp.sin(x)))(X)
    assert "sine-to-cosine rewrote this stablehlo.sine (2 times" in capsys.readouterr().err
    after, before = map(hlopass.load, sorted(tmp_path.iterdir()))
    assert len(before.find("stablehlo.sine")) == len(after.find("stablehlo.cosine")) == 2
