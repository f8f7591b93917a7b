"""A rough model of a strategy's step time and memory, which only has to put strategies in order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.analysis import Role
from hlopass.passes.auto_shard._outline import Extent, Kind, Outline
from hlopass.passes.auto_shard._strategy import GATHERING, SPLITTING, Strategy, Use
from hlopass.targets import CARDS_PER_HOST, Chip

# The rest of the memory is for the activations.
_SHARE_FOR_STATE = 0.6
# Traffic that overlaps with the matmuls still takes some of their time.
_EXPOSED_SHARE = 0.1


class Price(NamedTuple):
    """The least is the best."""

    excess_bytes: int
    copies: int
    """How many devices do the same work. Whoever gives a mesh wants it used, also for a toy."""
    seconds: float


class Pricing:
    def __init__(self, outline: Outline, chip: Chip, memory: int) -> None:
        self._outline, self._chip, self._memory = outline, chip, memory
        self._state = Counter(each for each in outline.arguments.values() if each.role is not Role.DATA)

    def __call__(self, strategy: Strategy) -> Price:
        computing, waiting = self._matmuls(strategy)
        stored, moving = self._weights(strategy)
        excess = max(0, stored - int(_SHARE_FOR_STATE * self._memory))
        seconds = max(computing, moving) + _EXPOSED_SHARE * min(computing, moving) + waiting
        return Price(excess, strategy.size(strategy.axes([Use.IDLE])), seconds)

    def _matmuls(self, strategy: Strategy) -> tuple[float, float]:
        """Return the seconds that they compute for, and that they wait for activations."""
        computing = waiting = 0.0
        tensor, sequence = strategy.axes([Use.TENSOR]), strategy.axes([Use.SEQUENCE])
        for matmul, count in self._outline.matmuls.items():
            kept, summed = (_parts(strategy, each) for each in (matmul.kept, matmul.summed))
            rate = self._chip.rate(matmul.dtype) * self._chip.efficiency.matmul
            computing += count * matmul.flops / (kept * summed) / rate
            if _parts(strategy, [each for each in matmul.summed if each.kind is Kind.INNER]) > 1:
                waiting += count * 2 * self._gathering(strategy, tensor, matmul.result_bytes / kept)
            if matmul.relates_tokens:  # The devices trade their tokens for heads.
                waiting += count * self._gathering(strategy, sequence, matmul.smallest_bytes / kept)
        return computing, waiting

    def _weights(self, strategy: Strategy) -> tuple[int, float]:
        """Return the bytes of state on a device, and the seconds in which weights and gradients move."""
        stored, seconds, is_training = 0, 0.0, self._outline.is_training
        for argument, count in self._state.items():
            spec, is_weight = strategy.spec(argument), argument.role is Role.WEIGHT
            axes = [axis for dim in spec for axis in dim]
            own = argument.bytes // strategy.size(axes)
            stored += count * own * (2 if is_weight and is_training else 1)
            staying = [
                axis for dim, each in zip(spec, argument.dims) if each.kind is Kind.EXPERTS for axis in dim
            ]
            gathered = [axis for axis in strategy.axes(GATHERING) if axis in axes and axis not in staying]
            copies = [axis for axis in strategy.axes([Use.DATA, *GATHERING]) if axis not in axes]
            # Training gathers a weight for each pass, scatters its gradient, and sums that over the copies.
            gathers = self._gathering(strategy, gathered, own * strategy.size(gathered))
            training = 3 * gathers + 2 * self._gathering(strategy, copies, own)
            seconds += count * is_weight * (training if is_training else gathers)
        return stored, seconds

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


def _parts(strategy: Strategy, extents: Sequence[Extent]) -> int:
    split = ((parts, strategy.axes(SPLITTING[kind])) for kind, parts in extents if kind in SPLITTING)
    return math.prod(math.gcd(parts, strategy.size(axes)) for parts, axes in split)


def _in_one_host(strategy: Strategy, axes: Sequence[str]) -> int:
    """Return how many devices along these axes share a host, whose own devices are neighbours in the mesh."""
    room, count = CARDS_PER_HOST, 1
    for name, size in reversed(strategy.mesh.axes):
        inside = math.gcd(size, room)
        room, count = room // inside, count * (inside if name in axes else 1)
    return count
