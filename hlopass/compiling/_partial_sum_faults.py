"""Finds the unreduced values that XLA mistreats, and rewrites them. `_faults` has the table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlopass.analysis import Shardings, Survey
from hlopass.compiling._partitioner_faults import scattered_dimensions
from hlopass.ir import ConvolutionDimensions, DotDimensions, Op, Port, Use
from hlopass.sharding import (
    Dim,
    ManualRegion,
    Sharding,
    Style,
    constrain,
    is_constraint,
    set_shardings,
    shardings_of,
)

_SUMMING = tuple(f"stablehlo.{name}" for name in ("convolution", "dot_general", "reduce", "scatter"))


def _partial_sums(survey: Survey) -> Iterator[tuple[Op | Port, tuple[Sharding, ...]]]:
    if not survey._has_partial_sums:
        return
    for holder, shardings in survey.annotated:
        if any(sharding.unreduced for sharding in shardings):
            yield holder, shardings


def visible_partial_sums(survey: Survey) -> list[Op | Port]:
    """Return the places where the terms of an unreduced value can be told apart."""
    entry, holders = survey.module.main, partial_sums(survey)
    ports = [holder for holder in holders if isinstance(holder, Port) and holder.function == entry]
    regions = [
        op
        for op in survey.shardy_ops
        if op.name == "sdy.manual_computation"
        and any(sharding.unreduced for side in ManualRegion.of(op)[:2] for sharding in side)
    ]
    collectives = [op for op in survey.shardy_ops if holders and "out_sharding" in op.attributes]
    return [*ports, *regions, *collectives]


def partial_sums(survey: Survey) -> list[Op | Port]:
    return [holder for holder, _ in _partial_sums(survey)]


def sum_at_once(holders: Sequence[Op | Port]) -> None:
    """Drop `unreduced`. Where nothing sees the terms, it says only when they are added."""
    for holder in holders:
        whole = [replace(sharding, unreduced=(), reduction="sum") for sharding in shardings_of(holder)]
        set_shardings(holder, whole, Style.SHARDY)


def half_deferred_sums(survey: Survey, *, only_if_split: bool) -> list[Op]:
    """Return the ops that sum over several mesh axes, and leave only some of them unreduced.

    With `only_if_split`, one of the other axes has to split the result too.
    """
    return list(dict.fromkeys(use.op for use, _ in _gathered_operands(survey, only_if_split=only_if_split)))


def gather_before_summing(ops: Sequence[Op]) -> None:
    """Gather the operands over the other axes, so that each op sums only over its unreduced ones."""
    for use, sharding in list(_gathered_operands(Survey.of(ops[0].module), only_if_split=False)):
        if use.op in ops:
            use.set(constrain(use.op.operands[use.position], sharding, use.op, Style.SHARDY))


def _gathered_operands(survey: Survey, *, only_if_split: bool) -> Iterator[tuple[Use, Sharding]]:
    """Yield the operands of each half-deferred sum, with the shardings that would mend it."""
    sums = {
        op: shardings[0]
        for holder, shardings in _partial_sums(survey)
        if (op := _producer_for(holder)) and op.name in _SUMMING
    }
    if not sums:
        return
    propagated = Shardings(survey.module)
    for op, result in sums.items():
        summed = _summed_dimensions(op)
        given = {position: propagated[op.operands[position]] for position in summed}
        others = {
            axis
            for position, sharding in given.items()
            if sharding
            for dim in summed[position]
            for axis in sharding.dims[dim].axes
            if axis not in result.unreduced and sharding.mesh.axis_size(axis) > 1
        }
        splitting = {axis.name for dim in result.dims for axis in dim.axes}
        if not any(axis.name in splitting or not only_if_split for axis in others):
            continue
        for position, sharding in given.items():
            if sharding:
                dims = [Dim(dim.axes) for dim in sharding.dims]
                for dim in summed[position]:
                    dims[dim] = Dim(tuple(axis for axis in dims[dim].axes if axis not in others))
                yield Use(op, position), replace(sharding, dims=tuple(dims))


def _producer_for(holder: Op | Port) -> Op | None:
    if isinstance(holder, Port):
        return holder.value.producer if holder.function.has_body else None
    return holder.operands[0].producer if is_constraint(holder) or holder.name == "sdy.reshard" else holder


def _summed_dimensions(op: Op) -> dict[int, Sequence[int]]:
    """Return the dimensions that an op sums over, by the position of the operand."""
    count = len(op.results)
    if op.name == "stablehlo.reduce":
        return dict.fromkeys(range(count), tuple(op.attributes["dimensions"]))
    match dims := op.dimensions:
        case DotDimensions():
            return {0: dims.lhs_contracting_dimensions, 1: dims.rhs_contracting_dimensions}
        case ConvolutionDimensions():
            return {0: [dims.input_feature_dimension], 1: [dims.kernel_input_feature_dimension]}
    pairs = scattered_dimensions(op)
    return {count: tuple(pairs), **dict.fromkeys(range(count + 1, 2 * count + 1), tuple(pairs.values()))}
