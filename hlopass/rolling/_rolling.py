"""Rolls one run at a time, and looks again: each loop changes what the next can reuse."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from hlopass.annotations._host_values import HostValues
from hlopass.hashing._labels import Labels
from hlopass.ir import Module
from hlopass.ir._editing import erase_dead_ops
from hlopass.rolling._dataflow import Dataflow
from hlopass.rolling._growing import grow, is_heavy, reader_columns
from hlopass.rolling._looping import Loop
from hlopass.rolling._matching import match_layers
from hlopass.rolling._run import Run
from hlopass.rolling._signature import stack_signature
from hlopass.rolling._spine import Spine
from hlopass.rolling._stacks import Stacks

LOG = logging.getLogger("hlopass.rolling")


def roll_layers(module: Module, fewest: int, *, stack_arguments: bool) -> None:
    labels, on_host = Labels(module, exact_shardings=True), HostValues(module).possible()
    loops = len(module.find("stablehlo.while")) if LOG.isEnabledFor(logging.INFO) else None
    for function in filter(lambda function: function.has_body, module.functions):
        stacks = Stacks(module)
        while _roll_one(Dataflow(function, labels, on_host, stacks.glue), stacks, fewest):
            erase_dead_ops(module)
            stacks.forget_erased()
        if stack_arguments and stacks.layers and function == module.main:
            stack_signature(function, stacks)
    if loops is not None and loops == len(module.find("stablehlo.while")):
        LOG.info("%s: remark: no layers were rolled; calls match only after dedupe-functions", module.source)


def _roll_one(graph: Dataflow, stacks: Stacks, fewest: int) -> bool:
    for run, is_chain in _candidates(graph, stacks, fewest):
        grow(run)
        loop = Loop(run, stacks)
        if loop.is_possible and _pays(run, loop, is_chain=is_chain):
            function = graph.function
            LOG.info(
                "%s: remark: rolled %d layers of %d ops in @%s",
                function.location,
                run.length,
                len(run.columns),
                function.symbol,
            )
            loop.build()
            return True
    return False


def _candidates(graph: Dataflow, stacks: Stacks, fewest: int) -> Iterator[tuple[Run, bool]]:
    """Chains of layers; then independent work on the layers of a stack, such as updates after clipping."""
    spine = Spine(graph)
    for repeat in spine.repeats(fewest):
        if chain := match_layers(graph, spine, spine.cuts(repeat), fewest):
            yield chain, True
    numbers = {value: number for number, value in enumerate(graph.values)} if stacks.layers else {}
    for layers in list(stacks.layers.values()):
        values = tuple(numbers[layer] for _, layer in sorted(layers.items()) if layer in numbers)
        for column in reader_columns(graph, values) if len(values) >= fewest else ():
            if len(set(column)) == len(column) and (run := Run(graph, [column])).first_fault(column) is None:
                yield run, False


def _pays(run: Run, loop: Loop, *, is_chain: bool) -> bool:
    """Stacking a value, or taking one out, costs about two ops for each layer."""
    if is_chain:
        return len(run.columns) > 1 or is_heavy(run.graph, next(iter(run.columns)))
    return len(run.columns) > 2 * (len(loop.stacked) + len(loop.filled))
