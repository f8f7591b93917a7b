"""A plugin with one pattern: hlopass run --plugin examples/raise_erf.py --passes raise-erf in.mlir"""

import hlopass
from hlopass.dialects import chlo


@hlopass.pattern("stablehlo.custom_call", target="mhlo.erf")
def raise_erf(op):
    """Turn the custom call that exporters write for erf back into the op."""
    return chlo.erf(op.operands[0])
