"""Finds the values that take a device's memory during stages that do not use them."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlopass.analysis import HostValues, Phase, Role, Shardings, Stage, Stages, Step
from hlopass.ir import Module, Port, Value, byte_size


class WaitKind(enum.StrEnum):
    """What a value that waits is to the model. Each is the name of an option of the pass."""

    STATE = "state"
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"
    WEIGHTS = "weights"


_KINDS_OF_ARGUMENTS = {Role.OPTIMIZER_STATE: WaitKind.STATE, Role.WEIGHT: WaitKind.WEIGHTS}
_KINDS_OF_NEW_RESULTS = {Phase.UPDATE: WaitKind.STATE, Phase.BACKWARD: WaitKind.GRADIENTS}


class Wait(NamedTuple):
    """What goes to the host as one: a value, or an argument together with its new value."""

    kind: WaitKind
    values: list[Value]
    ports: list[Port]

    @property
    def bytes(self) -> int:
        return byte_size(self.values[0].type)


def spans_of_use(stages: Sequence[Stage]) -> dict[Value, list[range]]:
    """Return, for each value, the runs of consecutive stages that make it, read it or carry it."""
    spans = defaultdict[Value, list[range]](list)
    for number, stage in enumerate(stages):
        made = (value for op in stage.ops for value in op.results)
        for value in filter(None, (*made, *stage.reads, stage.carried)):
            runs = spans[value]
            start = runs.pop().start if runs and runs[-1].stop >= number else number
            runs.append(range(start, number + 1))
    return dict(spans)


def find_waits(module: Module) -> list[Wait]:
    """Return all that could go to the host and is not there yet."""
    stages, on_host, shardings = Stages.of(module), HostValues.of(module).possible(), Shardings.of(module)
    spans, returned = spans_of_use(list(stages)), Counter(module.main.body.returned)

    def can_go(value: Value, port: Port | None) -> bool:
        """Whether a value may go to the host. One that is split unevenly stays, as XLA would pad it."""
        if not stages.is_bulky(value) or value not in spans or value in on_host:
            return False
        if port and "hlopass.stacked_from" in port.attributes:
            return False
        sharding = shardings[port or value]
        is_even = not sharding or not any(size % tiles for size, tiles in zip(value.shape, sharding.tiles))
        # Any other result that is this value would have to change its memory kind too.
        return is_even and returned[value] == (1 if port and not port.is_input else 0)

    with module.main.batch():
        waits = [wait for wait in _waits_of_ports(module) if all(map(can_go, wait.values, wait.ports))]
    for value, runs in spans.items():
        if len(runs) > 1 and can_go(value, None) and (kind := _kind_of_temporary(value)):
            waits.append(Wait(kind, [value], []))
    return waits


def _kind_of_temporary(value: Value) -> WaitKind | None:
    """Return the kind of an op's result. What depends on no weight, such as a mask, has none and stays."""
    step = Step.of(value.module)
    if value.producer is None:
        return None
    if step.phase(value.producer) is not Phase.FORWARD:
        return WaitKind.GRADIENTS
    is_activation = step.depends_on(value, Role.DATA) and step.depends_on(value, Role.WEIGHT)
    return WaitKind.ACTIVATIONS if is_activation else None


def _waits_of_ports(module: Module) -> Iterator[Wait]:
    """Yield the state and the weights. An optimizer's first step returns state that it did not take."""
    if module.attributes.get("mhlo.input_output_alias"):
        return  # Its ports do not say which of them share a buffer.
    step, inputs, outputs = Step.of(module), module.main.inputs, module.main.outputs
    renewals = _renewals(inputs, outputs, step)
    for port in inputs:
        if kind := _KINDS_OF_ARGUMENTS.get(step.role(port)):
            ports = [port, outputs[renewals[port.index]]] if port.index in renewals else [port]
            yield Wait(kind, [port.value for port in ports], ports)
    stages, renewed = Stages.of(module), set(renewals.values())
    shapes = {port.value.shape for port in inputs if stages.is_bulky(port.value) and _is_kept(port)}
    for port in outputs:
        value = port.value
        is_like_a_weight = stages.is_bulky(value) and value.shape in shapes
        kind = _KINDS_OF_NEW_RESULTS.get(step.phase(value.producer)) if value.producer else None
        if kind and is_like_a_weight and port.index not in renewed:
            yield Wait(kind, [value], [port])


def _is_kept(port: Port) -> bool:
    """Whether an argument outlives the step, as weights and state do."""
    return Step.of(port.function.module).role(port) in _KINDS_OF_ARGUMENTS


def _renewals(inputs: Sequence[Port], outputs: Sequence[Port], step: Step) -> dict[int, int]:
    """Return the number of the result that is each argument's new value.

    Where no donation says so, updates pair with arguments of their type in order, if there are as many.
    """
    known = {port.index: port.donated_to for port in inputs if port.donated_to is not None}
    olds, news = defaultdict[object, list[int]](list), defaultdict[object, list[int]](list)
    for port in inputs:
        if port.index not in known and _is_kept(port):
            olds[port.type].append(port.index)
    taken = set(known.values())
    for port in outputs:
        maker = port.value.producer
        if port.index not in taken and (maker is None or step.phase(maker) is Phase.UPDATE):
            news[port.type].append(port.index)
    pairs = (zip(olds[type], news[type]) for type in olds if len(olds[type]) == len(news[type]))
    return {old: new for group in pairs for old, new in group} | known
