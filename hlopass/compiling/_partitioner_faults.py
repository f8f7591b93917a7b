"""Finds the ops that XLA mistreats on several devices, and rewrites them. `_faults` has the table."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from functools import partial, reduce

import numpy as np

from hlopass.analysis import Calls, ManualScopes, Shardings, Survey
from hlopass.compat.forks import is_in_a_job
from hlopass.compiling._origins import REARRANGING, producers_of
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Array, Module, Op, ScatterDimensions, Value, is_static, tensor_type
from hlopass.manager import run_built_in
from hlopass.rewrite import replace_op, resized, take_tuples_apart
from hlopass.sharding import Axis, Collective, Dim, Mesh, Sharding, Style, constrain

_NUMBER = "hlopass.number"


def cropping_pads(survey: Survey) -> list[Op]:
    pads = survey.index.find("stablehlo.pad") if survey.device_count > 1 else []
    return [op for op in pads if is_static(op.result.type) and _edges(op).min(initial=0) < 0]


def slice_in_place_of_cropping(pads: Sequence[Op]) -> None:
    """Write each pad with a negative edge as a slice of a pad that has none."""
    for op in pads:
        (value, filling), edges, interior = op.operands, _edges(op), list(op.attributes["interior_padding"])
        (low, high), starts = np.maximum(edges, 0).tolist(), np.maximum(-edges[0], 0)
        ends = (starts + op.result.shape).tolist()
        with op.building():
            if any([*low, *high, *interior]):
                value = stablehlo.pad(value, filling, low, high, interior)
            cropped = stablehlo.slice(value, starts.tolist(), ends, [1] * len(ends))
        replace_op(op, [cropped])


def _edges(pad: Op) -> Array:
    return np.array([list(pad.attributes[f"edge_padding_{side}"]) for side in ("low", "high")], np.int64)


def strided_single_elements(survey: Survey) -> list[Op]:
    slices = survey.index.find("stablehlo.slice") if survey.device_count > 1 else []
    return [op for op in slices if _needed_strides(op) != list(op.attributes["strides"])]


def drop_strides(slices: Sequence[Op]) -> None:
    """Take a single element with a stride of 1."""
    for op in slices:
        starts, strides = np.array(list(op.attributes["start_indices"])), np.array(_needed_strides(op))
        ends = np.minimum(starts + op.result.shape * strides, op.operands[0].shape)
        with op.building():
            plain = stablehlo.slice(op.operands[0], starts.tolist(), ends.tolist(), strides.tolist())
        replace_op(op, [plain])


def _needed_strides(op: Op) -> list[int]:
    pairs = zip(op.result.type.shape, op.attributes["strides"])
    return [1 if size == 1 else stride for size, stride in pairs]


def maybe_uneven_reshapes(survey: Survey) -> list[Op]:
    """Return the reshapes that divide or join a dimension which the devices might share unevenly."""
    reshapes = survey.index.find("stablehlo.reshape") if splits_anything(survey) else []
    return [
        op
        for op in reshapes
        if is_static(op.operands[0].type)
        and any(size % survey.device_count for sizes in _reshaped_sizes(op) for size in sizes.values())
    ]


def reshape_whole(reshapes: Sequence[Op]) -> None:
    """Constrain both sides to be whole along the dimensions that change, if one of those is uneven."""
    style, (copy, twins) = Survey.of(reshapes[0].module).style, twins_in_shardy(reshapes)
    propagated, scopes = Shardings(copy), ManualScopes.of(copy)
    for op, own in zip(reshapes, twins):
        before, after = sides = _reshaped_sizes(op)
        for twin in own:
            for sizes, given in zip(sides, (propagated[twin.operands[0]], propagated[twin.result])):
                if given and given.dims and any(size % given.tiles[dim] for dim, size in sizes.items()):
                    whole = partial(constrained_whole, given.mesh, scopes.manual_axes(twin), style)
                    op.set_operand(0, whole(before, op.operands[0], op))
                    op.result.wrap(partial(whole, after))


def _reshaped_sizes(reshape: Op) -> list[dict[int, int]]:
    """Return, for the operand and for the result, the sizes by dimension that the other does not keep."""
    before, after = (
        {(math.prod(value.shape[:dim]), size): dim for dim, size in enumerate(value.shape) if size > 1}
        for value in (reshape.operands[0], reshape.result)
    )
    return [
        {dim: size for (slower, size), dim in own.items() if (slower, size) not in other}
        for own, other in ((before, after), (after, before))
    ]


def constrained_whole(
    mesh: Mesh, manual: Container[str], style: Style, dims: Container[int], array: Value, before: Op
) -> Value:
    """Constrain an array to be whole along `dims`, and open otherwise. Only GSPMD names the manual axes."""
    axes = tuple(Axis(name) for name in mesh.shape if name in manual and style is Style.GSPMD)
    whole = tuple(Dim(is_open=dim not in dims) for dim in range(array.type.rank))
    return constrain(array, Sharding(mesh, whole, manual=axes), before, style)


def splits_anything(survey: Survey) -> bool:
    return survey.device_count > 1 and any(
        tiles > 1 for sharding in survey.shardings for tiles in sharding.tiles
    )


def _is_manual(op: Op, scopes: ManualScopes) -> bool:
    """Whether the op is certainly in a region where every axis is manual, so that XLA never partitions it."""
    mesh = scopes.mesh(op)
    return bool(mesh and scopes.is_certain(op) and scopes.manual_axes(op) >= mesh.shape.keys())


def twins_in_shardy(ops: Sequence[Op]) -> tuple[Module, list[list[Op]]]:
    """Return a copy of the module in Shardy's style, and the ops that each of these has become in it.

    Calls are inlined, since their shardings may differ, and an older propagation does not enter them.
    """
    module, names = ops[0].module, sorted({op.name for op in ops})
    survey, copy = Survey.of(module), module.copy()
    copies = dict(zip(module.find(*names), copy.find(*names)))
    for number, op in enumerate(ops):
        copies[op].attributes[_NUMBER] = number
    steps = ["normalize-shardings"] if survey.style is Style.GSPMD or survey.is_mixed else []
    if len(module.functions) > 1:
        steps.append("inline")
    run_built_in(copy, ",".join(steps))
    take_tuples_apart(copy.find("stablehlo.tuple"))  # Shardy's propagation refuses a tuple.
    twins: list[list[Op]] = [[] for _ in ops]
    for twin in copy.find(*names):
        if _NUMBER in twin.attributes:
            twins[twin.attributes[_NUMBER]].append(twin)
    return copy, twins


def _listing_dimensions(scatter: Op) -> dict[int, int]:
    """Map each dimension of the indices that lists updates to that dimension of the updates."""
    dims, count = scatter.dimensions, len(scatter.results)
    assert isinstance(dims, ScatterDimensions)
    indices, update = (value.type for value in scatter.operands[count : count + 2])
    pairs = zip(
        (dim for dim in range(indices.rank) if dim != dims.index_vector_dim),
        (dim for dim in range(update.rank) if dim not in dims.update_window_dims),
    )
    return dict(pairs)


def scattered_dimensions(scatter: Op) -> dict[int, int]:
    """Map the indices' dimensions to the updates', but for the batching ones, along which none can meet."""
    assert isinstance(scatter.dimensions, ScatterDimensions)
    batching = scatter.dimensions.scatter_indices_batching_dims
    return {ours: theirs for ours, theirs in _listing_dimensions(scatter).items() if ours not in batching}


def maybe_uneven_scatters(survey: Survey) -> list[Op]:
    """Return the scatters whose updates the devices might share unevenly. Only propagation can tell."""
    scatters = survey.index.find("stablehlo.scatter") if splits_anything(survey) else []
    return [op for op in scatters if _may_be_uneven(op, scattered_dimensions(op), survey)]


def maybe_uneven_odd_batches(survey: Survey) -> list[Op]:
    """Return the scatters whose indices are not int32, and might be shared unevenly along a batch."""
    scatters = survey.index.find("stablehlo.scatter") if splits_anything(survey) else []
    return [
        op
        for op in scatters
        if op.operands[len(op.results)].dtype != np.int32
        and _may_be_uneven(op, _listing_dimensions(op).keys() - scattered_dimensions(op), survey)
    ]


def _may_be_uneven(scatter: Op, dims: Iterable[int], survey: Survey) -> bool:
    indices = scatter.operands[len(scatter.results)]
    return is_static(indices.type) and any(indices.shape[dim] % survey.device_count for dim in dims)


def make_uneven_indices_int32(scatters: Sequence[Op]) -> None:
    """Convert the indices that are unevenly sharded, since XLA pads them with an int32. They saturate."""
    limits = np.iinfo(np.int32)
    for op, tiles in zip(scatters, _tiles_of_updates(scatters)):
        position = len(op.results)
        indices = op.operands[position]
        if any(indices.shape[dim] % count for dim, count in tiles.items()):
            own = np.iinfo(indices.dtype)
            bounds = max(own.min, limits.min), min(own.max, limits.max)
            low, high = (op.insert_constant(np.array(bound, indices.dtype)) for bound in bounds)
            wanted = tensor_type(indices.shape, limits.dtype, op.module.context)
            with op.building():
                op.set_operand(position, stablehlo.convert(wanted, stablehlo.clamp(low, indices, high)))


def pad_updates(scatters: Sequence[Op]) -> None:
    """Pad what is unevenly sharded to whole tiles, with updates whose index is out of range."""
    for op, tiles in zip(scatters, _tiles_of_updates(scatters)):
        count, pairs = len(op.results), scattered_dimensions(op)
        indices = op.operands[count]
        extra = {dim: -indices.shape[dim] % tiles[dim] for dim in pairs}
        if not any(extra.values()):
            continue
        outside = op.insert_constant(np.array(-1).astype(indices.dtype))
        zeros, ends = [0] * len(indices.shape), [extra.get(dim, 0) for dim in range(len(indices.shape))]
        with op.building():
            op.set_operand(count, stablehlo.pad(indices, outside, zeros, ends, zeros))
        grown = {pairs[dim]: size for dim, size in extra.items()}
        for position, update in enumerate(op.operands[count + 1 :], count + 1):
            shape = [size + grown.get(dim, 0) for dim, size in enumerate(update.shape)]
            op.set_operand(position, resized(update, shape, op))
        op.attributes.discard("indices_are_sorted", "unique_indices")


def _tiles_of_updates(scatters: Sequence[Op]) -> list[dict[int, int]]:
    """Return, by the dimension of each scatter's indices, a multiple of the number of its tiles.

    Shardy's propagation speaks for GSPMD's too.
    """
    copy, twins = twins_in_shardy(scatters)
    propagated, found = Shardings(copy), [dict.fromkeys(_listing_dimensions(op), 1) for op in scatters]
    for tiles, own in zip(found, twins):
        for op in own:
            count = len(op.results)
            indices, update = (propagated[value] for value in op.operands[count : count + 2])
            for ours, theirs in _listing_dimensions(op).items():
                counts = (indices.tiles[ours] if indices else 1, update.tiles[theirs] if update else 1)
                tiles[ours] = math.lcm(tiles[ours], *counts)
    return found


def accumulating_scatters(survey: Survey) -> list[Op]:
    """Return the scatters that XLA partitions, and whose result, or a sum with it, a loop carries on."""
    if survey.device_count == 1 or not survey.index.find("stablehlo.scatter"):
        return []
    calls, through = Calls(survey.module, survey.index), (*REARRANGING, "stablehlo.add")
    carried = (value for loop in survey.index.find("stablehlo.while") for value in loop.regions[1].returned)
    producers = (op for value in carried for op in producers_of(value, calls, through))
    scopes = ManualScopes(survey.module, survey.index)
    return [op for op in producers if op.name == "stablehlo.scatter" and not _is_manual(op, scopes)]


def reduce_scatters_in_a_job(survey: Survey) -> list[Op]:
    """Return the reduce-scatters among devices, if `jax.distributed` has given this process's CPUs Gloo."""
    collectives = survey.collectives if is_in_a_job() else []
    return [
        collective.op
        for collective in collectives
        if collective.op.name == "stablehlo.reduce_scatter" and collective.names_devices
    ]


def exchange_and_reduce(reduce_scatters: Sequence[Op]) -> None:
    """Write each as an all-to-all, which sends as much, and a reduction of the parts that arrive."""
    for op in reduce_scatters:
        [value], dim, groups = op.operands, op.attributes["scatter_dimension"], Collective(op).groups
        attributes = {
            **dict.fromkeys(("split_dimension", "concat_dimension"), dim),
            "split_count": groups.shape[1],
            "replica_groups": groups,
            "channel_handle": op.attributes.raw("channel_handle"),
        }
        arrived = op.insert_before("stablehlo.all_to_all", [value], [value.type], attributes).result
        shape, parts = np.array(op.result.shape), []
        for number in range(groups.shape[1]):
            starts = np.where(np.arange(len(shape)) == dim, number * shape, 0)
            with op.building():
                part = stablehlo.slice(arrived, starts.tolist(), (starts + shape).tolist(), [1] * len(shape))
                parts.append(op.module.value(stablehlo.convert(op.result.type, part)))
        replace_op(op, [reduce(partial(_combined, op), parts)])


def _combined(reduction: Op, left: Value, right: Value) -> Value:
    """Apply the region of a reduction to each pair of elements."""
    attributes = {"dimensions": ir.DenseI64ArrayAttr.get([*range(len(left.shape))], left.module.context)}
    mapping = reduction.insert_before("stablehlo.map", [left, right], [left.type], attributes, regions=1)
    [source], [body] = reduction.regions, mapping.regions
    arguments = body.create_body([argument.type for argument in source.arguments])
    body.set_returned(source.copy_to(body.terminator, arguments))
    return mapping.result
