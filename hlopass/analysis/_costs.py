"""What values and ops cost: their bytes on one device, and their FLOPs."""

from __future__ import annotations

import math
from functools import cached_property

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._shardings import Shardings
from hlopass.analysis._step import batch_shardings
from hlopass.ir import ConvolutionDimensions, DotSide, Op, Value, byte_size, has_dtype
from hlopass.sharding import Sharding


class Costs(Analysis):
    """Bytes and FLOPs, from the types and the propagated shardings. All choices of `optimize` use it."""

    def bytes(self, value: Value) -> int:
        """Return the bytes of a value on one device. What is no array of a known size counts as none."""
        return whole // self.tiles(value) if (whole := self.whole_bytes(value)) else 0

    @staticmethod
    def whole_bytes(value: Value) -> int:
        """Return the bytes of a value before any sharding splits it."""
        return byte_size(value.type) if has_dtype(value.type) else 0

    def tiles(self, value: Value) -> int:
        """Return the number of different parts that the devices hold of a value."""
        sharding = self._shardings[value]
        return math.prod(sharding.tiles) if sharding else 1

    def gathered_bytes(self, weight: Value) -> int:
        """Return a weight's bytes on a device after FSDP's all-gather, or 0 if it needs none.

        That gathers the axes that split both the weight and the batch.
        """
        if not (sharding := self._shardings[weight]):
            return 0
        of_batch = {axis for batch in self._batches for dim in batch.dims for axis in dim.axes}
        axes = [axis for dim in sharding.dims for axis in dim.axes if axis in of_batch]
        return self.bytes(weight) * sharding.mesh.size_along(axes) if axes else 0

    @property
    def batch_tiles(self) -> int:
        """The number of parts that the data is split into."""
        return max((math.prod(batch.tiles) for batch in self._batches), default=1)

    @staticmethod
    def flops(op: Op) -> int:
        """Return the FLOPs of a costly op on all devices together.

        A kernel is taken to sum over its operands' longest dimension, as attention does over its keys.
        """
        operands, results = (
            [value.shape for value in values if has_dtype(value.type)] for values in (op.operands, op.results)
        )
        elements = max(map(math.prod, results), default=0)
        if not elements or len(operands) < len(op.operands):
            return 0
        if op.name == "stablehlo.dot_general":
            return 2 * elements * math.prod(operands[0][dim] for dim in DotSide.both(op)[0].summed)
        if op.name == "stablehlo.convolution" and isinstance(numbers := op.dimensions, ConvolutionDimensions):
            features = operands[1][numbers.kernel_output_feature_dimension]
            return 2 * elements * math.prod(operands[1]) // features
        if op.name == "chlo.ragged_dot":
            # Its three matrices give each of its three sizes twice, and one has the groups too.
            left, right, groups = map(math.prod, operands)
            return 2 * math.isqrt(left * right * elements // groups)
        return 2 * elements * max((size for shape in operands for size in shape), default=0)

    @cached_property
    def _shardings(self) -> Shardings:
        return Shardings.of(self.module)

    @cached_property
    def _batches(self) -> list[Sharding]:
        return list(batch_shardings(self.module).values())
