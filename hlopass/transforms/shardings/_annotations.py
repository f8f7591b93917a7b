"""Reads a module's shardings, in whatever style, into one list that no longer depends on the style."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hlopass.analysis import ManualScopes, Survey
from hlopass.ir import Op, Port, rank_of
from hlopass.rewrite import copy_for_each_scope
from hlopass.sharding import (
    ENTER_MANUAL,
    MANUAL_COMPUTATION,
    NUM_PARTITIONS,
    Axis,
    Dim,
    ManualRegion,
    Mesh,
    Sharding,
    is_constraint,
    set_shardings,
)
from hlopass.transforms.shardings._gspmd_regions import lift_manual_regions
from hlopass.transforms.shardings._region_stages import BOUNDARY_INDEX, Boundary

# The bodies of these ops see single elements, which have no sharding.
_SCALAR_REGIONS = frozenset(
    f"stablehlo.{name}"
    for name in "all_reduce map reduce reduce_scatter reduce_window scatter select_and_scatter sort".split()  # noqa: SIM905
)


@dataclass(eq=False)
class CollectedRegion:
    """A manual region, with its shardings apart from their notation."""

    op: Op
    boundary: Boundary
    parent: CollectedRegion | None
    mesh: Mesh = field(default_factory=Mesh)

    @property
    def outermost(self) -> CollectedRegion:
        return self.parent.outermost if self.parent else self

    @property
    def manual_axes(self) -> tuple[Axis, ...]:
        """The manual axes on the chosen mesh, with those of the regions around it."""
        manual = self.boundary.manual
        return self.mesh.whole_axes if manual.fully_manual else manual.on(self.mesh).manual

    @property
    def outer_axes(self) -> tuple[Axis, ...]:
        return self.parent.manual_axes if self.parent else ()

    @property
    def own_axes(self) -> tuple[Axis, ...]:
        outer = self.outer_axes
        return tuple(axis for axis in self.manual_axes if axis not in outer)

    def inputs(self) -> list[Sharding]:
        return self._placed(self.boundary.inputs, [operand.type for operand in self.op.operands])

    def outputs(self) -> list[Sharding]:
        return self._placed(self.boundary.outputs, self.op.result_types)

    def _placed(self, shardings: Sequence[Sharding | None], types: Sequence[object]) -> list[Sharding]:
        placed = [
            sharding.on(self.mesh)
            if sharding
            else Sharding(self.mesh, (Dim(self.own_axes), *[Dim(is_open=True)] * (rank_of(type) - 1)))
            for sharding, type in zip(shardings, types)
        ]
        if self.boundary.manual.fully_manual:  # No axis is left that could be added.
            return [
                replace(sharding, dims=tuple(Dim(dim.axes) for dim in sharding.dims), replicated=())
                for sharding in placed
            ]
        return placed


@dataclass(eq=False)
class Annotation:
    """The shardings of an argument, a result, or an op's results."""

    holder: Op | Port
    shardings: tuple[Sharding, ...]
    region: CollectedRegion | None


@dataclass
class Annotations:
    survey: Survey
    values: list[Annotation] = field(default_factory=list)
    regions: list[CollectedRegion] = field(default_factory=list)
    per_device: list[Op] = field(default_factory=list)
    """Those of the survey's per-device ops that are in fully manual regions."""

    @property
    def device_count(self) -> int:
        return int(self.survey.module.attributes[NUM_PARTITIONS])


def collect(survey: Survey) -> Annotations:
    """Lift GSPMD's manual regions, and erase the shardings that cannot mean anything where they stand."""
    module = survey.module
    lifted = lift_manual_regions(survey) if survey.manual_markers else []
    if lifted:
        survey = Survey(module)
    region_ops = _manual_regions(survey)
    sensitive = [*(holder for holder, _ in survey.annotated), *survey.per_device, *region_ops]
    if region_ops and copy_for_each_scope(module, sensitive, lambda op: _boundary(op, lifted).manual):
        survey = Survey(module)
    enclosing = ManualScopes(module).enclosing if region_ops else lambda _: None
    found = Annotations(survey)
    regions: dict[Op, CollectedRegion] = {}

    def region_at(op: Op | None) -> CollectedRegion | None:
        if op is not None and op not in regions:
            parent = region_at(enclosing(op))
            regions[op] = CollectedRegion(op, _nested(op, _boundary(op, lifted), parent), parent)
        return regions[op] if op else None

    found.regions = list(filter(None, map(region_at, _manual_regions(survey))))
    for holder, shardings in survey.annotated:
        if not (isinstance(holder, Op) and holder.name == MANUAL_COMPUTATION):
            _add(found, holder, shardings, region_at(enclosing(holder)))
    for op in survey.per_device:
        if (region := region_at(enclosing(op))) and region.boundary.manual.fully_manual:
            found.per_device.append(op)
    return found


def _manual_regions(survey: Survey) -> list[Op]:
    return [op for op in survey.shardy_ops if op.name == MANUAL_COMPUTATION]


def _boundary(op: Op, lifted: Sequence[Boundary]) -> Boundary:
    if BOUNDARY_INDEX in op.attributes:
        return lifted[int(op.attributes[BOUNDARY_INDEX])]
    region = ManualRegion.of(op)
    return Boundary(region.inputs, region.outputs, Sharding(region.mesh, manual=region.axes))


def _nested(op: Op, boundary: Boundary, parent: CollectedRegion | None) -> Boundary:
    """Return the boundary with the outer manual axes too. GSPMD states them all, and Shardy only new ones."""
    manual, outer = boundary.manual, parent.boundary.manual if parent else Sharding()
    if BOUNDARY_INDEX in op.attributes:
        if outer.fully_manual or outer == manual:
            raise op.error(
                f"this @{ENTER_MANUAL} region is inside another that is manual over the same devices"
            )
        if parent and None in boundary.outputs:
            raise op.error(
                "a per-device value stays live while its nested manual region is left and entered again"
            )
        return boundary
    if outer.fully_manual or not manual.mesh.axes:
        return boundary._replace(manual=outer)
    axes = (*(outer.on(manual.mesh).manual if outer.manual else ()), *manual.manual)
    combined = Sharding(manual.mesh, manual=axes)
    is_full = combined.mesh.size_along(axes) == manual.mesh.size
    return boundary._replace(manual=Sharding(fully_manual=True) if is_full else combined)


def _add(
    found: Annotations, holder: Op | Port, shardings: tuple[Sharding, ...], region: CollectedRegion | None
) -> None:
    constrains = isinstance(holder, Op) and (is_constraint(holder) or holder.name == "sdy.reshard")
    manual = any(sharding.fully_manual or sharding.manual for sharding in shardings)
    if manual and region is None and (constrains or (isinstance(holder, Port) and holder.function.is_public)):
        raise holder.error(f"a manual sharding outside any @{ENTER_MANUAL} region")
    is_void = (
        (manual and region is None)
        or any(sharding.is_all_manual for sharding in shardings)
        or (region is not None and region.boundary.manual.fully_manual)
        or (constrains and isinstance(holder, Op) and holder.region.op.name in _SCALAR_REGIONS)
        or all(map(says_nothing, shardings))
    )
    if not is_void or any(sharding.unreduced or sharding.fully_unreduced for sharding in shardings):
        stripped = tuple(replace(sharding, manual=()) for sharding in shardings) if manual else shardings
        found.values.append(Annotation(holder, stripped, region))
    elif constrains and isinstance(holder, Op):
        holder.replace_with(*holder.operands)
    else:
        set_shardings(holder, [])


def is_unconstrained(sharding: Sharding) -> bool:
    return sharding.is_open and not sharding.tells_devices_apart and all(dim.is_open for dim in sharding.dims)


def says_nothing(sharding: Sharding) -> bool:
    return sharding.group is None and is_unconstrained(
        replace(sharding, manual=()) if sharding.manual else sharding
    )
