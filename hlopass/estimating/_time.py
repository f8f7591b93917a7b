"""A model of a step's time from each chip's published rates.

`docs/estimate.md` gives its method and sources.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlopass.estimating._figures import StepTime
from hlopass.estimating.dumps import Collective, Devices, Work
from hlopass.targets import Target


class TimeModel:
    def __init__(self, target: Target, chip: Devices) -> None:
        # Where a chip is two devices, each has half of it.
        own, share = target.chip, 1 / chip.devices_per_chip
        self._flops, self._bandwidth = own.rate("bfloat16") * share, own.bandwidth * share
        self._links = own.links._replace(near=own.links.near * share, far=own.links.far * share)
        self._directions = 2 if all(target.wraparound[: len(target.sides)]) else 1
        self._slice_size = math.prod(target.sides) * chip.devices_per_chip

    def collective_seconds(self, collective: Collective) -> float:
        """The group is taken as one line of chips, or as a ring if the pod closes into rings."""
        size = len(collective.group)
        spans_slices = len({device // self._slice_size for device in collective.group}) > 1
        rate = self._links.far if spans_slices else self._links.near * self._directions
        if collective.kind == "collective-permute":
            rate = rate if spans_slices else self._links.near
            return collective.count * (collective.bytes / rate + self._links.latency)
        # This is the share of the bytes that crosses the busiest link.
        share = size / 4 if collective.kind.endswith("all-to-all") else (size - 1) / size
        rounds = 2 if collective.kind == "all-reduce" else 1
        return (
            collective.count * rounds * (share * collective.bytes / rate + (size - 1) * self._links.latency)
        )

    def step(self, work: Sequence[Work], collectives: Sequence[Collective]) -> StepTime:
        compute = memory = 0.0
        for each in work:
            multiplying, moving = each.bfloat16_flops / self._flops, each.bytes / self._bandwidth
            compute += each.count * multiplying * (multiplying >= moving)
            memory += each.count * moving * (multiplying < moving)
        hidden, exposed = (
            sum(self.collective_seconds(each) for each in collectives if each.overlaps is overlaps)
            for overlaps in (True, False)
        )
        seconds, flops = (
            max(compute + memory, hidden) + exposed,
            sum(each.count * each.flops for each in work),
        )
        traffic, mfu = (
            sum(each.count * each.bytes for each in work),
            flops / self._flops / (seconds or 1),
        )
        return StepTime(flops, traffic, compute, memory, hidden + exposed, seconds, mfu)
