"""`diff` names the cause, and not what follows from it."""

import pytest

import hlopass
from support import unary

DOWNSTREAM = "\n".join(f"%{index + 1} = stablehlo.sine %{index} : T" for index in range(20))
DOWNSTREAM += "\n%y = stablehlo.abs %20 : T"


def explained(a, b):
    return [str(each) for each in hlopass.diff(hlopass.parse(a, "in.mlir"), hlopass.parse(b, "in.mlir"))]


def starting_with(first, **kwargs):
    return unary(f"{first}\n{DOWNSTREAM}", **kwargs)


def test_a_constant_at_its_python_source():
    a, b = (
        starting_with(f'%0 = stablehlo.constant dense<{eps}> : T loc("model.py":41:3)')
        for eps in ("1.0e-5", "1.0e-6")
    )
    assert explained(a, b) == ["constant at model.py:41: 1e-05 vs 1e-06"]


def test_one_element_of_a_constant():
    a, b = (
        starting_with(f"%0 = stablehlo.constant dense<[1.0, {last}]> : T", type="tensor<2xf32>")
        for last in (2.0, 3.0)
    )
    assert explained(a, b) == ["constant at in.mlir:3: element [1] 2.0 vs 3.0"]


def test_the_sharding_of_an_argument():
    a, b = (
        unary(
            type="tensor<8x8xf32>",
            attributes=f"sdy.sharding = #sdy.sharding<@mesh, [{dims}]>",
            rest='sdy.mesh @mesh = <["data"=2]>',
        )
        for dims in ('{"data"}, {}', '{}, {"data"}')
    )
    assert explained(a, b) == ["arg 0: sharding [data, -] vs [-, data]"]


def test_a_new_batch_size_is_reported_at_the_signature_alone():
    a, b = (starting_with("%0 = stablehlo.abs %x : T", type=f"tensor<{size}xf32>") for size in (8, 16))
    assert explained(a, b) == ["arg 0: type tensor<8xf32> vs tensor<16xf32>"]


def test_an_extra_op():
    a = starting_with("%0 = stablehlo.abs %x : T")
    b = starting_with("%n = stablehlo.abs %x : T\n%0 = stablehlo.negate %n : T")
    assert explained(a, b) == ["negate at in.mlir:4: absent vs present"]


def test_two_causes_come_earliest_first():
    a, b = (
        unary(f"%0 = stablehlo.{one} %x : T\n%1 = stablehlo.abs %0 : T\n%y = stablehlo.{two} %1 : T")
        for one, two in (("sine", "floor"), ("cosine", "ceil"))
    )
    assert explained(a, b) == ["op at in.mlir:3: sine vs cosine", "op at in.mlir:5: floor vs ceil"]


def test_an_extra_side_effect():
    log = "stablehlo.custom_call @log(%x) {has_side_effect = true} : (T) -> ()\n%y = stablehlo.sine %x : T"
    assert explained(unary(), unary(log)) == ["custom_call @log at in.mlir:3: absent vs present"]


def test_a_path_is_not_a_module():
    with pytest.raises(TypeError, match="from hlopass.load"):
        hlopass.diff("a.mlir", "b.mlir")


def test_a_change_of_type_hides_no_other_change():
    def text(size, eps, direction, narrow, kind):
        body = f"""%c = stablehlo.constant dense<{eps}> : T
            %p = stablehlo.compare {direction}, %x, %c : (T, T) -> tensor<{size}xi1>
            %n = stablehlo.convert %x : (T) -> tensor<{size}x{narrow}>
            %w = stablehlo.convert %n : (tensor<{size}x{narrow}>) -> T
            %y = stablehlo.select %p, %w, %x : tensor<{size}xi1>, T"""
        return unary(body, f"tensor<{size}xf32>", f'mhlo.memory_kind = "{kind}"')

    found = "\n".join(
        explained(text(8, 1.0, "LT", "bf16", "device"), text(4, 2.0, "GT", "f16", "pinned_host"))
    )
    for change in (
        "8xf32> vs tensor<4xf32",
        "device vs pinned_host",
        "1.0 vs 2.0",
        "LT vs GT",
        "bf16> vs tensor<4xf16",
    ):
        assert change in found
