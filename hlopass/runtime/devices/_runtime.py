"""Loads an executable onto CPUs, GPUs or TPUs, and calls it."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from hlopass.compat import xla
from hlopass.compiling import TOKEN, Artifact
from hlopass.compiling.xla import describe_pod, devices_of, in_partition_order, pod_shape
from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir import CallingConvention
from hlopass.runtime.devices._call_adapter import CallAdapter
from hlopass.runtime.devices._scratch import Scratch
from hlopass.runtime.devices._slots import Slot
from hlopass.support import return_freed_memory
from hlopass.targets import Target

# Loading an executable leaves many times its size of garbage in the heap.
_LARGE_BYTES = 1 << 20


class Runtime:
    def __init__(self, artifact: Artifact, source: str, convention: CallingConvention) -> None:
        report = self._report = artifact.report
        self._place = SourceLocation(source)
        if any(buffer.dtype == TOKEN for buffer in (*report.arguments, *report.results)):
            raise HlopassError(
                "a module that takes or returns a token cannot be called with arrays", self._place
            )
        devices = in_partition_order(_assigned_devices(artifact, self._place), artifact.device_order)
        settled = ([False] * len(buffers) for buffers in (report.arguments, report.results))
        options = xla.Options(report.partitioner == "shardy", report.options, *settled)
        try:
            self._loaded = xla.deserialize(artifact.executable, devices, options)
        except xla.XlaError as error:
            raise HlopassError(f"cannot load the executable: {error}", self._place) from None
        if len(artifact.executable) > _LARGE_BYTES:
            return_freed_memory()
        self.slots = [
            Slot(f"arg {index}", buffer, buffer.memory_kind, artifact, devices)
            for index, buffer in enumerate(report.arguments)
        ]
        """These place the arguments one by one."""
        layouts = self._loaded.get_parameter_layouts()
        for slot, layout in zip(self.slots, layouts):
            slot.layout = layout if len(slot.padded_shape) > 1 else None
        is_regular = not any(slot.is_irregular for slot in self.slots)
        self._placing = Slot.place if is_regular else Slot.for_executable
        kinds = xla.result_memory_kinds(self._loaded, len(report.results))
        results = [
            Slot(f"result {index}", buffer, kind, artifact, devices)
            for index, (buffer, kind) in enumerate(zip(report.results, kinds, strict=True))
        ]
        self._handlers = [
            xla.result_handler(slot.padded_shape, slot.dtype, slot.executable_sharding) for slot in results
        ]
        self._irregular = [(index, slot) for index, slot in enumerate(results) if slot.is_irregular]
        self._adapter = CallAdapter(report, convention)
        self._has_scratch, self._device = len(layouts) > len(self.slots), devices[0]
        self._kept = threading.local()
        self._native = xla.native_dispatcher(self._loaded, self._call)

    def dispatch(self, *arrays: Any) -> list[Any]:
        """Return the results. Give what it raises to `failure`."""
        if not self._has_scratch:
            return self._native(*arrays)
        scratch = self._kept.scratch = Scratch.of_this_thread(self._device)
        return self._native(*arrays, scratch.array(self._report.memory.temporaries + 1))

    def place(self, arrays: Sequence[Any], how: Callable[[Slot, Any], Any] = Slot.place) -> list[Any]:
        try:
            return list(map(how, self.slots, self._adapter.arguments(arrays)))
        except HlopassError as error:
            error.location = self._place
            raise

    def failure(self, error: Exception, arrays: Sequence[Any]) -> HlopassError:
        for slot, array in zip(self.slots, arrays):
            slot.require_live(array)
        return HlopassError(f"the program failed: {error}", self._place)

    def _call(self, arrays: Sequence[Any]) -> tuple[list[Any], bool]:
        arrays, scratch = (arrays[:-1], arrays[-1:]) if self._has_scratch else (arrays, ())
        placed = self.place(arrays, self._placing)
        results = self._loaded.execute_sharded([*placed, *scratch]).consume_with_handlers(self._handlers)
        for index, slot in self._irregular:
            results[index] = slot.regular(results[index])
        adapted = self._adapter.results(results, arrays)
        is_as_given = len(placed) == len(arrays) and all(map(operator.is_, placed, map(xla.key_data, arrays)))
        return adapted, is_as_given and adapted is results and not self._irregular


def _assigned_devices(artifact: Artifact, place: SourceLocation) -> list[Any]:
    report = artifact.report
    compiled_for = Target(report.target, report.slices)
    try:
        devices = devices_of(compiled_for.attached, report.num_devices)
    except HlopassError as error:
        raise HlopassError(
            f"cannot run an executable for {compiled_for}: {error.message}", place, error.notes
        ) from None
    if report.num_devices == 1 and devices[0].device_kind == report.device_kind:
        return devices[:1]  # It routes nothing, so it runs on any host of any pod, whatever the ids there.
    by_id = {device.id: device for device in devices}
    if devices[0].device_kind != report.device_kind or not by_id.keys() >= set(report.device_assignment):
        raise HlopassError(
            f"the executable is for {report.num_devices} x {report.device_kind} ({compiled_for}), "
            f"and this machine has {len(devices)} x {devices[0].device_kind}, which do not match",
            place,
            ["compile the module again for this machine"],
        )
    if compiled_for.platform == "tpu":
        is_named = compiled_for.is_offline
        wanted = describe_pod(report.slices, compiled_for.sides) if is_named else artifact.environment
        if wanted and wanted != pod_shape(devices):
            raise HlopassError(
                f"the executable is for a pod of {wanted} chips, and this one has {pod_shape(devices)}",
                place,
                ["compile the module again for this machine"],
            )
    return [by_id[id] for id in report.device_assignment]
