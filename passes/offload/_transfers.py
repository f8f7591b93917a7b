"""Writes the transfers that send values to the host and fetch them, and the barriers that order those."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.analysis import Shardings, Stages
from hlopass.ir import MemoryKind, Module, Op, Port, Value
from hlopass.passes.offload._waits import Wait, spans_of_use
from hlopass.rewrite import separate_stages, tie_stages
from hlopass.sharding import Dim, Sharding, Style, set_shardings


def keep_on_host(module: Module, waits: Sequence[Wait]) -> None:
    """Have each of these values on the device only during the stages that use it."""
    shardings = _host_shardings(module, waits)
    timetable = _Timetable(module)
    with module.main.batch():
        for port in (port for wait in waits for port in wait.ports):
            port.memory_kind = MemoryKind.PINNED_HOST
            if sharding := shardings[port.value]:
                set_shardings(port, [sharding], Style.SHARDY)
    for value, sharding in shardings.items():
        timetable.offload(value, sharding)
    tie_stages(timetable.stages)


def _host_shardings(module: Module, waits: Sequence[Wait]) -> dict[Value, Sharding | None]:
    """Return how each value is split while it is on the host.

    Both of its transfers and its port state that, and in full. Otherwise XLA might reshard it on the hosts.
    """
    propagated, found = Shardings.of(module), {}
    for wait in waits:
        holders: Sequence[Port | Value] = wait.ports or wait.values
        for value, holder in zip(wait.values, holders):
            sharding = propagated[holder]
            found[value] = sharding and Sharding(sharding.mesh, tuple(Dim(dim.axes) for dim in sharding.dims))
    return found


class _Timetable:
    """The stages of the entry, and what the barriers between them must hold."""

    def __init__(self, module: Module) -> None:
        self.stages = stages = separate_stages(Stages.of(module))
        self._spans, self._end = spans_of_use(stages), module.main.terminator
        self._numbers = {op: number for number, stage in enumerate(stages) for op in stage.ops}

    def offload(self, value: Value, sharding: Sharding | None) -> None:
        """Send a value away after the stages that make it, and fetch it for each later run of its readers."""
        body, spans = self._end.region, self._spans[value]
        uses = [(self._numbers.get(body.op_around(use.op) or self._end), use) for use in value.readers]
        on_host = value
        if value.producer:
            first, *spans = spans
            on_host = self._send(value, sharding, first[-1])
        for span in spans:
            fetched = self._fetch(on_host, value, sharding, span)
            for use in (use for number, use in uses if number in span):
                use.set(fetched)
        for use in (use for number, use in uses if number is None):
            use.set(on_host)

    def _send(self, value: Value, sharding: Sharding | None, number: int) -> Value:
        """End a stage with a transfer to the host, which the next barrier then waits for."""
        stage, later = self.stages[number], self.stages[number + 1 :]
        sent = _transfer(value, MemoryKind.PINNED_HOST, sharding, later[0].ops[0] if later else self._end)
        stage.ops.append(sent)
        stage.gives[:] = [*(given for given in stage.gives if given != value), sent.result]
        return sent.result

    def _fetch(self, on_host: Value, value: Value, sharding: Sharding | None, span: range) -> Value:
        """Begin a run of stages with a transfer to the device, which the barrier before it holds back."""
        first = self.stages[span.start]
        fetched = _transfer(on_host, MemoryKind.DEVICE, sharding, first.ops[0])
        first.ops.insert(0, fetched)
        for number in span:
            stage = self.stages[number]
            stage.awaits[:] = [awaited for awaited in stage.awaits if awaited != value]
        first.awaits.append(on_host)
        return fetched.result


def _transfer(value: Value, kind: MemoryKind, sharding: Sharding | None, before: Op) -> Op:
    attributes = {
        "call_target_name": "annotate_device_placement",
        "has_side_effect": True,
        "backend_config": "",
        "mhlo.frontend_attributes": {"_xla_buffer_placement": kind.value},
    }
    transfer = before.insert_before("stablehlo.custom_call", [value], [value.type], attributes)
    if sharding:
        set_shardings(transfer, [sharding], Style.SHARDY)
    return transfer
