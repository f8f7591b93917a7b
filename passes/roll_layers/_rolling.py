"""Rolls all the runs that one reading of a function shows, and reads it again until there are none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlopass.analysis import HostValues, PartialSums, Spine
from hlopass.passes.roll_layers._batching import batch, can_batch
from hlopass.passes.roll_layers._graph import NO_OP, LayerGraph
from hlopass.passes.roll_layers._growing import grow, is_costly, is_heavy, reader_columns
from hlopass.passes.roll_layers._kinds import Kinds
from hlopass.passes.roll_layers._looping import Loop
from hlopass.passes.roll_layers._matching import match_layers
from hlopass.passes.roll_layers._run import Run
from hlopass.passes.roll_layers._signature import stack_signature
from hlopass.passes.roll_layers._stacks import Stacks
from hlopass.pipeline import Context
from hlopass.rewrite import erase_dead_ops, restore_order


class _Terms(NamedTuple):
    fewest: int
    is_thrifty: bool
    may_copy_arguments: bool


def roll_layers(
    context: Context,
    fewest: int,
    *,
    stack_arguments: bool,
    is_thrifty: bool = False,
    known: Stacks | None = None,
) -> bool:
    """A thrifty roll makes no loop of cheap ops, and no stack that would be a copy of the arguments.

    `known` holds the stacks that the entry has already.
    """
    module, is_changed = context.module, known is not None
    kinds, on_host = Kinds(module), HostValues.of(module).possible()
    partial_sums = PartialSums.of(module).values
    for function in filter(lambda function: function.has_body, module.functions):
        stacks = known if known and function == module.main else Stacks()
        stacks.adopt(function)
        may_copy = not is_thrifty or (stack_arguments and function == module.main)
        terms = _Terms(fewest, is_thrifty, may_copy)
        while _roll_all(
            LayerGraph(function, kinds, on_host, stacks.plumbing, partial_sums), stacks, terms, context
        ):
            restore_order(function.body)
            erase_dead_ops(module)
            stacks.forget_erased()
            is_changed = True
        if stack_arguments and stacks.layers and function == module.main:
            stack_signature(function, stacks)
    if not is_changed:
        context.remark(module.op, "no layers were rolled; calls match only after dedupe-functions")
    return is_changed


def _roll_all(graph: LayerGraph, stacks: Stacks, terms: _Terms, context: Context) -> bool:
    """The new ops go at the function's end, where all their inputs exist."""
    function, is_changed = graph.function, False
    for run, is_chain in _candidates(graph, stacks, terms.fewest):
        grow(run, is_chain=is_chain)
        if graph.is_outdated_for(run.dependents):
            if is_chain:  # The next reading comes before any lesser match of the same layers.
                break
            continue
        if any(map(run.splits_partial_sums, run.columns)):
            context.remark(function, "left these layers, because they pass on unreduced values")
        elif not terms.may_copy_arguments and _stacks_arguments(run):
            context.remark(function, "left these layers, because stacking their arguments would copy them")
        elif (
            not is_chain
            and (len(run.columns) > 2 or any(is_heavy(graph, each) for each in run.columns))
            and can_batch(run)
        ):
            context.remark(function, f"applied {len(run.columns)} ops to stacks of {run.length} layers")
            batch(run, stacks)
            is_changed = True
        elif terms.is_thrifty and not any(is_costly(graph, each) for each in run.columns):
            continue
        elif (loop := Loop(run, stacks)).is_possible and _pays(run, loop, is_chain=is_chain):
            context.remark(
                function, f"rolled {run.length} layers of {len(run.columns)} ops in @{function.symbol}"
            )
            loop.build()
            is_changed = True
    return is_changed


def _candidates(graph: LayerGraph, stacks: Stacks, fewest: int) -> Iterator[tuple[Run, bool]]:
    """Yield chains of layers, and then independent work on the layers of a stack, such as updates after
    clipping."""
    spine = Spine(graph.flow)
    for ends in spine.layer_ends(graph.labels, fewest):
        if chain := match_layers(graph, spine, ends, fewest):
            yield chain, True
    for layers in list(stacks.layers.values()):
        numbers = (graph.number_of(layer) for _, layer in sorted(layers.items()))
        values = tuple(number for number in numbers if number is not None)
        for column in reader_columns(graph, values) if len(values) >= fewest else ():
            if (
                graph.labels[column[0]] >= 0
                and len(set(column)) == len(column)
                and (run := Run(graph, [column])).first_fault(column) is None
            ):
                yield run, False


def _stacks_arguments(run: Run) -> bool:
    columns = (values for values in run.inputs() if run.is_from_outside(values) and len(set(values)) > 1)
    return any(run.graph.producers[values[-1]] == NO_OP for values in columns)


def _pays(run: Run, loop: Loop, *, is_chain: bool) -> bool:
    """Stacking a value, or taking one out, costs about two ops for each layer."""
    if is_chain:
        return len(run.columns) > 1 or is_heavy(run.graph, next(iter(run.columns)))
    return len(run.columns) > 2 * (len(loop.stacked) + len(loop.filled))
