"""A rough model of a strategy's step time and memory, which only has to put strategies in order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.analysis import Role
from hlopass.passes.auto_shard._outline import Extent, Kind, Matmul, Outline
from hlopass.passes.auto_shard._strategy import GATHERING, SPLITTING, Strategy, Use
from hlopass.targets import CARDS_PER_HOST, Chip

# The rest is for the gaps between buffers, for the collectives, and for the code.
_USABLE_SHARE = 0.9
# Beside the result of each matmul, a layer holds about as much again, and then the gradients of both.
_SAVED_PER_RESULT, _LIVE_PER_RESULT = 2, 4
# Micro-batches add up their gradients in float32, which is twice a usual weight.
_TOTALS_PER_WEIGHT = 2
# Traffic that overlaps with the matmuls still takes some of their time.
_EXPOSED_SHARE = 0.25


class Price(NamedTuple):
    """The least is the best."""

    excess_bytes: int
    copies: int
    """How many devices do the same work. Whoever gives a mesh wants it used, also for a toy."""
    seconds: float
    least_bytes: int
    """The memory on each device if every layer is recomputed."""


class Pricing:
    def __init__(self, outline: Outline, chip: Chip, memory: int) -> None:
        self._outline, self._chip, self._memory = outline, chip, int(_USABLE_SHARE * memory)
        self._state = Counter(each for each in outline.arguments.values() if each.role is not Role.DATA)

    def __call__(self, strategy: Strategy) -> Price:
        (stored, moving), (live, saved) = self._weights(strategy), self._activations(strategy)
        spare = self._memory - stored - live
        computing, waiting = self._matmuls(
            strategy, recomputed=1 - min(1, max(0, spare) / saved) if saved else 0
        )
        seconds = max(computing, moving) + _EXPOSED_SHARE * min(computing, moving) + waiting
        return Price(max(0, -spare), strategy.size(strategy.axes([Use.IDLE])), seconds, stored + live)

    def _matmuls(self, strategy: Strategy, recomputed: float) -> tuple[float, float]:
        """Return the seconds that they compute for, and that they wait for activations."""
        computing = waiting = 0.0
        tensor, sequence = strategy.axes([Use.TENSOR]), strategy.axes([Use.SEQUENCE])
        for matmul, count in self._outline.matmuls.items():
            runs = count * (1 + recomputed * matmul.is_forward)
            kept, summed = (
                self._parts(strategy, each, matmul) for each in (matmul.result.dims, matmul.summed)
            )
            rate = self._chip.rate(matmul.dtype) * self._chip.efficiency.matmul
            computing += (
                runs * matmul.flops / (strategy.mesh.size if matmul.routes_tokens else kept * summed) / rate
            )
            if self._parts(strategy, [each for each in matmul.summed if each.kind is Kind.INNER]) > 1:
                waiting += runs * 2 * self._gathering(strategy, tensor, matmul.result.bytes / kept)
            if matmul.relates_tokens:  # The devices trade their tokens for heads.
                waiting += runs * self._gathering(strategy, sequence, matmul.smallest_bytes / kept)
        return computing, waiting

    def _activations(self, strategy: Strategy) -> tuple[int, int]:
        """Return the bytes on a device if every layer is recomputed, and how many more if none is."""
        outline = self._outline
        # A kernel takes the place of attention's matmuls, and never holds their scores.
        results = sum(
            count
            * each.result.bytes
            // (strategy.mesh.size if each.routes_tokens else self._parts(strategy, each.result.dims, each))
            for each, count in outline.matmuls.items()
            if each.is_forward and not each.relates_tokens
        )
        live = _LIVE_PER_RESULT * results // max(1, outline.between_layers.total())
        if not outline.is_training:
            return live // _SAVED_PER_RESULT // strategy.micro_batches, 0
        between = sum(
            count * each.bytes // self._parts(strategy, each.dims)
            for each, count in outline.between_layers.items()
        )
        between //= strategy.size(strategy.axes([Use.TENSOR]))
        return (
            live + between
        ) // strategy.micro_batches, _SAVED_PER_RESULT * results // strategy.micro_batches

    def _weights(self, strategy: Strategy) -> tuple[int, float]:
        """Return the bytes of state on a device, and the seconds in which weights and gradients move."""
        stored, seconds, is_training = 0, 0.0, self._outline.is_training
        gradients = 1 + _TOTALS_PER_WEIGHT * (strategy.micro_batches > 1) if is_training else 0
        for argument, count in self._state.items():
            spec, is_weight = strategy.spec(argument), argument.role is Role.WEIGHT
            axes = [axis for dim in spec for axis in dim]
            own = argument.bytes // strategy.size(axes)
            stored += count * own * (1 + is_weight * gradients)
            staying = [
                axis for dim, each in zip(spec, argument.dims) if each.kind is Kind.EXPERTS for axis in dim
            ]
            gathered = [axis for axis in strategy.axes(GATHERING) if axis in axes and axis not in staying]
            copies = [axis for axis in strategy.axes([Use.DATA, *GATHERING]) if axis not in axes]
            # Training gathers a weight for each pass, scatters its gradient, and sums that over the copies.
            gathers = self._gathering(strategy, gathered, own * strategy.size(gathered))
            training = 3 * gathers + 2 * self._gathering(strategy, copies, own)
            seconds += count * is_weight * (training if is_training else gathers)
        return stored, seconds * strategy.micro_batches

    def _parts(self, strategy: Strategy, extents: Sequence[Extent], matmul: Matmul | None = None) -> int:
        """Return how many devices share these dimensions."""
        sizes = {kind: strategy.size(strategy.axes(uses)) for kind, uses in SPLITTING.items()}
        # A sharding can name the faster part of a dimension only once it has used up the slower one.
        if (
            matmul
            and matmul.flattens_tokens
            and sizes[Kind.BATCH] * strategy.micro_batches < self._outline.batch
        ):
            del sizes[Kind.TOKENS]
        return math.prod(math.gcd(parts, sizes[kind]) for kind, parts in extents if kind in sizes)

    def _gathering(self, strategy: Strategy, axes: Sequence[str], whole: float) -> float:
        """Return the seconds in which the devices along `axes` make that many bytes of their shares."""
        count, links = strategy.size(axes), self._chip.links
        if count == 1:
            return 0.0
        if self._chip.gpu:
            hosts = count // _in_one_host(strategy, axes)
            seconds = max((count - 1) / links.near, (hosts - 1) / links.far) * whole / count
        else:
            seconds = (count - 1) / (links.near * min(len(axes), 2)) * whole / count
        return seconds / self._chip.efficiency.network


def _in_one_host(strategy: Strategy, axes: Sequence[str]) -> int:
    """Return how many devices along these axes share a host, whose own devices are neighbours in the mesh."""
    room, count = CARDS_PER_HOST, 1
    for name, size in reversed(strategy.mesh.axes):
        inside = math.gcd(size, room)
        room, count = room // inside, count * (inside if name in axes else 1)
    return count
