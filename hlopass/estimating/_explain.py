"""Assembles an `Estimate`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hlopass.estimating._figures import CollectiveCost, Estimate
from hlopass.estimating._findings import findings_of
from hlopass.estimating._kernels import kernel_flops
from hlopass.estimating._terms import Place, Terms
from hlopass.estimating._time import TimeModel
from hlopass.estimating.dumps import Collective, Profile, Work
from hlopass.ir import Module
from hlopass.sharding import Mesh
from hlopass.targets import Target


def explain(profile: Profile, module: Module, target: Target, mesh: Mesh, cache: str) -> Estimate:
    """`module` is the one whose ops the profile's tags count."""
    terms, model = Terms(module), TimeModel(target, profile.chip)
    buffers = list(map(terms.buffer, profile.residents))
    return Estimate(
        target=target.name,
        device_kind=profile.chip.kind,
        num_devices=profile.chip.device_count,
        cache=cache,
        peak_bytes=profile.peak_bytes,
        capacity_bytes=profile.chip.capacity,
        buffers=tuple(sorted(buffers, key=lambda each: -each.bytes)),
        course=profile.course,
        time=model.step(_with_kernel_flops(profile.work, terms), profile.collectives),
        unknown_loops=tuple(terms.place(tags).location for tags in profile.uncounted_loops),
        collectives=_collectives(profile.collectives, terms, model, mesh),
        findings=findings_of(profile, terms, buffers),
    )


def _with_kernel_flops(work: Sequence[Work], terms: Terms) -> list[Work]:
    """XLA cannot see into a kernel, so its FLOPs come from the module."""
    count = cache(kernel_flops)

    def completed(each: Work) -> Work:
        op = terms.op(each.tags) if each.is_kernel else None
        return replace(each, flops=count(op), bfloat16_flops=count(op)) if op else each

    return list(map(completed, work))


def _collectives(
    collectives: Sequence[Collective], terms: Terms, model: TimeModel, mesh: Mesh
) -> tuple[CollectiveCost, ...]:
    coordinates = {axis.name: mesh.coordinates([axis]) for axis in mesh.whole_axes}
    groups: dict[tuple[str, tuple[str, ...], Place], list[Collective]] = {}
    for each in collectives:
        axes = tuple(name for name, along in coordinates.items() if len(set(along[list(each.group)])) > 1)
        groups.setdefault((each.kind, axes, terms.place(each.tags)), []).append(each)
    costs = (
        CollectiveCost(
            kind,
            sum(each.count for each in alike),
            sum(each.count * each.bytes for each in alike),
            axes,
            *place,
            sum(map(model.collective_seconds, alike)),
        )
        for (kind, axes, place), alike in groups.items()
    )
    return tuple(sorted((each for each in costs if each.count), key=lambda each: -each.seconds))
