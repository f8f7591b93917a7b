"""A *strategy* gives each axis of the mesh one use."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from hlopass.analysis import Role
from hlopass.errors import unknown_name
from hlopass.passes.auto_shard._outline import Argument, Kind
from hlopass.sharding import Mesh


class Use(enum.Enum):
    FSDP = "splits the batch and the weights"
    DATA = "splits the batch"
    SEQUENCE = "splits the tokens and the weights"
    TENSOR = "splits the heads and the hidden units"
    IDLE = "only replicates"


SPLITTING = {Kind.BATCH: (Use.FSDP, Use.DATA), Kind.TOKENS: (Use.SEQUENCE,), Kind.INNER: (Use.TENSOR,)}
"""For each kind of dimension, these uses split the work along it."""
GATHERING = (Use.FSDP, Use.SEQUENCE)
"""These split a weight only while it is stored."""


@dataclass(frozen=True)
class Strategy:
    mesh: Mesh
    uses: tuple[Use, ...]

    @classmethod
    def all_on(cls, mesh: Mesh, allowed: Mapping[str, Collection[Use]]) -> Iterator[Strategy]:
        choices = ([use for use in Use if use in allowed[name]] for name in mesh.shape)
        return (cls(mesh, each) for each in itertools.product(*choices))

    @classmethod
    def named_by(cls, mesh: Mesh) -> Strategy:
        """Return the strategy in which each axis has the use that it is named after."""
        uses = {use.name.lower(): use for use in Use}
        for name in mesh.shape.keys() - uses.keys():
            raise unknown_name("use of an axis", name, uses)
        return cls(mesh, tuple(uses[name] for name in mesh.shape))

    def axes(self, uses: Collection[Use]) -> list[str]:
        return [name for (name, size), use in zip(self.mesh.axes, self.uses) if use in uses and size > 1]

    def size(self, axes: Collection[str]) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def spec(self, argument: Argument) -> list[list[str]]:
        """Return the axes for each dimension. An axis that divides no dimension of its kind is left out."""
        spec: list[list[str]] = [[] for _ in argument.dims]

        def place(axis: str, *kinds: Kind) -> None:
            def preference(dim: int) -> tuple[bool, bool, int]:
                is_other_use = bool(set(spec[dim]) - set(self.axes(GATHERING))) and len(kinds) > 1
                return argument.dims[dim].kind is not Kind.EXPERTS, is_other_use, -argument.dims[dim].parts

            fitting = (
                dim
                for dim, (kind, parts) in enumerate(argument.dims)
                if kind in kinds and parts % self.size([*spec[dim], axis]) == 0
            )
            if (dim := min(fitting, key=preference, default=None)) is not None:
                spec[dim].append(axis)

        for kind in (Kind.BATCH, Kind.TOKENS) if argument.role is Role.DATA else (Kind.INNER,):
            for axis in self.axes(SPLITTING[kind]):
                place(axis, kind)
        if argument.role is not Role.DATA and len(argument.dims) > 1:
            for axis in self.axes(GATHERING):
                place(axis, Kind.EXPERTS, Kind.INNER, Kind.OTHER)
        return spec

    def __str__(self) -> str:
        return ", and ".join(
            f"{name} {use.value}" for (name, size), use in zip(self.mesh.axes, self.uses) if size > 1
        )
