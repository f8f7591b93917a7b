"""A module as networkx graphs."""

from __future__ import annotations

from collections import Counter

import networkx as nx

from hlopass.ir._call_graph import CallGraph
from hlopass.ir._module import Module
from hlopass.ir._walk import inputs_of


def dataflow_graph(module: Module) -> nx.MultiDiGraph:
    """Nodes are each function's input `Port`s and `Op`s. An op with regions reads what they capture."""
    graph = nx.MultiDiGraph()
    for function in filter(lambda function: function.has_body, module.functions):
        producers: dict[object, object] = {}
        for port in function.inputs:
            graph.add_node(port, name="argument", function=function.symbol)
            producers[port.value] = port
        for op in function.ops:
            graph.add_node(op, name=op.name, function=function.symbol)
            for index, value in enumerate(inputs_of(op.raw)):
                graph.add_edge(producers[value], op, operand=index, type=str(value.type))
            producers.update(dict.fromkeys(op.results, op))
    return graph


def call_graph(module: Module) -> nx.DiGraph:
    """Nodes are function names. An edge's `count` is the number of references."""
    calls = CallGraph(module)
    graph = nx.DiGraph()
    graph.add_nodes_from(calls.functions)
    for caller, references in calls.references.items():
        for callee, count in Counter(callee for _, callee in references).items():
            graph.add_edge(caller, callee, count=count)
    return graph


GRAPHS = {"dataflow": dataflow_graph, "calls": call_graph}
