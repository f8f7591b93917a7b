from collections import Counter
from dataclasses import dataclass

from hlopass.hashing._attributes import ElidedConstantError
from hlopass.hashing._graph import GraphBuilder
from hlopass.hashing._labels import Labels
from hlopass.ir import Function, Module
from hlopass.ir._call_graph import CallGraph
from hlopass.ir._references import rename_references
from hlopass.pipeline._pass import Pass


@dataclass(frozen=True)
class DedupeFunctions(Pass):
    """Merge the functions that hash alike, in nested modules too. Public functions keep their symbols.

    A function's hash covers what it calls and not the names, so whole equal call trees merge at once.

    Before:  call @block_1(%x), call @block_2(%y), and two equal private functions
    After:   call @block_1(%x), call @block_1(%y), and one
    """

    def run(self, module: Module) -> None:
        for nested in module.nested_modules:
            self.run(nested)
        graph = CallGraph(module)
        survivors = _survivors(module, graph)
        for references in graph.references.values():
            for op, callee in references:
                if callee in survivors:
                    rename_references(op.raw, survivors)
        for symbol in survivors:
            graph.functions[symbol]._erase_unreferenced()


def _in_order_of_preference(graph: CallGraph) -> list[Function]:
    """Callees come first: a function can equal one that it calls in dead code, and must not call itself."""
    heights: dict[str, int] = {}
    for function in graph.bottom_up():
        heights[function.symbol] = 1 + max(
            map(heights.__getitem__, graph.callees(function.symbol)), default=0
        )
    return sorted(graph.functions.values(), key=lambda each: (heights[each.symbol], not each.is_public))


def _survivors(module: Module, graph: CallGraph) -> dict[str, str]:
    """For each function that can go, the equal one that stays."""
    functions = _in_order_of_preference(graph)
    candidates = [function for function in functions if function.has_body and function.symbol != "main"]
    type_counts = Counter(function.type for function in candidates)
    builder = GraphBuilder(functions, Labels(module, exact_shardings=True))
    first: dict[bytes, str] = {}
    survivors = {}
    for function in candidates:
        if type_counts[function.type] == 1:
            continue
        try:
            kept = first.setdefault(builder.function(function.symbol).digest, function.symbol)
        except ElidedConstantError:
            continue
        if kept != function.symbol and not function.is_public:
            survivors[function.symbol] = kept
    return survivors
