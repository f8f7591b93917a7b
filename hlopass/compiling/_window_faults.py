"""Finds the windows that XLA partitions or pads wrongly, and avoids that. `_faults` has the table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hlopass.analysis import ManualScopes, Shardings, Survey
from hlopass.compiling._partitioner_faults import constrained_whole, splits_anything, twins_in_shardy
from hlopass.dialects import stablehlo
from hlopass.ir import ConvolutionDimensions, Op, Value, is_static
from hlopass.sharding import Sharding

_CONVOLUTION, _FFT, _SELECTION = "stablehlo.convolution", "stablehlo.fft", "stablehlo.select_and_scatter"


class Window(NamedTuple):
    """One dimension along which an op slides a window. An FFT's window is its whole length."""

    op: Op
    places: Sequence[int]
    """Which dimension that is in each of the op's arrays."""
    size: int
    stride: int
    padding: Sequence[int]

    @property
    def result_size(self) -> int:
        return self.op.results[0].shape[self.places[-1]]


Risk = Callable[[Window, int], bool]
"""Whether a window goes wrong if its dimension is split into this many tiles, or fewer."""


def overlaps_in_a_selection(window: Window, _: int) -> bool:
    return window.op.name == _SELECTION and window.size >= 2 * window.stride


def crops(window: Window, _: int) -> bool:
    return min(window.padding) < 0


def strides_to_few_results(window: Window, tiles: int) -> bool:
    return window.op.name == _CONVOLUTION and window.stride > 1 and window.result_size <= tiles


def transforms_an_odd_length(window: Window, _: int) -> bool:
    """Whether an FFT lacks a part of each device's tile for each device, which XLA needs to distribute it."""
    return window.op.name == _FFT and window.size % Survey.of(window.op.module).device_count ** 2 != 0


def convolves_few_elements(window: Window, tiles: int) -> bool:
    return window.op.name == _CONVOLUTION and window.op.operands[0].shape[window.places[0]] <= tiles


def ops_at(risk: Risk, survey: Survey) -> list[Op]:
    """Return the ops with a window that may be at risk. Only propagation can tell whether it is split."""
    ops = survey.index.find(_CONVOLUTION, _FFT, _SELECTION, "stablehlo.reduce_window")
    return [
        op
        for op in (ops if ops and splits_anything(survey) else [])
        if all(is_static(array.type) for array in _arrays(op))
        and any(risk(window, survey.device_count) for window in _windows(op))
    ]


def keep_whole(risk: Risk, ops: Sequence[Op]) -> None:
    """Constrain the arrays of each op to be whole along the windows that are split and at risk."""
    style, (copy, twins) = Survey.of(ops[0].module).style, twins_in_shardy(ops)
    propagated, scopes = Shardings(copy), ManualScopes.of(copy)
    for op, own in zip(ops, twins):
        for twin in own:
            shardings = [propagated[array] for array in _arrays(twin)]
            windows = [
                window
                for window in _windows(op)
                if (tiles := _most_tiles(window, shardings)) > 1 and risk(window, tiles)
            ]
            if windows:
                mesh = next(sharding.mesh for sharding in shardings if sharding and sharding.mesh.axes)
                whole = partial(constrained_whole, mesh, scopes.manual_axes(twin), style)
                _constrain_arrays(op, windows, whole)


def _most_tiles(window: Window, shardings: Sequence[Sharding | None]) -> int:
    pairs = zip(window.places, shardings)
    return max((sharding.tiles[place] for place, sharding in pairs if sharding and sharding.dims), default=1)


def _constrain_arrays(op: Op, windows: Sequence[Window], whole: Callable[..., Value]) -> None:
    """Constrain an op's operands and results. Propagation would pass round one on the result alone."""
    for number, array in enumerate(_arrays(op)):
        dims = {window.places[number] for window in windows}
        if array.producer == op:
            array.wrap(partial(whole, dims))
        else:
            op.set_operand(number, whole(dims, array, op))


def _arrays(op: Op) -> list[Value]:
    """Return the operands and the results, without the initial values."""
    return [value for value in (*op.operands, *op.results) if value.type.rank]


def _windows(op: Op) -> Iterator[Window]:
    places: list[Sequence[int]]
    if op.name == _CONVOLUTION and isinstance(numbers := op.dimensions, ConvolutionDimensions):
        of_kernel = numbers.kernel_spatial_dimensions
        places = list(zip(numbers.input_spatial_dimensions, of_kernel, numbers.output_spatial_dimensions))
        sizes = [op.operands[1].shape[dim] for dim in of_kernel]
    elif op.name == _FFT:
        sizes = list(op.attributes["fft_length"])
        places = [[dim, dim] for dim in range(op.result.type.rank)[-len(sizes) :]]
    else:
        places = [[dim] * len(_arrays(op)) for dim in range(len(op.results[0].shape))]
        sizes = op.attributes.get("window_dimensions", [1] * len(places))
    strides = op.attributes.get("window_strides", [1] * len(places))
    paddings = op.attributes.get("padding", [(0, 0)] * len(places))
    return map(partial(Window, op), places, sizes, strides, paddings)


def convolutions_that_start_late(survey: Survey) -> list[Op]:
    """Return the convolutions whose padding is negative at the start of a dimension."""
    return [
        op
        for op in survey.index.find(_CONVOLUTION)
        if is_static(op.operands[0].type) and any(low < 0 for low, _ in op.attributes.get("padding", ()))
    ]


def pad_before_convolving(ops: Sequence[Op]) -> None:
    """Move each convolution's padding, and the dilation that comes before it, into a `pad` and a `slice`.

    One `pad` could cut too, but the partitioner aborts on one that both cuts and dilates.
    """
    for op in ops:
        assert isinstance(op.dimensions, ConvolutionDimensions)
        array, spatial = op.operands[0], list(op.dimensions.input_spatial_dimensions)
        edges = np.zeros((len(array.shape), 3), np.int64)
        edges[spatial, :2] = op.attributes["padding"]
        edges[spatial, 2] = np.subtract(op.attributes.get("lhs_dilation", 1), 1)
        added, (front, back, _) = np.maximum(edges, 0).T.tolist(), np.maximum(-edges, 0).T
        with op.building():
            padded = stablehlo.pad(array, op.insert_constant(np.zeros((), array.dtype)), *added)
            ends = np.subtract(padded.type.shape, back)
            op.set_operand(0, stablehlo.slice(padded, front.tolist(), ends.tolist(), [1] * len(ends)))
        op.attributes.update({"padding": None, "lhs_dilation": None})
