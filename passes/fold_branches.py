from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.ir._folding import fold_branches
from hlopass.pipeline._pass import Pass


@dataclass(frozen=True)
class FoldBranches(Pass):
    """Replace each `if`, `case` and `select` that constants decide with the branch that is taken.

    `splice` does this to a kernel whose static arguments it has made constants.

    Before:  %y = "stablehlo.if"(%true) ({ ... stablehlo.sine %x ... }, { ... stablehlo.cosine %x ... })
    After:   %y = stablehlo.sine %x
    """

    def run(self, module: Module) -> None:
        fold_branches(module)
