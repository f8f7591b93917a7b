import logging

import pytest

import hlopass
from hlopass.matching import Match, Miss, Through, constant, op, value
from support import typed, unary

SCALED_SINE = op("multiply", op("sine", value("x")), constant(capture="scale"))


def root(body, rest="", type="tensor<2x2xf32>"):
    module = hlopass.parse(unary(f"%c = stablehlo.constant dense<3.0> : T\n{body}", type, rest=rest))
    return module.main.outputs[0].value.producer


@pytest.mark.parametrize("operands", ["%s, %c", "%c, %s"])
def test_operands_commute(operands):
    found = root(f"%s = stablehlo.sine %x : T\n%y = stablehlo.multiply {operands} : T")
    match = SCALED_SINE.match(found)
    assert (match["x"], match["scale"]) == (found.function.inputs[0].value, 3)
    assert [each.name for each in match.ops] == ["stablehlo.multiply", "stablehlo.sine"]


def test_the_operands_of_subtract_do_not():
    expression = op("subtract", value(), constant(3))
    assert expression.match(root("%y = stablehlo.subtract %x, %c : T"))
    assert not expression.match(root("%y = stablehlo.subtract %c, %x : T"))


def test_a_name_captures_the_same_value_each_time():
    square = op("multiply", value("x"), value("x"))
    assert square.match(root("%y = stablehlo.multiply %x, %x : T"))
    assert "'x' is not the same" in square.attempt(root("%y = stablehlo.multiply %x, %c : T")).reason


@pytest.mark.parametrize(
    ("between", "through"),
    [
        ("stablehlo.reshape %s : (T) -> T", Through.RESHAPES),
        ("stablehlo.transpose %s, dims = [1, 0] : (T) -> T", Through.TRANSPOSES),
        ("stablehlo.convert %s : T", Through.CONVERTS),
        (
            'stablehlo.custom_call @Sharding(%s) {mhlo.sharding = "{replicated}"} : (T) -> T',
            Through.CONSTRAINTS,
        ),
        ("func.call @same(%s) : (T) -> T", Through.CALLS),
    ],
)
def test_it_sees_through_an_op_only_on_request(between, through):
    found = root(
        f"%s = stablehlo.sine %x : T\n%t = {between}\n%y = stablehlo.multiply %t, %c : T",
        "func.func private @same(%x: T) -> T { return %x : T }",
    )
    assert not SCALED_SINE.match(found, Through.EVERYTHING & ~through)
    match = SCALED_SINE.match(found, through)
    assert match.skipped == (found.operands[0].producer,)
    assert match.is_aligned("x") == (through != Through.TRANSPOSES)


def test_a_condition_sends_the_search_on_to_the_other_order():
    found = root("%y = stablehlo.add %c, %x : T")
    match = op("add", value("a"), value("b")).attempt(found, where=lambda match: match["a"].producer is None)
    assert isinstance(match, Match)
    assert match["b"].constant.max() == 3


def test_a_near_miss_is_explained(caplog):
    @hlopass.rule(op("negate", SCALED_SINE))
    def never(match):
        raise AssertionError(match)

    found = root(
        "%s = stablehlo.cosine %x : T\n%m = stablehlo.multiply %s, %c : T\n%y = stablehlo.negate %m : T"
    )
    miss = op("negate", SCALED_SINE).attempt(found)
    assert isinstance(miss, Miss)
    assert (miss.matched, miss.is_near) == (2, True)
    with caplog.at_level(logging.INFO, "hlopass"):
        hlopass.run(found.module, never)
    assert "never nearly matches here, but there is 'stablehlo." in caplog.text
    assert "in place of 'stablehlo.sine'" in caplog.text


def test_attributes_must_be_equal():
    found = root(typed("%y = stablehlo.transpose %x, dims = [1, 0] : (T) -> T", "tensor<2x2xf32>"))
    assert op("transpose", permutation=[1, 0]).match(found)
    assert "permutation" in op("transpose", permutation=[0, 1]).attempt(found).reason


def test_a_value_inside_a_function_is_another_one_in_each_call():
    rest = typed(
        "func.func private @f(%a: T) -> T {\n%b = stablehlo.sine %a : T\nreturn %b : T\n}", "tensor<2x2xf32>"
    )
    calls = "%p = call @f(%x) : (T) -> T\n%q = call @f(%c) : (T) -> T\n%y = stablehlo.subtract %p, "
    twice = op("subtract", op("sine", capture="t"), op("sine", capture="t"))
    assert twice.match(root(calls + "%p : T", rest), Through.CALLS)
    assert not twice.match(root(calls + "%q : T", rest), Through.CALLS)


@pytest.mark.parametrize("has_effect", ["false", "true"])
def test_a_call_with_an_effect_is_no_root(has_effect):
    rest = f"""func.func private @f(%a: T) -> T {{
        stablehlo.custom_call @log(%a) {{has_side_effect = {has_effect}}} : (T) -> ()
        %b = stablehlo.sine %a : T
        return %b : T
    }}"""
    match = op("sine", value("x")).match(root("%y = call @f(%x) : (T) -> T", rest), Through.CALLS)
    assert bool(match) == (has_effect == "false")


@pytest.mark.parametrize(("wanted", "matches"), [([3, 3], True), ([3, 3, 3], False), ([[[3]]] * 2, False)])
def test_a_constant_of_another_shape_does_not_match(wanted, matches):
    assert bool(op("add", value(), constant(wanted)).match(root("%y = stablehlo.add %x, %c : T"))) == matches
