"""jaxlib's op builders, for use in passes and patterns: `from hlopass.dialects import stablehlo`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

__all__ = ["chlo", "func", "ir", "sdy", "stablehlo"]

if TYPE_CHECKING:
    from jaxlib.mlir.dialects import chlo, func
else:

    def __getattr__(name: str) -> Any:
        """Import `chlo` and `func` on first use, since few commands build their ops."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"jaxlib.mlir.dialects.{name}")
