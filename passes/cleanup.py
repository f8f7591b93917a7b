from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.ir._call_graph import erase_unused_functions
from hlopass.ir._editing import erase_dead_ops
from hlopass.pipeline._pass import Pass


@dataclass(frozen=True)
class Cleanup(Pass):
    """Erase the pure ops that nothing reads, and the private functions that nothing calls.

    Side effects stay, and so does a sharding constraint without users, which still constrains its operand.

    Before:  %unused = stablehlo.sine %x
             return %x
    After:   return %x
    """

    def run(self, module: Module) -> None:
        erase_dead_ops(module)
        erase_unused_functions(module)
