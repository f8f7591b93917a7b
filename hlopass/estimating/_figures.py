"""What takes a program's memory and time, in the model's own terms. Every figure is for one chip."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from hlopass.compiling import to_json
from hlopass.support import format_bytes

Amount = TypeVar("Amount", int, float)
_FIRST_NUMBER = re.compile(r"(?<![0-9A-Za-z])(\d+|\*)(?![0-9A-Za-z])")


def module_of(scope: str) -> str:
    """Return the scope with its first number left open, as in `model.layers.*.mlp`."""
    return _FIRST_NUMBER.sub("*", scope, count=1)


@dataclass(frozen=True)
class LiveBuffer:
    """A buffer of a `shape` that is in memory at the peak, with its `location` and the model's `scope`."""

    bytes: int
    """With padding."""
    shape: str
    category: str
    """`weights`, `optimizer state`, `gradients`, `activations` or `other`."""
    location: str
    scope: str
    name: str
    """The argument's name, or else the op's."""
    layer: str
    """The layer that `Step.layer_of` gives to the nearest weight. It is empty outside the layers."""


@dataclass(frozen=True)
class CollectiveCost:
    """The collectives of one `kind` over the same mesh `axes`, from one `location` and `scope`.

    Their `count`, `bytes` and modelled `seconds` have loops multiplied out.
    """

    kind: str
    count: int
    bytes: int
    axes: tuple[str, ...]
    location: str
    scope: str
    seconds: float


@dataclass(frozen=True)
class Finding:
    """Something of a `kind` that costs `bytes` at a `location` and `scope`: a `message`, and its `remedy`."""

    kind: str
    bytes: int
    message: str
    remedy: str
    location: str
    scope: str


def describe_finding(finding: Finding) -> str:
    return f"{format_bytes(finding.bytes)}: {finding.message}; {finding.remedy}"


@dataclass(frozen=True)
class StepTime:
    """A model of the step's time. A loop of unknown length counts once in it.

    `flops`, `traffic_bytes` to and from HBM, and `network_seconds` in collectives are one chip's. `mfu` is
    the share of its peak rate that those FLOPs come to.
    """

    flops: int
    traffic_bytes: int
    compute_seconds: float
    """The time of the instructions that the matrix unit bounds."""
    memory_seconds: float
    """The time of the instructions that HBM bounds."""
    network_seconds: float
    seconds: float
    """It is less than the sum of its parts where collectives or transfers overlap with the rest."""
    mfu: float
    transfer_bytes: int
    """What moves to the host's memory and back."""
    transfer_seconds: float
    """The time of the link to the host, in its busier direction."""

    @property
    def bound(self) -> str:
        """What takes the most time: `compute`, `memory`, `network` or `transfers`."""
        times = {
            "compute": self.compute_seconds,
            "memory": self.memory_seconds,
            "network": self.network_seconds,
            "transfers": self.transfer_seconds,
        }
        return max(times, key=times.__getitem__)


@dataclass(frozen=True)
class Estimate:
    """What a module takes on one of the `num_devices` of a `device_kind` in a `target`.

    It `fits` if `peak_bytes` is within `capacity_bytes`. `by_category`, `by_module` and `by_layer` add up the
    buffers at the peak, and `findings` say what could go. `time` is the model behind `step_seconds` and
    `collectives`. `to_json()` gives what `hlopass estimate --json` prints.
    """

    target: str
    device_kind: str
    num_devices: int
    cache: str
    """`hit`, `miss` or `off`."""
    peak_bytes: int
    capacity_bytes: int
    """What the peak may be: the stated `memory`, or else what a real run would leave of the device's."""
    buffers: tuple[LiveBuffer, ...]
    """Those that are live at the peak, largest first."""
    course: tuple[int, ...]
    """The bytes in use at evenly spaced points of the schedule."""
    time: StepTime
    unknown_loops: tuple[str, ...]
    """The location of each loop whose trip count is not known."""
    collectives: tuple[CollectiveCost, ...]
    findings: tuple[Finding, ...]
    host_bytes: int
    """What one device keeps in `pinned_host` memory."""
    host_capacity_bytes: int
    """That device's share of its host's memory."""
    host_buffers: tuple[LiveBuffer, ...]
    """Those that are live when the host is fullest, largest first."""
    workspace_bytes: int
    """What cuDNN's attention adds to the peak on a real card. It has been taken off a card's capacity."""
    allocator_share: float | None
    """The `XLA_PYTHON_CLIENT_MEM_FRACTION` that the capacity assumes, if the target names a GPU."""

    @property
    def fits(self) -> bool:
        """Whether both the device and its host hold their buffers."""
        return self.peak_bytes <= self.capacity_bytes and self.host_bytes <= self.host_capacity_bytes

    @property
    def flops(self) -> int | None:
        """The FLOPs of matmuls, convolutions and kernels. It is None if a loop's trip count is unknown."""
        return None if self.unknown_loops else self.time.flops

    @property
    def step_seconds(self) -> float | None:
        return None if self.unknown_loops else self.time.seconds

    @property
    def unused_bytes(self) -> int:
        """The gaps that the compiler leaves between the buffers."""
        return max(0, self.peak_bytes - sum(buffer.bytes for buffer in self.buffers))

    @property
    def by_category(self) -> dict[str, int]:
        return totals((buffer.category, buffer.bytes) for buffer in self.buffers)

    @property
    def by_module(self) -> dict[str, int]:
        return totals((module_of(buffer.scope), buffer.bytes) for buffer in self.buffers)

    @property
    def by_layer(self) -> dict[str, int]:
        return totals((buffer.layer, buffer.bytes) for buffer in self.buffers)

    @property
    def host_by_category(self) -> dict[str, int]:
        """The bytes of `host_buffers` in each category."""
        return totals((buffer.category, buffer.bytes) for buffer in self.host_buffers)

    def to_json(self) -> dict[str, Any]:
        derived = ("fits", "flops", "step_seconds", "unused_bytes")
        sums = ("by_category", "by_module", "by_layer", "host_by_category")
        data: dict[str, Any] = {name: getattr(self, name) for name in (*derived, *sums)} | to_json(self)
        data["time"]["bound"] = self.time.bound
        return data


def totals(amounts: Iterable[tuple[str, Amount]]) -> dict[str, Amount]:
    """Add up the amounts of each name, and return the largest first."""
    sums: dict[str, Amount] = {}
    for name, amount in amounts:
        sums[name] = sums.get(name, 0) + amount
    return dict(sorted(sums.items(), key=lambda item: -item[1]))
