"""Attributes as Python values, and constants as arrays."""

import ml_dtypes
import numpy as np
import pytest

from hlopass import HlopassError, parse
from support import unary

SQUARE = "tensor<2x2xf32>"


@pytest.mark.parametrize("value", [True, -3, 0.1, "é\n", [1, "a", [2.5]], {"a": {"b": []}}])
def test_a_value_reads_back_from_text(value):
    module = parse(unary())
    module.main.first_op.attributes["my.note"] = value
    read = parse(module.text()).main.first_op.attributes["my.note"]
    assert (read, type(read)) == (value, type(value))


def test_setting_keeps_the_kind_and_width():
    module = parse(
        unary(
            """%t = stablehlo.transpose %x, dims = [1, 0] : (T) -> T
               %p = stablehlo.compare LT, %x, %t : (T, T) -> tensor<2x2xi1>
               %y = stablehlo.custom_call @f(%p) {api_version = 2 : i32} : (tensor<2x2xi1>) -> T""",
            SQUARE,
        )
    )
    transpose, compare, call, _ = module.main.ops
    assert transpose.attributes["permutation"] == [1, 0]
    transpose.attributes["permutation"] = np.array([0, 1])
    compare.attributes["comparison_direction"] = "GE"
    call.attributes["api_version"] = 1
    module.verify()
    assert transpose.attributes["permutation"] == [0, 1]
    assert compare.attributes["comparison_direction"] == "GE"
    with pytest.raises(HlopassError, match="'BIGGER' is not a value"):
        compare.attributes["comparison_direction"] = "BIGGER"


def test_a_new_op_takes_a_list_for_its_dimensions():
    op = parse(unary(type=SQUARE)).main.first_op
    op.replace_with(
        op.insert_before("stablehlo.transpose", op.operands, [op.result.type], {"permutation": [1, 0]}).result
    )
    assert "dims = [1, 0]" in op.module.text()


def test_a_value_of_the_wrong_kind_is_refused_and_not_dropped():
    module = parse(unary("%y = stablehlo.custom_call @f(%x) {has_side_effect = true} : (T) -> T"))
    before, op = module.text(), module.main.first_op
    with pytest.raises(HlopassError, match="'has_side_effect' of 'stablehlo.custom_call' cannot be 'yes'"):
        op.attributes["has_side_effect"] = "yes"
    with pytest.raises(HlopassError, match="cannot be 'yes'"):
        op.insert_before(op.name, attributes={"call_target_name": "g", "has_side_effect": "yes"})
    assert module.text() == before


def test_none_removes():
    attributes = parse(unary("%y = stablehlo.sine %x {a = 1} : T")).main.first_op.attributes
    attributes.update(a=None, absent=None)
    assert dict(attributes) == {}


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (20, 10), (50, 100)])
@pytest.mark.parametrize(
    "dtype", [np.uint8, np.int64, np.float16, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
def test_a_constant_reads_back_bit_for_bit(dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    array = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)
    read = parse(unary()).main.first_op.insert_constant(array).constant
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, shape, array.tobytes())


@pytest.mark.parametrize("size", [3, 200, 5000])
@pytest.mark.parametrize("dtype", [bool, ml_dtypes.int4, ml_dtypes.float4_e2m1fn])
def test_a_constant_narrower_than_a_byte(dtype, size):
    array = (np.arange(size) % 3 - 1).astype(dtype)
    assert parse(unary()).main.first_op.insert_constant(array).constant.tolist() == array.tolist()


def test_a_broadcast_scalar_is_a_constant_and_an_argument_is_not():
    body = """%c = stablehlo.constant dense<2.0> : tensor<f32>
              %y = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<f32>) -> T"""
    argument, result = parse(unary(body, SQUARE)).main.ports
    assert result.value.constant.tolist() == [[2, 2], [2, 2]]
    assert argument.value.constant is None
