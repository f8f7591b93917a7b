from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.ir._refining import parse_types, refine
from hlopass.pipeline._pass import Pass


@dataclass(frozen=True)
class RefineShapes(Pass):
    """Give a shape-polymorphic module static argument types, and resolve every shape from them.

    JAX's shape assertions are checked and removed. Without `arg-types`, nothing changes.

    Before:  func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32>
    After:   func.func @main(%x: tensor<5x8xf32>) -> tensor<5x8xf32>
    """

    arg_types: str | None = None

    def run(self, module: Module) -> None:
        if self.arg_types is not None:
            refine(module, parse_types(self.arg_types, module.context))
