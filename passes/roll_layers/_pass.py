"""Rolls all the runs that one reading of a function shows, and reads it again until there are none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.analysis import HostValues, PartialSums, Spine
from hlopass.ir import Module
from hlopass.passes.roll_layers._graph import NO_OP, Kinds, LayerGraph
from hlopass.passes.roll_layers._loop import Loop
from hlopass.passes.roll_layers._run import LayerRun, grow, match_layers, reader_columns
from hlopass.passes.roll_layers._signature import stack_signature
from hlopass.passes.roll_layers._stacked_ops import batch, can_batch
from hlopass.pipeline import Context, Pass, Scope
from hlopass.rewrite import Stacks, erase_dead_ops, restore_order


@dataclass(frozen=True)
class RollLayers(Pass):
    """Turn each run of structurally identical layers into one `stablehlo.while`, which compiles faster.

    A layer that differs, a side effect and an offload all stay outside. The weights are stacked inside the
    program; with `stack-arguments`, it takes and returns them stacked instead, and an `Executable` accepts
    either form. An optimizer's update becomes ops on the stacks. A backward loop reads stacks of all the
    activations, unless `rematerialize` ran first. With `thrifty`, no loop is made of cheap ops alone, and no
    stack that would be a copy of the arguments.

    Before:  %1 = dot %0, %w0;  %2 = tanh %1;  %3 = dot %2, %w1;  %4 = tanh %3;  ...
    After:   %w = concatenate %w0, %w1, ...
             while %i < 80 { %x = tanh (dot %x, %w[%i]) }
    """

    # The layers are inside a loop over micro-batches, and the update of their stacks comes after it.
    scope = Scope.LOOP_BODY | Scope.MODULE
    keeps_signature_if = ("stack_arguments", False)

    min_layers: int = 3
    stack_arguments: bool = False
    thrifty: bool = False

    def apply(self, module: Module, context: Context) -> bool:
        if self.min_layers < 2:
            raise module.error("min-layers must be at least 2")
        kinds, on_host = Kinds(module), HostValues.of(module).possible()
        partial_sums, is_changed = PartialSums.of(module).values, False
        for function in filter(lambda function: function.has_body, module.functions):
            stacks, stacks_signature = Stacks(), self.stack_arguments and function == module.entry
            stacks.adopt(function)
            may_copy = stacks_signature or not self.thrifty
            while True:
                graph = LayerGraph(function, kinds, on_host, stacks.plumbing, partial_sums)
                if not self._roll_all(graph, stacks, context, may_copy_arguments=may_copy):
                    break
                restore_order(function.body)
                erase_dead_ops(module)
                stacks.forget_erased()
                is_changed = True
            if stacks_signature and stacks.layers:
                is_changed |= stack_signature(function, stacks)
        if not is_changed:
            context.remark(module.op, "no layers were rolled; calls match only after dedupe-functions")
        return is_changed

    def _roll_all(
        self, graph: LayerGraph, stacks: Stacks, context: Context, *, may_copy_arguments: bool
    ) -> bool:
        """Roll each run that the graph shows, and return whether there was any. The new ops go at the end."""
        function, is_changed = graph.function, False
        for run, is_chain in _candidates(graph, stacks, self.min_layers):
            grow(run, is_chain=is_chain)
            if graph.is_outdated_for(run.dependents):
                if is_chain:  # The graph is stale. Build it again before trying shorter matches.
                    break
                continue
            count = len(run.columns)
            if any(map(run.splits_partial_sums, run.columns)):
                context.remark(function, "left these layers, because they pass on unreduced values")
            elif not may_copy_arguments and _stacks_arguments(run):
                context.remark(
                    function, "left these layers, because stacking their arguments would copy them"
                )
            elif not is_chain and (count > 2 or any(map(graph.is_heavy, run.columns))) and can_batch(run):
                context.remark(function, f"applied {count} ops to stacks of {run.length} layers")
                batch(run, stacks)
                is_changed = True
            elif self.thrifty and not any(map(graph.is_costly, run.columns)):
                continue
            elif (loop := Loop(run, stacks)).is_possible and _pays(run, loop, is_chain=is_chain):
                context.remark(function, f"rolled {run.length} layers of {count} ops in @{function.symbol}")
                loop.build()
                is_changed = True
        return is_changed


def _candidates(graph: LayerGraph, stacks: Stacks, fewest: int) -> Iterator[tuple[LayerRun, bool]]:
    """Yield chains of layers, then independent work on a stack's layers, such as updates after clipping."""
    spine = Spine(graph.flow)
    for ends in spine.layer_ends(graph.labels, fewest):
        if chain := match_layers(graph, spine, ends, fewest):
            yield chain, True
    for layers in list(stacks.layers.values()):
        numbers = (graph.number_of(layer) for _, layer in sorted(layers.items()))
        values = tuple(number for number in numbers if number is not None)
        if len(values) < fewest:
            continue
        for column in reader_columns(graph, values):
            is_distinct = graph.labels[column[0]] >= 0 and len(set(column)) == len(column)
            if is_distinct and (run := LayerRun(graph, [column])).first_fault(column) is None:
                yield run, False


def _stacks_arguments(run: LayerRun) -> bool:
    return any(run.graph.producers[values[-1]] == NO_OP for values in run.stacked_inputs())


def _pays(run: LayerRun, loop: Loop, *, is_chain: bool) -> bool:
    """Whether a loop has fewer ops than the run. To fill or read a stack takes two for each layer."""
    if is_chain:
        return len(run.columns) > 1 or run.graph.is_heavy(next(iter(run.columns)))
    return len(run.columns) > 2 * (len(loop.stacked) + len(loop.filled))
