"""A *strategy* gives each axis of the mesh one use."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

from hlopass.analysis import Role
from hlopass.errors import HlopassError, suggestion
from hlopass.scheduling._outline import Argument, Kind
from hlopass.sharding import Mesh


class AxisUse(enum.Enum):
    """What an axis of the mesh does."""

    FSDP = "splits the batch and the weights"
    DATA = "splits the batch"
    SEQUENCE = "splits the tokens and the weights"
    TENSOR = "splits the heads and the hidden units"
    IDLE = "only replicates"


SPLITTING = {
    Kind.BATCH: (AxisUse.FSDP, AxisUse.DATA),
    Kind.TOKENS: (AxisUse.SEQUENCE,),
    Kind.INNER: (AxisUse.TENSOR,),
}
"""For each kind of dimension, these uses split the work along it."""
GATHERING = (AxisUse.FSDP, AxisUse.SEQUENCE)
"""These split a weight only while it is stored."""
_NAMES = {
    AxisUse.FSDP: "FSDP",
    AxisUse.DATA: "data parallelism",
    AxisUse.SEQUENCE: "sequence parallelism",
    AxisUse.TENSOR: "tensor parallelism",
    AxisUse.IDLE: "replication",
}


@dataclass(frozen=True)
class Strategy:
    """A use for each axis of a mesh, such as FSDP or tensor parallelism."""

    mesh: Mesh
    """The mesh whose axes get the uses."""
    uses: tuple[AxisUse, ...]
    micro_batches: int = 1
    """The number of parts that the batch runs in."""

    @property
    def idle_axes(self) -> list[str]:
        """The axes of several devices that only replicate."""
        return self.axes(AxisUse.IDLE)

    @classmethod
    def named_by(cls, mesh: Mesh) -> Strategy:
        """Return the strategy in which each axis has the use that it is named after."""
        uses = {use.name.lower(): use for use in AxisUse}
        for name in mesh.shape.keys() - uses.keys():
            raise HlopassError(
                f"an axis of a strategy is named after its use, and not '{name}'{suggestion(name, uses)}"
            )
        return cls(mesh, tuple(uses[name] for name in mesh.shape))

    def axes(self, *uses: AxisUse) -> list[str]:
        """Return the axes of several devices that have one of these uses."""
        return [name for (name, size), use in zip(self.mesh.axes, self.uses) if use in uses and size > 1]

    def size(self, *uses: AxisUse) -> int:
        """Return the number of devices along those axes."""
        return self.size_of(self.axes(*uses))

    def size_of(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def spec(self, argument: Argument) -> list[list[str]]:
        """Return the axes for each dimension. An axis that divides no dimension of its kind is left out."""
        spec: list[list[str]] = [[] for _ in argument.dims]

        def place(axis: str, *kinds: Kind) -> None:
            def preference(dim: int) -> tuple[bool, bool, int]:
                is_other_use = bool(set(spec[dim]) - set(self.axes(*GATHERING))) and len(kinds) > 1
                return argument.dims[dim].kind is not Kind.EXPERTS, is_other_use, -argument.dims[dim].parts

            fitting = (
                dim
                for dim, (kind, parts) in enumerate(argument.dims)
                if kind in kinds and parts % self.size_of([*spec[dim], axis]) == 0
            )
            if (dim := min(fitting, key=preference, default=None)) is not None:
                spec[dim].append(axis)

        for kind in (Kind.BATCH, Kind.TOKENS) if argument.role is Role.DATA else (Kind.INNER,):
            for axis in self.axes(*SPLITTING[kind]):
                place(axis, kind)
        if argument.role is not Role.DATA and len(argument.dims) > 1:
            for axis in self.axes(*GATHERING):
                place(axis, Kind.EXPERTS, Kind.INNER, Kind.OTHER)
        return spec

    @property
    def summary(self) -> str:
        """Its uses in words, such as "4-way FSDP and 2-way tensor parallelism, in 8 micro-batches"."""
        ways = [f"{size}-way {_NAMES[use]}" for (_, size), use in zip(self.mesh.axes, self.uses)]
        *first, last = ways or ["one device"]
        parts = f", in {self.micro_batches} micro-batches" if self.micro_batches > 1 else ""
        return " and ".join(filter(None, [", ".join(first), last])) + parts

    def __str__(self) -> str:
        return ", and ".join(
            f"{name} {use.value}" for (name, size), use in zip(self.mesh.axes, self.uses) if size > 1
        )
