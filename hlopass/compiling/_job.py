"""One run of XLA, as plain data, so that it can happen in this process or in another."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from hlopass.compat import scratch
from hlopass.compiling._environment import compiler_versions
from hlopass.compiling._faults import options_around
from hlopass.compiling._program import Program, least_argument_bytes
from hlopass.compiling._refusals import check_custom_calls
from hlopass.compiling._report import Buffer
from hlopass.compiling._settings import Setting, advised_options, jax_settings
from hlopass.compiling._tuning import is_tuned
from hlopass.ir import Port, is_tensor, leaf_types
from hlopass.sharding import shardings_of
from hlopass.targets import Target

# This comes before the name of a custom call that only stands in for the real one.
STAND_IN_PREFIX = "hlopass_stand_in$"


@dataclass(frozen=True)
class Job:
    target_name: str
    slices: int
    device_count: int
    mesh_shape: tuple[int, ...]
    least_argument_bytes: int
    hash: str
    partitioner: str
    compiler: dict[str, str]
    options: dict[str, Setting]
    jax_settings: dict[str, Setting]
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    free_arguments: tuple[bool, ...]
    """For each argument, whether the compiler may choose its sharding."""
    free_results: tuple[bool, ...]
    avoided_faults: tuple[str, ...]
    remedial_options: dict[str, Setting]
    """They suit only this jaxlib and this module, so the report leaves them out."""
    has_scratch: bool = False
    """Whether the executable takes one more argument, in which it keeps its temporaries."""
    device_order: tuple[int, ...] = ()
    """As in an `Artifact`."""

    @property
    def target(self) -> Target:
        return Target(self.target_name, self.slices)

    @property
    def all_options(self) -> dict[str, Setting]:
        return self.options | self.remedial_options


def job_for(program: Program, options: Mapping[str, Setting] | None = None) -> Job:
    """Return what XLA is to do for a program, with the user's `options` over the advised ones."""
    check_custom_calls(program)
    target, main, count = program.target, program.main, program.device_count
    options = {**advised_options(target), **(options or {})}
    return Job(
        target_name=target.name,
        slices=target.slices,
        device_count=count,
        mesh_shape=tuple(program.mesh_shape),
        least_argument_bytes=least_argument_bytes(main, count, lambda sharding: math.prod(sharding.tiles)),
        hash=program.hash,
        partitioner=program.style.value,
        compiler=compiler_versions(target),
        options=options,
        jax_settings=jax_settings(),
        arguments=program.arguments,
        results=program.results,
        free_arguments=_freedom(main.inputs),
        free_results=_freedom(main.outputs),
        avoided_faults=tuple(fault.name for fault in program.faults),
        remedial_options=options_around(program.faults, program.module, target, options),
        has_scratch=scratch.IS_SUPPORTED and is_tuned(program.module, target) and count == 1,
    )


def _freedom(ports: Sequence[Port]) -> tuple[bool, ...]:
    """Say for each leaf of the ports whether the module leaves its sharding, or part of it, to XLA."""
    return tuple(
        is_tensor(type) and (sharding is None or sharding.is_open)
        for port in ports
        for type, sharding in zip_longest(leaf_types([port.type]), shardings_of(port))
        if type is not None
    )
