"""A model of a step's time from each chip's rates. `docs/estimate.md` gives its method and sources.

An *island* is a TPU slice or a host of GPUs. Within one, chips talk over a torus or over NVLink. Between
islands, each chip has a slower link of its own. A collective uses both at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.estimating._figures import StepTime
from hlopass.estimating.dumps import Devices, HloCollective, Transfer, Work
from hlopass.targets import Chip, Rates, Target

# Each of these works beside the chip and beside the others.
_LINKS = _NETWORK, _TO_HOST, _FROM_HOST = range(3)


class _Job(NamedTuple):
    """A collective or a transfer, with the places in the schedule where it starts and where it is awaited."""

    link: int
    seconds: float
    at: int
    until: int


class TimeModel:
    """Prices the instructions, collectives and transfers of a ledger, and replays them."""

    def __init__(self, target: Target, chip: Chip, devices: Devices) -> None:
        self._chip, self._rates = chip, Rates(chip, devices.share)
        self.collective_seconds = Network(target, chip, devices).seconds

    def work_seconds(self, work: Work) -> float:
        """Return the time of all runs of an instruction."""
        return work.count * (max(self._bounds(work)) + self._chip.efficiency.launch)

    def _bounds(self, work: Work) -> tuple[float, float]:
        """Return the time that one run needs for its FLOPs, and for its bytes."""
        computing = self._rates.compute_seconds(
            work.flops, work.dtype, work.precision, is_kernel=work.is_kernel
        )
        return computing, self._rates.memory_seconds(work.bytes)

    def transfer_seconds(self, transfer: Transfer) -> float:
        """Return the time of all runs of a transfer."""
        return transfer.count * (self._rates.transfer_seconds(transfer.bytes) + self._chip.efficiency.launch)

    def step(
        self, work: Sequence[Work], collectives: Sequence[HloCollective], transfers: Sequence[Transfer] = ()
    ) -> StepTime:
        compute = memory = 0.0
        for instruction in work:
            multiplying, moving = self._bounds(instruction)
            if multiplying >= moving:
                compute += self.work_seconds(instruction)
            else:
                memory += self.work_seconds(instruction)
        jobs = [_Job(_NETWORK, self.collective_seconds(sent), sent.at, sent.until) for sent in collectives]
        for transfer in transfers:
            link = _TO_HOST if transfer.is_to_host else _FROM_HOST
            jobs.append(_Job(link, self.transfer_seconds(transfer), transfer.at, transfer.until))
        busy = [sum(job.seconds for job in jobs if job.link == link) for link in _LINKS]
        seconds = self._replay(work, jobs)
        flops = sum(instruction.count * instruction.flops for instruction in work)
        return StepTime(
            flops=flops,
            traffic_bytes=sum(instruction.count * instruction.bytes for instruction in work),
            compute_seconds=compute,
            memory_seconds=memory,
            network_seconds=busy[_NETWORK],
            seconds=seconds,
            mfu=flops / (self._chip.rate("bfloat16") * self._rates.share) / (seconds or 1),
            transfer_bytes=sum(transfer.count * transfer.bytes for transfer in transfers),
            transfer_seconds=max(busy[_TO_HOST], busy[_FROM_HOST]),
        )

    def _replay(self, work: Sequence[Work], jobs: Sequence[_Job]) -> float:
        """Return the time of the schedule. Each link does its jobs in turn, until the chip waits for one."""
        starting, computing, waiting = range(3)
        events = [(instruction.at, computing, index) for index, instruction in enumerate(work)]
        for index, job in enumerate(jobs):
            events += [(job.at, starting, index), (job.until, waiting, index)]
        now, free_at, ends = 0.0, [0.0 for _ in _LINKS], dict[int, float]()
        for _, event, index in sorted(events):
            if event == computing:
                now += self.work_seconds(work[index])
            elif event == starting:
                job = jobs[index]
                free_at[job.link] = ends[index] = max(now, free_at[job.link]) + job.seconds
            else:
                now = max(now, ends[index])
        return now


class _Axis(NamedTuple):
    """One side of the torus, as a group of chips sees it."""

    length: int
    is_ring: bool
    stride: int
    """The group has every so-manyth chip, and shares each link with that many groups."""

    @property
    def links(self) -> float:
        return (2 if self.is_ring else 1) / self.stride

    @property
    def hops(self) -> int:
        return self.stride * (self.length // 2 if self.is_ring else self.length - 1)


class Network:
    """Prices the collectives of a target, by the formulas of *How to Scale Your Model*."""

    def __init__(self, target: Target, chip: Chip, devices: Devices) -> None:
        self._rates, self._latency = Rates(chip, devices.share), chip.links.latency
        self._places = devices.places
        # The attached TPU's shape is not known, so none of its sides counts as a ring.
        sides = zip(target.sides, target.wraparound) if target.is_offline else ()
        self._rings = [side * closes for side, closes in sides]

    def seconds(self, collective: HloCollective) -> float:
        """Return the time of all runs of a collective."""
        places = [self._places[device] for device in collective.group]
        own = [place[1:] for place in places if place[0] == places[0][0]]
        size, inside, axes = len(places), len(own), self._axes(own)
        islands = size // inside
        # Each of these is the part of the collective's bytes that goes over the busiest link of its kind.
        if collective.kind == "collective-permute":
            near, far, hops = 1.0 * (islands == 1), 1.0 * (islands > 1), 1
        else:
            hops = (sum(axis.hops for axis in axes) or inside - 1) + islands - 1
            if collective.kind.endswith("all-to-all"):
                across_a_cut = (axis.length / 4 / axis.links for axis in axes)
                near, far = max(across_a_cut, default=(inside - 1) / size), (size - inside) / size
            else:
                near = (inside - 1) / inside / (sum(axis.links for axis in axes) or 1)
                far = (islands - 1) / size
        once = collective.bytes * self._rates.link_seconds(near, far) + hops * self._latency
        return collective.count * once * (2 if collective.kind == "all-reduce" else 1)

    def _axes(self, coordinates: Sequence[tuple[int, ...]]) -> list[_Axis]:
        """Return the sides of the torus along which these chips differ. GPUs have none."""
        axes = []
        for index, along in enumerate(map(set, zip(*coordinates))):
            if len(along) > 1:
                stride = math.gcd(*(coordinate - min(along) for coordinate in along))
                axes.append(_Axis(len(along), len(along) * stride in self._rings[index : index + 1], stride))
        return axes
