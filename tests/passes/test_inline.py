import numpy as np
import pytest

import hlopass
from support import execute, unary

FUNCTIONS = "\n".join(
    f"func.func private @{name}(%x: T) -> T {{\n%y = stablehlo.{name} %x : T\nreturn %y : T\n}}"
    for name in ("negate", "abs")
)


@pytest.mark.parametrize(
    "body",
    [
        "%y = func.call @negate(%x) {a.gradient = @abs} : (T) -> T",
        '%y = stablehlo.composite "a.b" %x {composite_attributes = {f = @abs}, decomposition = @negate} : (T) -> T',
    ],
)
def test_another_function_that_a_call_names_is_not_taken_for_its_callee(body):
    inlined = hlopass.run(hlopass.parse(unary(body, rest=FUNCTIONS)), "inline{composites=true}")
    assert len(inlined.functions) == 1
    np.testing.assert_array_equal(execute(inlined, np.ones(8, "f4"))[0], -1)
