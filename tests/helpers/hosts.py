"""The text of small host modules, and of the kernels to nest in them."""

import json

import numpy as np
import pytest

import hlopass
from support import typed

VECTOR = "tensor<8xf32>"
X = np.arange(8, dtype=np.float32) - 2.5


def site(name="k", statics=None, *, operand="%x", result="%y"):
    """A custom call from T to T. Statics that are not a string are written as JSON."""
    if isinstance(statics, dict):
        statics = "backend_config = " + json.dumps(json.dumps(statics))
    return f"{result} = stablehlo.custom_call @{name}({operand}) {{{statics or ''}}} : (T) -> T\n"


def nested(name, body, arguments="", rest="", attributes=""):
    """A module that takes %x and `arguments`, and returns %y."""
    main = f"func.func @main(%x: T{arguments}) -> T {{\n{body}\nreturn %y : T\n}}"
    return f"module @{name} attributes {{{attributes}}} {{\n{main}\n{rest}\n}}\n"


def host(body=None, rest="", type=VECTOR, attributes=""):
    main = f"func.func @main(%x: T {{{attributes}}}) -> T {{\n{body or site()}\nreturn %y : T\n}}"
    return hlopass.parse(typed(f"module {{\n{main}\n{rest}\n}}", type), "host.mlir")


def kernel(body, arguments="", rest="", attributes="", type=VECTOR):
    return hlopass.parse(typed(nested("kernel", body, arguments, rest, attributes), type), "kernel.mlir")


def bridge(module, k=None, **settings):
    """With `k` bound to the sites of that name."""
    return hlopass.run(module, "bridge", **({"bind": {"k": k}} if k is not None else {}), **settings)


def refusal(module, k=None, **settings):
    with pytest.raises(hlopass.HlopassError) as caught:
        bridge(module, k, **settings)
    return str(caught.value)
