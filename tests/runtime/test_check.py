import numpy as np
import pytest

import hlopass
from support import unary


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
