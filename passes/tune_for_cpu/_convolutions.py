"""Convolutions as channels-last matmuls, or as loops over the channels where there is nothing to multiply.

A *tap* is one place of a window. A *patch* is what a window covers: the channels of each tap, side by side.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hlopass.ir import ConvolutionDimensions, GatherDimensions, Op, ScatterDimensions
from hlopass.passes.tune_for_cpu._arrays import FLOATS, Array, is_plain, operands_of

Sizes = tuple[int, ...]
# Patches repeat their input once for each tap. Beyond this size, XLA's own convolution takes over.
_MOST_PATCH_BYTES = 256 << 20
# Each tap of a depthwise convolution is code of its own.
_MOST_TAPS = 81
_NO_PADDING = (0, 0, 0)


class _Window(NamedTuple):
    """The windows over the middle dimensions of [batch, places..., channels]."""

    sizes: Sizes
    strides: Sizes
    gaps: Sizes
    """The distances between neighbouring taps."""
    counts: Sizes
    """How many windows there are along each dimension."""
    before: Sizes
    """The padding before the input. That after it follows from the counts."""
    spreads: Sizes
    """The distances between the input's elements, with zeros between them."""

    @property
    def extents(self) -> Sizes:
        """The sizes of the padded input."""
        rows = zip(self.counts, self.strides, self.sizes, self.gaps)
        return tuple((count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in rows)

    @property
    def has_overlaps(self) -> bool:
        """Whether the patches would be larger than the padded input."""
        return math.prod(self.counts) * math.prod(self.sizes) > math.prod(self.extents)

    def padding(self, x: Array) -> list[Sizes]:
        rows = zip(x.shape[1:-1], self.extents, self.before, self.spreads)
        return [(low, extent - low - (size - 1) * step - 1, step - 1) for size, extent, low, step in rows]

    def padded(self, x: Array) -> Array:
        return x.pad(x.filled(0), [_NO_PADDING, *self.padding(x), _NO_PADDING]).stored()

    def taps(self, x: Array) -> Iterator[Array]:
        """Yield, for each tap, the element that it covers in each window."""
        x, shape = self.padded(x), (x.shape[0], *self.counts, x.shape[-1])
        for tap in itertools.product(*map(range, self.sizes)):
            yield x.slice((0, *np.multiply(tap, self.gaps), 0), shape, (1, *self.strides, 1))

    def rows(self, x: Array, run: int) -> Array:
        """Return where each `run` of taps starts in the padded input, taken as a table of channels."""
        batch, *steps = (math.prod(self.extents[dim:]) for dim in range(len(self.extents) + 1))
        grid = (x.shape[0], *self.counts, *self.sizes[:-1], self.sizes[-1] // run)
        rows = x.indices(grid, [batch, *np.multiply(steps, self.strides), *np.multiply(steps, self.gaps)])
        return rows.stored().reshape(-1, 1)

    def patches(self, x: Array) -> Array:
        """Return [windows, taps, channels]. A gather of whole rows is several times as fast as slices are."""
        taps, channels = math.prod(self.sizes), x.shape[-1]
        if taps == 1:
            return next(self.taps(x)).reshape(-1, 1, channels)
        if self.extents == self.sizes:
            return self.padded(x).reshape(-1, taps, channels)
        # XLA would move bfloat16 by way of float32.
        table = self.padded(x.stored().view(f"uint{8 * x.dtype.itemsize}") if x.dtype.itemsize < 4 else x)
        run = self.sizes[-1] if self.gaps[-1] == 1 else 1  # So many taps lie side by side in the input.
        rows, numbers = self.rows(x, run), GatherDimensions((1, 2), (), (), (), (0,), 1)
        runs = table.reshape(-1, channels).apply(
            "gather",
            rows,
            shape=(rows.shape[0], run, channels),
            dimension_numbers=numbers,
            slice_sizes=[run, channels],
        )
        return runs.view(x.dtype).reshape(-1, taps, channels)

    def grouped_patches(self, x: Array, groups: int) -> Array:
        """Return [groups, windows, taps, channels of a group]. The groups are parted before they grow."""
        *places, channels = x.shape
        parted = x.reshape(-1, groups, channels // groups).transpose((1, 0, 2))
        patches = self.patches(parted.reshape(-1, *places[1:], channels // groups)).stored()
        return patches.reshape(groups, -1, *patches.shape[1:])

    def has_room_for_patches(self, x: Array) -> bool:
        count = x.shape[0] * math.prod(self.counts) * math.prod(self.sizes) * x.shape[-1]
        return count <= max(_MOST_PATCH_BYTES // x.dtype.itemsize, 3 * math.prod(x.shape))


def lower_convolution(op: Op) -> Array | None:
    """Return the result of a `convolution` in its fast form, between transposes, or None if it has none.

    A kernel's gradient is a convolution too, in which the batch and the channels have changed places, and so
    have the taps and the windows.
    """
    x, kernel = operands_of(op)
    if not is_plain(op) or x.dtype != kernel.dtype or not {x.dtype.name, op.result.dtype.name} <= FLOATS:
        return None
    assert isinstance(op.dimensions, ConvolutionDimensions)
    batch, feature, spatial, summed, outputs, taps, result_batch, result_feature, places = op.dimensions
    if not spatial or np.any(op.attributes.get("window_reversal", False)):
        return None
    strides, gaps, spreads = (
        tuple(map(int, op.attributes.get(name, [1] * len(spatial))))
        for name in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    before = tuple(int(low) for low, _ in op.attributes.get("padding", [(0, 0)] * len(spatial)))
    sizes, counts = tuple(kernel.shape[dim] for dim in taps), tuple(op.result.shape[dim] for dim in places)
    if (groups := op.attributes["batch_group_count"]) > 1:
        x, gradient = x.transpose((feature, *spatial, batch)), kernel.transpose((summed, *taps, outputs))
        result = _grouped_gradient(
            x, gradient, _Window(counts, gaps, strides, sizes, before, spreads), groups
        )
    else:
        x, kernel = x.transpose((batch, *spatial, feature)), _in_order(kernel, (*taps, summed, outputs))
        window = _Window(sizes, strides, gaps, counts, before, spreads)
        result = _convolved(x, kernel, window, op.attributes["feature_group_count"], op.result.dtype)
    order = np.argsort((result_batch, *places, result_feature)).tolist()
    return result and result.astype(op.result.dtype).transpose(order)


def _in_order(kernel: Array, order: Sizes) -> Array:
    """Transpose a kernel. If it is reversed, as for an input's gradient, do that second, on whole rows."""
    if not (reverse := kernel.source("reverse")):
        return kernel.transpose(order)
    dims = [order.index(dim) for dim in reverse[1].attributes["dimensions"]]
    return reverse[0].transpose(order).apply("reverse", dimensions=dims)


def _convolved(x: Array, kernel: Array, window: _Window, groups: int, dtype: Any) -> Array:
    """Convolve [batch, places..., channels] with [taps..., channels of a group, outputs]."""
    *_, inputs, outputs = kernel.shape
    taps, shape = math.prod(window.sizes), (x.shape[0], *window.counts, outputs)
    if inputs == 1 < groups == outputs and taps <= _MOST_TAPS:
        return _depthwise(x, kernel, window).astype(dtype).stored()
    # XLA's own convolution reads the patches where they lie, but it multiplies at the rate of float32.
    if x.dtype.name != "bfloat16" and len(shape) <= 4 and groups == 1 and window.has_overlaps:
        return _by_xla(x, kernel, window, groups)
    if groups == 1 and max(window.spreads) > 1 == max(window.strides) and math.prod(shape) * taps < 2**31:
        return _transposed(x, kernel, window)
    if not window.has_room_for_patches(x):
        return _by_xla(x, kernel, window, groups)
    if groups == 1:  # The kernel keeps its shape, so the matmul sees how it lies, and may read it as it is.
        patches, summed = window.patches(x).stored().reshape(-1, *kernel.shape[:-1]), range(len(shape) - 1)
        return patches.dot(kernel, [[dim + 1 for dim in summed], summed], dtype=dtype).reshape(*shape)
    patches, kernel = window.grouped_patches(x, groups), kernel.reshape(taps, inputs, groups, -1)
    return patches.dot(kernel, [(2, 3), (0, 1)], [(0,), (2,)], dtype).transpose((1, 0, 2)).reshape(*shape)


def _depthwise(x: Array, kernel: Array, window: _Window) -> Array:
    weights, channels = kernel.astype(np.float32).stored().reshape(-1, x.shape[-1]), x.shape[-1]
    terms = []
    for tap, covered in enumerate(window.taps(x)):
        weight = weights.slice((tap, 0), (1, channels)).reshape(channels)
        terms.append(covered.astype(np.float32) * weight.broadcast(covered.shape, [len(x.shape) - 1]))
    return functools.reduce(operator.add, terms)


def _by_xla(x: Array, kernel: Array, window: _Window, groups: int) -> Array:
    """XLA's own convolution, which is fast only in float32 and with the channels last."""
    last = len(x.shape) - 1
    activations = (0, last, tuple(range(1, last)))
    return (
        x.astype(np.float32)
        .stored()
        .apply(
            "convolution",
            kernel.astype(np.float32).stored(),
            shape=(x.shape[0], *window.counts, kernel.shape[-1]),
            dimension_numbers=ConvolutionDimensions(
                *activations, last - 1, last, tuple(range(last - 1)), *activations
            ),
            window_strides=list(window.strides),
            padding=np.array(window.padding(x), np.int64)[:, :2],
            lhs_dilation=list(window.spreads),
            rhs_dilation=list(window.gaps),
            feature_group_count=groups,
            batch_group_count=1,
        )
    )


def _transposed(x: Array, kernel: Array, window: _Window) -> Array:
    """Multiply each element of the input by the whole kernel, and add the products where they belong.

    This is the gradient of a strided convolution. It spends nothing on the zeros between the elements.
    """
    last, outputs = len(x.shape) - 1, kernel.shape[-1]
    kernel = kernel.apply("reverse", dimensions=list(range(last - 1)))
    products = x.dot(kernel, [(last,), (last - 1,)], dtype=np.float32).reshape(-1, outputs)
    forward = window._replace(strides=window.spreads, counts=x.shape[1:-1])
    shape, numbers = (
        (x.shape[0] * math.prod(forward.extents), outputs),
        ScatterDimensions((1,), (0,), (), (), (0,), 1),
    )
    sums = products.filled(0, shape).combining(
        "scatter", "add", forward.rows(x, 1), products, shape=shape, scatter_dimension_numbers=numbers
    )
    lows = window.before - np.multiply(np.subtract(window.sizes, 1), window.gaps)
    edges = [(low, high, 0) for low, high in zip(lows, window.counts - lows - forward.extents)]
    return (
        sums.reshape(-1, *forward.extents, outputs)
        .pad(sums.filled(0), [_NO_PADDING, *edges, _NO_PADDING])
        .stored()
    )


def _grouped_gradient(x: Array, gradient: Array, window: _Window, groups: int) -> Array | None:
    """Return a kernel's gradient as [channels of a group, taps..., outputs], from channels-last operands."""
    taps, last, outputs = math.prod(window.sizes), len(x.shape) - 1, gradient.shape[-1]
    if x.shape[-1] == groups == outputs:
        products = window.patches(x).reshape(*gradient.shape[:-1], taps, outputs).astype(np.float32)
        products *= gradient.stored().astype(np.float32).broadcast(products.shape, [*range(last), last + 1])
        return products.reduce("add", 0, range(last)).reshape(1, *window.sizes, outputs)
    if not window.has_room_for_patches(x):
        return None
    gradient = gradient.reshape(-1, groups, outputs // groups)
    sums = gradient.dot(window.grouped_patches(x, groups), [(0,), (1,)], [(1,), (0,)], np.float32)
    return sums.reshape(outputs, *window.sizes, -1).transpose((last, *range(1, last), 0))
