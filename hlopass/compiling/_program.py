"""A module that has passed the checks that XLA lacks, and what the backend needs to know of it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import jaxlib.version

from hlopass.analysis import OpIndex, Survey
from hlopass.compiling._device_order import in_mesh_order
from hlopass.compiling._environment import digest_of
from hlopass.compiling._faults import faults_in, rewrite_around
from hlopass.compiling._report import TOKEN, Buffer, Report
from hlopass.hashing import canonical_graph, hash_of
from hlopass.ir import (
    OPTIMIZED,
    STACKED_FROM,
    CallingConvention,
    Function,
    MemoryKind,
    Module,
    Op,
    Port,
    dtype_name_of,
    is_static,
    is_tensor,
    item_size,
    leaf_types,
    shape_of,
)
from hlopass.manager import Observer, run_built_in
from hlopass.sharding import Mesh, Sharding, infer_mesh, shardings_of
from hlopass.targets import Target

# XLA calls these back while it compiles. The executable is then free of them.
PARTITIONING_HOOKS = ("CustomSPMDPartitioning", "InspectSharding")
_CALLBACK = re.compile(r"python.*callback|^xla_\w*callback|^(SendToHost|RecvFromHost)$")
_CPU_KNOWS_TRANSFERS = jaxlib.version.__version_info__ >= (0, 10)


class Program:
    """A module as XLA will see it, but for the passes of `for_xla`, which do not change what it reports."""

    def __init__(self, module: Module, target: Target, observe: Observer | None = None) -> None:
        self.survey = Survey(module)
        self.hash = hash_of(canonical_graph(self.survey))
        self.target, self._observe = target, observe
        stacks_ranks = self.survey.is_for_one_rank
        needs = {
            "select-platform": CallingConvention.of(module).platforms,
            "normalize-shardings": self.survey.is_mixed,  # XLA would drop the shardings of one style.
            "stack-ranks": stacks_ranks,
        }
        if steps := [name for name, is_needed in needs.items() if is_needed]:
            module = self._after(module, steps)
            self.survey = Survey(module)
        self.module = module
        self.device_count = self.survey.device_count
        self.ranks = self.device_count if stacks_ranks else None
        self.style = self.survey.style
        self.main = module.main
        self._check_signature()
        self._check_body()
        self.faults = faults_in(self.survey, target)
        """Those of XLA's that the compile has to avoid."""

    def _check_signature(self) -> None:
        if not self.main.has_body:
            raise self.main.error(f"@{self.main.symbol} has no body")
        if (replicas := self.module.attributes.get("mhlo.num_replicas", 1)) != 1:
            raise self.module.op.error(
                f"the module has {replicas} replicas, as pmap makes; only SPMD compiles"
            )
        for port in self.main.inputs:
            if is_tensor(port.type) and not is_static(port.type):
                raise port.error(f"{port} is a {port.type}", "hlopass run --arg-types makes its shape static")
            if leaf_types([port.type]) != [port.type]:
                raise port.error(f"{port} is a tuple; export the module with flat arguments")

    def _check_body(self) -> None:
        if OPTIMIZED in self.module.attributes and (fused := self.module.find("mhlo.fusion", "mhlo.bitcast")):
            raise fused[0].error(
                f"the module is already optimized, and XLA cannot compile its own '{fused[0].name}' again",
                "read the same compile's before_optimizations dump",
            )
        self.survey.require_known_device_count()
        # XLA aborts on a collective that names a device which is not there.
        for collective in self.survey.collectives:
            count, kind = (self.device_count, "device") if collective.names_devices else (1, "replica")
            if (highest := collective.groups.max(initial=0)) >= count:
                raise collective.op.error(
                    f"'{collective.op.name}' names {kind} {highest}, and the module is for {count}",
                    "state the number of devices, as in: hlopass run IN --mesh ranks=8 -o OUT"
                    if collective.names_devices
                    else "only SPMD compiles, whose collectives have a channel and use global device ids",
                )

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides the executable: the hash, and the style and meshes, which steer the partitioner."""
        return self.hash, self.style.value, tuple(self.mesh_shape), *_beyond_the_hash(self.survey)

    @cached_property
    def custom_calls(self) -> dict[str, Op]:
        return self.module._custom_call_targets()

    @cached_property
    def mesh_shape(self) -> list[int]:
        """The axes to lay onto a torus. There are none where the module has chosen a device order itself."""
        return list(self._inferred_mesh.shape.values()) if self._inferred_mesh.device_ids is None else []

    @property
    def mesh(self) -> Mesh:
        return next(iter(self.survey.named_meshes), self._inferred_mesh)

    @cached_property
    def _inferred_mesh(self) -> Mesh:
        return infer_mesh(self.survey.shardings) or Mesh()

    @cached_property
    def arguments(self) -> tuple[Buffer, ...]:
        return tuple(buffer for port in self.main.inputs for buffer in _buffers(port))

    @cached_property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(buffer for port in self.main.outputs for buffer in _buffers(port))

    def with_own_names(self, report: Report) -> Report:
        """Return the report, which may be an equal module's, with this one's argument and mesh names."""

        def renamed(buffers: tuple[Buffer, ...], own: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple(
                replace(buffer, name=named.name, stacked_from=named.stacked_from)
                for buffer, named in zip(buffers, own)
            )

        return replace(
            report,
            mesh=self.mesh.shape,
            mesh_device_ids=self.mesh.device_ids,
            ranks=self.ranks,
            arguments=renamed(report.arguments, self.arguments),
            results=renamed(report.results, self.results),
        )

    def for_xla(self) -> tuple[Module, tuple[int, ...]]:
        """Return a copy in the form that XLA takes, and the `device_order` of its job. Do not edit it."""
        return self._prepared

    @cached_property
    def _prepared(self) -> tuple[Module, tuple[int, ...]]:
        module, order = in_mesh_order(self.survey)
        steps = ["normalize-memory-kinds", "flatten-results", "pad-signature", "expand-ragged-dots"]
        is_cpu = self.target.name == "cpu"
        if is_cpu and self.device_count == 1 and OpIndex.of(module).find("chlo.ragged_dot"):
            steps.insert(0, "lower-ragged-dots")  # It has the same products, less those of other experts.
        if self.device_count > 1:
            steps.append("constrain-op-shardings")
        if is_cpu and not _CPU_KNOWS_TRANSFERS:
            steps.append("drop-transfers")
        module = self._after(module, [*steps, "prepare-entry"])
        module._spell_out_resources()
        rewrite_around(self.faults, module)
        return module, order

    def _after(self, module: Module, steps: Sequence[str]) -> Module:
        copy = module.copy()
        run_built_in(copy, ",".join(steps), self.target, self._observe)
        return copy


def least_argument_bytes(main: Function, device_count: int, parts_of: Callable[[Sharding], int]) -> int:
    """Return the least that the arguments take on each device.

    An open sharding may yet use all the devices, and narrow types may be packed.
    """
    total = 0
    for port in main.inputs:
        if is_static(port.type) and port.memory_kind in (None, MemoryKind.DEVICE):
            sharding, size = next(iter(shardings_of(port)), None), item_size(dtype_name_of(port.type))
            parts = parts_of(sharding) if sharding and not sharding.is_open else device_count
            total += math.prod(shape_of(port.type)) * size // parts // (8 if size == 1 else 1)
    return total


def shared_identity(module: Module) -> str | None:
    """Return a digest that equal programs share, or None if no other process could use the executable."""
    survey = Survey(module)
    identity = (hash_of(canonical_graph(survey)), survey.style.value, *_beyond_the_hash(survey))
    return None if process_tie(module) else digest_of(identity)


def _beyond_the_hash(survey: Survey) -> tuple[object, ...]:
    """Return the rest of a cache's key: the sizes and the devices of each mesh, without its names."""
    used = dict.fromkeys(sharding.mesh for sharding in survey.shardings if not sharding.mesh.is_stand_in)
    meshes = tuple(sorted((tuple(mesh.shape.values()), tuple(mesh.devices)) for mesh in used))
    # An entry without this mark may be that of a module that merged two partial sums, which hashed alike.
    return (meshes, "partial sums") if survey._has_partial_sums else (meshes,)


def process_tie(module: Module) -> Op | None:
    """Return an op that names a Python object of the process that exported the module, if there is one."""
    for op in module.find("stablehlo.custom_call", "stablehlo.send", "stablehlo.recv"):
        if op.attributes.get("is_host_transfer") or _CALLBACK.search(op.target or ""):
            return op
    return next(
        (op for name, op in module._custom_call_targets().items() if name in PARTITIONING_HOOKS), None
    )


def _buffers(port: Port) -> list[Buffer]:
    stacked_from = port.attributes.get(STACKED_FROM)
    plain = Buffer(
        name=port.name,
        shape=(),
        dtype=TOKEN,
        memory_kind=(port.memory_kind or MemoryKind.DEVICE).value,
        is_donated=port.is_donated,
        stacked_from=stacked_from and tuple(stacked_from),
    )
    buffers = []
    for type in leaf_types([port.type]):
        if is_tensor(type) and not is_static(type):
            raise port.error(f"{port} is a {type}, whose shape is not static")
        buffers.append(
            replace(plain, shape=shape_of(type), dtype=dtype_name_of(type)) if is_tensor(type) else plain
        )
    return buffers
