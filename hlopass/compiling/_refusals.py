"""Why a program cannot be compiled for a target, and what to do about it."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Iterator

from hlopass.compiling._program import PARTITIONING_HOOKS, Program
from hlopass.compiling._report import Report
from hlopass.errors import DoesNotFitError, HlopassError, abridged
from hlopass.ir import (
    PALLAS_TARGET,
    MemoryKind,
    Op,
    Value,
    byte_size,
    default_kind_hint,
    is_static,
    leaf_types,
    shape_of,
    with_shape,
)
from hlopass.sharding import sharding_of, shardings_of
from hlopass.support import format_bytes
from hlopass.targets import PLATFORMS

# XLA fuses these into their users, so they seldom get a buffer.
_FUSED = ("stablehlo.broadcast_in_dim", "stablehlo.iota", "stablehlo.reshape", "stablehlo.transpose")
_ON_CHIP_MEMORY = re.compile(r"(?<=memory space )[vs]mem|(?<=space=)[vs]mem|(?<=scoped )[vs]mem", re.I)
_ABOUT_A_CALL = re.compile("custom.?(call|emitter)|no ffi handler|no registered implementation", re.I)
_NOT_KNOWN = re.compile("implement|found|regist|support|unknown", re.I)
_LISTED_BUFFERS = 5
_LONGEST_MESSAGE = 1200


class CompilerRefusal(Exception):
    """XLA's own error, still to be explained in terms of the module."""

    def __init__(self, message: str, device_kind: str = "") -> None:
        super().__init__(message)
        self.device_kind = device_kind

    @property
    def is_out_of_hbm(self) -> bool:
        """Whether XLA itself ran out of HBM. Arguments that are too large by themselves never reach it."""
        text = str(self)
        is_exhausted = "RESOURCE_EXHAUSTED" in text and "arguments alone" not in text
        return is_exhausted and not _ON_CHIP_MEMORY.search(text)


def check_custom_calls(program: Program) -> None:
    """Refuse a custom call that the target's compiler could not resolve."""
    target, nested = program.target, {view.name for view in program.module.nested_modules}
    for name, op in program.custom_calls.items():
        if name in nested:
            raise op.error(f"the kernel '{name}' is not spliced in yet", "run --pipeline bridge first")
        for platform, rules in PLATFORMS.items():
            if platform != target.platform and rules.own_calls.fullmatch(name):
                raise op.error(
                    f"@{name} is {platform.upper()}-only, and the target is {target}",
                    f"export it again for {target.platform}, or splice it with --target {target.name}",
                )
    for name in PARTITIONING_HOOKS:
        if target.is_offline and name in program.custom_calls:
            raise program.custom_calls[name].error(
                f"@{name} calls back into the process that exported it, and a topology compiles in another",
                "write the kernel with shard_map in place of custom_partitioning",
            )


def check_partial_sums(program: Program, report: Report) -> None:
    """Refuse an unreduced result that the compiler calls replicated, as jaxlib 0.7 does."""
    buffers = iter(report.results)
    for port in program.main.outputs:
        own = [next(buffers) for _ in leaf_types([port.type])]
        for sharding, buffer in zip(shardings_of(port), own):
            if sharding.unreduced and "unreduced" not in buffer.sharding:
                raise port.error(f"{port} is unreduced, which this jaxlib cannot return", "upgrade jax")


def explain_failure(program: Program, refusal: CompilerRefusal) -> HlopassError:
    """Return XLA's error in the module's terms, located at the op that it is about if that is known."""
    target, message = program.target, str(refusal)
    said = abridged(message.partition("Suspected Python Code Location")[0].strip(), _LONGEST_MESSAGE)
    if "RESOURCE_EXHAUSTED" in message:
        if memory := _ON_CHIP_MEMORY.search(message):
            return _kernel_does_not_fit(program, memory[0].lower(), refusal)
        reason = said.splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ")
        return _does_not_fit(program, reason, refusal.device_kind)
    calls = program.custom_calls
    if PALLAS_TARGET in calls and re.search(r"Mosaic.*(deserialize|version)|Unsupported version", message):
        return calls[PALLAS_TARGET].error(
            "this Pallas kernel is too new for the installed libtpu",
            "upgrade jax and libtpu together, or export the kernel with this jax",
            said,
        )
    named = [name for name in calls if name in message and name != PALLAS_TARGET]
    if named and _ABOUT_A_CALL.search(message) and _NOT_KNOWN.search(message):
        name = max(named, key=len)
        return calls[name].error(
            f"the compiler for {target} does not know the custom call @{name}",
            f"if it is a call site, bind it: hlopass run --pipeline bridge --bind {name}=FILE.py:FN",
        )
    hints = filter(None, [default_kind_hint(program.module)])
    return program.module.error(f"the compiler for {target} refused the module: {said}", *hints)


def _kernel_does_not_fit(program: Program, memory: str, refusal: CompilerRefusal) -> DoesNotFitError:
    """Blame the kernel whose name and shapes XLA's message has. They tell most kernels apart."""
    target, message = program.target, str(refusal)

    def evidence(kernel: Op) -> tuple[bool, int]:
        shapes = (
            f"[{','.join(map(str, value.type.shape))}]" for value in kernel.results if is_static(value.type)
        )
        name = kernel.attributes.get("kernel_name") or "\0"
        return name in message, sum(shape in message for shape in shapes)

    kernels = program.module.find("stablehlo.custom_call", target=PALLAS_TARGET)
    culprit = max(kernels, key=evidence) if kernels and "custom-call" in message else None
    summary = f"{'this kernel' if culprit else 'the program'} does not fit in the {memory} of {target}"
    said = abridged(
        message.partition("Suspected Python")[0].removeprefix("RESOURCE_EXHAUSTED: "), _LONGEST_MESSAGE
    )
    remedy = ["use smaller blocks, or raise the kernel's vmem_limit_bytes"] if culprit else []
    located = (culprit or program.module).error(summary, said.strip(), *remedy)
    error = DoesNotFitError(located.message, located.location, located.notes)
    error._device_kind = refusal.device_kind
    return error


def check_fit(program: Program, report: Report) -> None:
    memory = report.memory
    if memory.capacity is not None and memory.total > memory.capacity:
        need, have = format_bytes(memory.total), format_bytes(memory.capacity)
        raise _does_not_fit(program, f"it needs {need} on each device, which has {have}", report.device_kind)


def _does_not_fit(program: Program, reason: str, device_kind: str) -> DoesNotFitError:
    groups: dict[tuple[int, str], list[str]] = {}
    for size, kind, place in _buffers(program):
        groups.setdefault((size, kind), []).append(place)
    largest = heapq.nlargest(_LISTED_BUFFERS, groups.items(), key=lambda group: group[0][0])
    lines = (
        f"{format_bytes(size):>11}  {kind}: {places[0]}"
        + (f" and {len(places) - 1} more" if places[1:] else "")
        for (size, kind), places in largest
    )
    error = DoesNotFitError(
        f"the program does not fit on {program.target}: {reason}",
        program.module.error("").location,
        ["\n".join(["the largest buffers, as written in the module:", *lines])],
    )
    error._device_kind = device_kind
    return error


def _buffers(program: Program) -> Iterator[tuple[int, str, str]]:
    """Yield the bytes, type and place of the module's values. The compiler names no buffers when it fails."""

    def sized(value: Value) -> tuple[int, str]:
        if sharding := sharding_of(value):
            part = with_shape(value.type, sharding.shard_shape(shape_of(value.type)))
            return byte_size(part), f"{value.type}, per device"
        remark = ", before partitioning" if program.device_count > 1 else ""
        return byte_size(value.type), f"{value.type}{remark}"

    for port in program.main.inputs:
        if is_static(port.type) and port.memory_kind in (None, MemoryKind.DEVICE):
            yield *sized(port.value), f"arg {port.index}" + (f" ({port.name})" if port.name else "")
    for op in program.module.find():
        for value in op.results:
            if op.name not in _FUSED and is_static(value.type) and math.prod(value.type.shape) > 1:
                yield *sized(value), f"{op.name} at {op.location}"
