"""Replacements written as JAX functions."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.dialects import stablehlo
from hlopass.jax import emit
from support import execute, unary

X = np.linspace(-2, 2, 8, dtype=np.float32)
TWO_SINES = "%t = stablehlo.sine %x : T\n%y = stablehlo.sine %t : T"


def with_sines_replaced(replacement, text=None):
    module = hlopass.parse(text or unary())
    for op in module.find("stablehlo.sine"):
        with op.building():
            op.replace_with(replacement(op.operands[0]))
    module.verify()
    return module


def test_in_a_pattern_with_helper_functions():
    @hlopass.pattern("stablehlo.sine")
    def _sine_to_silu(op):
        return emit(jax.nn.silu, stablehlo.negate(op.operands[0]))

    module = hlopass.run(hlopass.parse(unary(TWO_SINES)), _sine_to_silu)
    assert len(module.functions) == 1
    np.testing.assert_allclose(execute(module, X)[0], jax.nn.silu(-jax.nn.silu(-X)), rtol=1e-6)


@pytest.mark.parametrize("symbol", ["mesh", "pod"])
def test_emitted_shardings_name_the_modules_mesh(symbol):
    @hlopass.pattern("stablehlo.sine")
    def _sine_to_sums(op):
        summed = jax.shard_map(lambda x: jax.lax.psum(x, "i"), in_specs=jax.P("i"), out_specs=jax.P("i"))
        return emit(summed, op.operands[0])

    text = unary(TWO_SINES, rest=f'sdy.mesh @{symbol} = <["i"=2], device_ids=[1, 0]>')
    module = hlopass.run(hlopass.parse(text), _sine_to_sums)
    assert module.text().count("device_ids=[") == 1
    np.testing.assert_allclose(execute(module, X)[0], np.tile(2 * (X[:4] + X[4:]), 2), rtol=1e-6)


def test_values_in_containers_and_several_results():
    def split(pair, *, named):
        return jnp.stack(pair).sum(0), named["x"] * named["k"]

    module = with_sines_replaced(lambda x: stablehlo.subtract(*emit(split, [x, x], named={"x": x, "k": 5})))
    np.testing.assert_allclose(execute(module, X)[0], -3 * X, rtol=1e-6)


def test_it_traces_again_exactly_when_a_static_changes():
    seen, statics = [], iter([1, 1.0, 1, True])

    def scale(x, k):
        seen.append(k)
        return x * k

    with_sines_replaced(lambda x: emit(scale, emit(scale, x, next(statics)), next(statics)), unary(TWO_SINES))
    assert repr(seen) == "[1, 1.0, True]"


def test_x64_is_on_if_the_replaced_op_gives_64_bits():
    text = "func.func @main(%x: tensor<8xf32>) -> tensor<8xf64> { %y = stablehlo.convert %x : (tensor<8xf32>) -> tensor<8xf64> return %y : tensor<8xf64> }"
    module = hlopass.parse(text)
    [op] = module.find("stablehlo.convert")
    with op.building():
        op.replace_with(emit(lambda x: x.astype(jnp.float64) / 3, op.operands[0]))
    np.testing.assert_allclose(execute(module, X)[0], X.astype(np.float64) / 3, rtol=1e-14)


def test_an_exception_is_located_at_the_op_and_shows_the_users_frame():
    def broken(x):
        return x @ x[:3]

    with pytest.raises(
        hlopass.HlopassError, match=r"(?s)<string>:3:6: error: kernel 'broken' raised TypeError.*x @ x\[:3\]"
    ):
        with_sines_replaced(lambda x: emit(broken, x))


def test_it_needs_an_insertion_point():
    with pytest.raises(hlopass.HlopassError, match="emit has nowhere to insert"):
        emit(jnp.sin, hlopass.parse(unary()).main.inputs[0].value)


def test_only_the_passs_own_settings_reach_what_it_emits():
    def digest(precision=None):
        @hlopass.pattern("stablehlo.sine")
        def replace(op):
            with jax.default_matmul_precision(precision) if precision else nullcontext():
                return hlopass.jax.emit(lambda x: x @ x + jnp.arange(4), *op.operands)

        return hlopass.canonical_hash(hlopass.run(hlopass.parse(unary(type="tensor<4x4xf32>")), replace))

    plain, precise = digest(), digest("highest")
    assert plain != precise
    mesh = jax.make_mesh((8,), ("x",))
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("strict"),
        jax.disable_jit(),
        jax.set_mesh(mesh),
    ):
        assert (digest(), digest("highest")) == (plain, precise)
    try:
        jax.config.update("jax_numpy_rank_promotion", "raise")
        assert digest() == plain
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")
