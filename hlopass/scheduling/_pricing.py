"""A strategy's step time and memory, by a model that only has to put strategies in order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from hlopass.analysis import Role
from hlopass.scheduling._footprint import Footprint, WorkingSet
from hlopass.scheduling._outline import Extent, Kind, Matmul, Outline
from hlopass.scheduling._strategy import GATHERING, SPLITTING, AxisUse, Strategy
from hlopass.targets import CARDS_PER_HOST, Chip, Rates

# Beside the result of each matmul, a layer holds about as much again in their operands.
_ACTIVATIONS_PER_RESULT = 2
# Micro-batches add up their gradients in float32, which is twice a usual weight.
_TOTALS_PER_WEIGHT = 2
# Traffic that overlaps with the matmuls still takes some of their time.
_EXPOSED_SHARE = 0.25


class Price(NamedTuple):
    """What a strategy costs. The least is the best."""

    excess_bytes: int
    copies: int
    """How many devices do the same work. Whoever gives a mesh wants it used, also for a toy."""
    seconds: float
    least_bytes: int
    """The memory on each device if every layer is recomputed."""


class Pricing:
    """Prices one strategy. No sharding is written yet, so it divides the outline's whole `Costs` itself."""

    def __init__(self, strategy: Strategy, outline: Outline, chip: Chip) -> None:
        self._strategy, self._outline, self._rates = strategy, outline, Rates(chip)
        self._specs = {argument: strategy.spec(argument) for argument in outline.state}

    def within(self, memory: int) -> Price:
        """Return the price if each device has so much memory. What does not fit is recomputed."""
        activations = self._activation_bytes()
        least = self._footprint(activations).peak()
        room = Footprint.room(memory, least)
        is_short = self._outline.is_training and max(0, room) < activations
        computing, waiting = self._matmul_seconds(1 - max(0, room) / activations if is_short else 0)
        moving = self._weight_seconds()
        seconds = max(computing, moving) + _EXPOSED_SHARE * min(computing, moving) + waiting
        return Price(max(0, -room), self._strategy.size(AxisUse.IDLE), seconds, least)

    def _footprint(self, activations: int) -> Footprint:
        strategy, outline, parts = self._strategy, self._outline, self._strategy.micro_batches
        state = {
            argument: count * argument.bytes // strategy.size_of(chain(*self._specs[argument]))
            for argument, count in outline.state.items()
        }
        layer = WorkingSet(activations // max(1, outline.between_layers.total()))
        if not outline.is_training:
            return Footprint(sum(state.values()), 0, 0, WorkingSet(layer.activations // 2))
        weights = sum(size for argument, size in state.items() if argument.role is Role.WEIGHT)
        boundaries = sum(
            count * boundary.bytes // self._parts(boundary.dims)
            for boundary, count in outline.between_layers.items()
        )
        return Footprint(
            state=sum(state.values()) + (_TOTALS_PER_WEIGHT * weights if parts > 1 else 0),
            gradients=weights,
            boundaries=boundaries // (parts * strategy.size(AxisUse.TENSOR)),
            layer=layer,
        )

    def _activation_bytes(self) -> int:
        """Return the bytes on a device of all layers' activations, for one micro-batch.

        A kernel takes the place of attention's matmuls, and never holds their scores.
        """
        strategy, results = self._strategy, 0
        for matmul, count in self._outline.matmuls.items():
            if matmul.is_forward and matmul.routes_tokens:
                results += count * matmul.result.bytes // strategy.mesh.size
            elif matmul.is_forward and not matmul.relates_tokens:
                results += count * matmul.result.bytes // self._parts(matmul.result.dims, matmul)
        return _ACTIVATIONS_PER_RESULT * results // strategy.micro_batches

    def _matmul_seconds(self, recomputed: float) -> tuple[float, float]:
        """Return the seconds that the matmuls compute for, and that they wait for activations."""
        strategy, computing, waiting = self._strategy, 0.0, 0.0
        tensor, sequence = strategy.axes(AxisUse.TENSOR), strategy.axes(AxisUse.SEQUENCE)
        for matmul, count in self._outline.matmuls.items():
            runs = count * (1 + recomputed) if matmul.is_forward else count
            kept, summed = self._parts(matmul.result.dims, matmul), self._parts(matmul.summed, matmul)
            devices = strategy.mesh.size if matmul.routes_tokens else kept * summed
            computing += runs * self._rates.compute_seconds(matmul.flops / devices, matmul.dtype)
            if self._parts(dim for dim in matmul.summed if dim.kind is Kind.INNER) > 1:
                waiting += runs * 2 * self._gather_seconds(tensor, matmul.result.bytes / kept)
            if matmul.relates_tokens:  # The devices trade their tokens for heads.
                waiting += runs * self._gather_seconds(sequence, matmul.smallest_bytes / kept)
        return computing, waiting

    def _weight_seconds(self) -> float:
        """Return the seconds in which weights and their gradients move."""
        strategy, seconds = self._strategy, 0.0
        for argument, spec in self._specs.items():
            if argument.role is not Role.WEIGHT:
                continue
            axes, count = list(chain(*spec)), self._outline.state[argument]
            own = argument.bytes // strategy.size_of(axes)
            moving = [
                axis for on, dim in zip(spec, argument.dims) if dim.kind is not Kind.EXPERTS for axis in on
            ]
            gathered = [axis for axis in strategy.axes(*GATHERING) if axis in moving]
            copies = [axis for axis in strategy.axes(AxisUse.DATA, *GATHERING) if axis not in axes]
            # Training gathers a weight for each pass, scatters its gradient, and sums that over the copies.
            gather = self._gather_seconds(gathered, own * strategy.size_of(gathered))
            training = 3 * gather + 2 * self._gather_seconds(copies, own)
            seconds += count * (training if self._outline.is_training else gather)
        return seconds * strategy.micro_batches

    def _parts(self, extents: Iterable[Extent], matmul: Matmul | None = None) -> int:
        """Return how many devices share these dimensions."""
        sizes = {kind: self._strategy.size(*uses) for kind, uses in SPLITTING.items()}
        is_batch_left = sizes[Kind.BATCH] * self._strategy.micro_batches < self._outline.batch
        # A sharding can name the faster part of a dimension only once it has used up the slower one.
        if matmul and matmul.flattens_tokens and is_batch_left:
            del sizes[Kind.TOKENS]
        return math.prod(math.gcd(parts, sizes[kind]) for kind, parts in extents if kind in sizes)

    def _gather_seconds(self, axes: Sequence[str], whole: float) -> float:
        """Return the seconds in which the devices along `axes` make that many bytes of their shares."""
        count = self._strategy.size_of(axes)
        if not self._rates.chip.gpu:
            return self._rates.gather_seconds(whole, count, links=min(len(axes), 2) or 1)
        inside = self._in_one_host(axes)
        return self._rates.gather_seconds(whole, inside, count // inside)

    def _in_one_host(self, axes: Sequence[str]) -> int:
        """Return how many devices along these axes share a host, whose own are neighbours in the mesh."""
        room, count = CARDS_PER_HOST, 1
        for name, size in reversed(self._strategy.mesh.axes):
            inside = math.gcd(size, room)
            room, count = room // inside, count * (inside if name in axes else 1)
        return count
