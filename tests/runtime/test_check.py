import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from support import cli, exported, unary


def compare(before, after, inputs=None, type="tensor<8xf32>", **settings):
    return hlopass.check(*(hlopass.parse(unary(body, type)) for body in (before, after)), inputs, **settings)


def scaled(factor):
    return f"%k = stablehlo.constant dense<{factor}> : T\n%y = stablehlo.multiply %x, %k : T"


def test_rounding_agrees_and_a_change_does_not():
    assert compare(scaled(1.0), scaled(1.000001))
    assert not compare(scaled(1.0), scaled(1.000001), rtol=0, atol=0)
    [result] = compare(scaled(1.0), scaled(1.01), [np.arange(8, dtype=np.float32)]).results
    assert (result.agrees, result.worst) == (False, pytest.approx(0.07, rel=1e-3))
    assert "at [7]" in str(result)


def test_a_wrong_update_does_not_pass_as_rounding():
    assert compare(scaled(1.00002), scaled(0.99998)).differs


def test_a_mask_does_not_excuse_the_other_elements():
    x = np.float32([-1e9] * 4 + [1, 2, 3, 4])
    assert compare(scaled(2.0), scaled([2.0] * 7 + [2.5]), [x]).differs


def test_integers_must_be_equal():
    big = [np.full(8, 2**60)]
    assert compare(
        "%y = stablehlo.abs %x : T",
        "%k = stablehlo.constant dense<1> : T\n%y = stablehlo.add %x, %k : T",
        big,
        "tensor<8xi64>",
    ).differs


def test_nan_on_one_side_differs_and_on_both_says_nothing():
    assert compare(scaled(1.0), scaled("0x7FC00000")).differs
    vacuous = compare(scaled("0x7FC00000"), scaled("0x7FC00000"))
    assert (vacuous.says_nothing, vacuous.differs, bool(vacuous)) == (True, False, False)


def test_seeded_inputs_turn_positive_where_that_is_needed():
    body = """%l = stablehlo.log %x : T
        %z = stablehlo.constant dense<0.0> : tensor<f32>
        %s = stablehlo.reduce(%l init: %z) applies stablehlo.add across dimensions = [0] : (T, tensor<f32>) -> tensor<f32>
        %y = stablehlo.broadcast_in_dim %s, dims = [] : (tensor<f32>) -> T"""
    assert compare(body, body)


def test_different_signatures_differ():
    comparison = hlopass.check(hlopass.parse(unary()), hlopass.parse(unary(type="tensor<4xf32>")))
    assert (comparison.differs, str(comparison)) == (True, "arg 0: float32[8] vs float32[4]")


def test_a_miscompile_that_both_sides_share_differs(monkeypatch, tmp_path):
    """Without its remedy, every jaxlib loses this update, whose start is past the end."""
    text = """func.func @main(%x: tensor<8xi32> {mhlo.sharding = "{devices=[2]<=[2]}"}, %new: tensor<1xi32>, %at: tensor<i32>)
        -> (tensor<8xi32> {mhlo.sharding = "{devices=[2]<=[2]}"}) {
      %y = stablehlo.dynamic_update_slice %x, %new, %at : (tensor<8xi32>, tensor<1xi32>, tensor<i32>) -> tensor<8xi32>
      return %y : tensor<8xi32>
    }"""
    module, inputs = hlopass.parse(text), [np.zeros(8, "i4"), np.int32([5]), np.int32(9)]
    assert hlopass.check(module, module, inputs)
    monkeypatch.setattr("hlopass.compiling._faults.FAULTS", ())
    comparison = hlopass.check(module, module, inputs)
    assert comparison.differs and "before, result 0 int32[8]: MISCOMPILED" in str(comparison)
    assert "5 vs 0" in str(comparison)
    module.save(tmp_path / "in.mlir")
    np.savez(tmp_path / "in.npz", *inputs)
    run = cli("run", tmp_path / "in.mlir", "--pipeline", "bridge", "--check", "--inputs", tmp_path / "in.npz")
    assert run.status == 1 and "XLA miscompiles" in run.err


@pytest.mark.skipif(jax.__version_info__ != (0, 10, 2), reason="this jaxlib's reductions are right")
def test_a_miscompile_of_floats_on_one_device_differs(monkeypatch):
    monkeypatch.setattr("hlopass.compiling._faults.FAULTS", ())
    module = exported(
        lambda a, b: ((a @ b.T) ** 2).sum(0), np.zeros((3, 3), "f4"), np.zeros((40_000, 3), "f4")
    )
    assert "MISCOMPILED" in str(hlopass.check(module, module))


ILL_CONDITIONED = {
    "a quotient at a step": lambda x: jnp.floor((jnp.arange(1.0, 257.0) * 0 + 41 + 0 * x[0]) / 41).astype(
        "i4"
    ),
    "the sign of a cancelled sum": lambda x: jnp.sign((x - x.mean(1, keepdims=True)).sum(1)),
    "the residue of a product": lambda x: (x * x - (x * 3) * (x / 3)) * 1e9,
    "excess precision": lambda x: ((x.astype("bfloat16") + 64) - 64).astype("f4") * 3,
    "an overflow that is simplified away": lambda x: jnp.log(jnp.exp(x * 2000)),
    "chaos": lambda x: jax.lax.fori_loop(0, 200, lambda _, y: 3.9 * y - 3.9 * y * y, jnp.abs(x[0]) + 0.1),
    "near ties": lambda x: jnp.argmax((x / 7) * 7 - x + 1, axis=1),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_the_second_opinion_excuses_rounding(name):
    module = exported(ILL_CONDITIONED[name], np.zeros((256, 256), "f4"))
    comparison = hlopass.check(module, module)
    assert comparison and not comparison.notes
