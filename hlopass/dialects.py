"""jaxlib's op builders, for use in passes and patterns: `from hlopass.dialects import stablehlo`."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, func, sdy, stablehlo

__all__ = ["chlo", "func", "ir", "sdy", "stablehlo"]
