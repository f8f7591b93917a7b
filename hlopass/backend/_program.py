"""A module that has passed the checks that XLA lacks, and what the backend needs to know of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import jaxlib.version

from hlopass.annotations._inheriting import with_sharding_of
from hlopass.annotations._normalizing import normalize, set_device_count
from hlopass.annotations._padding import pad_signature
from hlopass.annotations._survey import Style, Survey
from hlopass.annotations._transfers import respell_memory_kinds, transfers
from hlopass.backend._report import Buffer, Report
from hlopass.backend._targets import Target
from hlopass.hashing._canonical import canonical_graph, hash_of
from hlopass.ir import Function, MemoryKind, Module, Op, Port
from hlopass.ir._call_graph import erase_unused_functions
from hlopass.ir._editing import unpack
from hlopass.ir._port import STACKED_FROM
from hlopass.ir._types import dtype_named, dtype_of, is_static, is_tensor, leaf_types, shape_of
from hlopass.sharding._attributes import ShardingReader
from hlopass.sharding._inference import infer_mesh
from hlopass.sharding._mesh import Mesh

TOKEN = "token"
_CPU_KNOWS_TRANSFERS = jaxlib.version.__version_info__ >= (0, 10)


class Program:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.survey = Survey(module)
        self.device_count = self.survey.device_count
        self.style = (
            Style.GSPMD if self.survey.styles == {Style.GSPMD} and not self.survey.carriers else Style.SHARDY
        )
        self.main = module.main
        self._check_signature()
        self.hash = hash_of(canonical_graph(self.survey))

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

    @cached_property
    def custom_calls(self) -> dict[str, Op]:
        return self.module._custom_call_targets()

    @cached_property
    def mesh_shape(self) -> list[int]:
        """The axes to lay onto a torus. There are none where the module has chosen a device order itself."""
        return list(self._inferred_mesh.shape.values()) if self._inferred_mesh.device_ids is None else []

    @cached_property
    def _inferred_mesh(self) -> Mesh:
        return infer_mesh(self.survey.shardings) or Mesh()

    @cached_property
    def arguments(self) -> tuple[Buffer, ...]:
        return tuple(buffer for port in self.main.inputs for buffer in _buffers(port))

    @cached_property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(buffer for port in self.main.outputs for buffer in _buffers(port))

    @property
    def least_argument_bytes(self) -> int:
        """On each device. An open sharding may yet use all of them, and narrow types may be packed."""
        total = 0
        for port, buffer in zip(self.main.inputs, self.arguments):
            if buffer.memory_kind == MemoryKind.DEVICE and buffer.dtype != TOKEN:
                sharding = next(iter(self.survey.reader.of_port(port)), None)
                is_known = sharding is not None and not sharding.is_open
                parts = math.prod(sharding.tiles) if sharding and is_known else self.device_count
                size = dtype_named(buffer.dtype).itemsize
                total += math.prod(buffer.shape) * size // parts // (8 if size == 1 else 1)
        return total

    def with_own_names(self, report: Report) -> Report:
        """The report, which may be that of an equal module, with this one's argument and mesh names."""

        def renamed(buffers: tuple[Buffer, ...], own: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple(replace(buffer, name=each.name) for buffer, each in zip(buffers, own))

        mesh = next(iter(self.survey.named_meshes), self._inferred_mesh)
        return replace(
            report,
            mesh=mesh.shape,
            mesh_device_ids=mesh.device_ids,
            arguments=renamed(report.arguments, self.arguments),
            results=renamed(report.results, self.results),
        )

    def bytecode_for_xla(self, target: Target) -> bytes:
        """In one style and one spelling of memory kinds, with the entry called `main`."""
        module = self.module.copy()
        if self.survey.is_mixed:
            normalize(module, self.style)
        set_device_count(module, self.device_count)
        respell_memory_kinds(module, MemoryKind.DEVICE)
        with module.scope():
            _flatten_results(module.main)
            pad_signature(module)
            if target.name == "cpu" and not _CPU_KNOWS_TRANSFERS:  # All its memory is the host's anyway.
                for op in transfers(module):
                    op.replace_with(*with_sharding_of(op, op.operands))
        for nested in module.children("builtin.module"):
            nested.erase()
        main = module.main
        for function in module.functions:
            function.attributes["sym_visibility"] = "private"
        main.attributes.update(sym_name="main", sym_visibility="public")
        erase_unused_functions(module)
        for function in module.functions:
            if not function.has_body:  # XLA would crash.
                raise function.error(f"@{function.symbol} is called, and has no body")
        return module._native_bytecode()


def _flatten_results(main: Function) -> None:
    if leaf_types(main.type.results) == list(main.type.results):
        return
    reader, rows = ShardingReader(main.module), []
    for port in main.outputs:
        shardings, row = reader.of_port(port), port.attributes.raw_items()
        for index in range(len(leaf_types([port.type]))):
            rows.append(
                row | dict([reader.spelled(shardings[index], main.module.context)] if shardings else [])
            )
    main._return(unpack(main.terminator.operands, main.terminator), rows)


def host_callback(custom_calls: Mapping[str, Op]) -> Op | None:
    """An op that ties its module to the process that exported it."""
    return next(
        (op for target, op in custom_calls.items() if "python" in target and "callback" in target), None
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
            replace(plain, shape=shape_of(type), dtype=dtype_of(type).name) if is_tensor(type) else plain
        )
    return buffers
