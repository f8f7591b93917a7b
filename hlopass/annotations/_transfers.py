"""`@annotate_device_placement`, the custom call that moves a value to a kind of memory."""

from __future__ import annotations

from hlopass._errors import HlopassError
from hlopass.ir import MemoryKind, Module, Op
from hlopass.ir._attributes import entries_of
from hlopass.ir._port import FRONTEND_ATTRIBUTES, PLACEMENT

TRANSFER_TARGET = "annotate_device_placement"


def transfers(module: Module) -> list[Op]:
    return module.find("stablehlo.custom_call", target=TRANSFER_TARGET)


def is_transfer(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and op.target == TRANSFER_TARGET


def destination(transfer: Op) -> MemoryKind:
    placement = transfer.attributes.get(FRONTEND_ATTRIBUTES, {}).get(PLACEMENT)
    if placement is None or len(transfer.raw.operands) != 1 or len(transfer.raw.results) != 1:
        raise transfer.error(f"@{TRANSFER_TARGET} needs one operand, one result and a {PLACEMENT}")
    try:
        return MemoryKind.parse(placement)
    except HlopassError as error:
        raise transfer.error(error.message) from None


def respell_memory_kinds(module: Module, default: MemoryKind) -> None:
    """Write every kind in its one spelling, reading `default` as `device`."""
    for function in module.functions:
        with function.batch():
            for port in function.ports:
                if (kind := port.memory_kind) is not None:
                    port.memory_kind = None if kind in (default, MemoryKind.DEVICE) else kind
    for transfer in transfers(module):
        kind = destination(transfer)
        attributes = transfer.attributes
        frontend = entries_of(attributes.raw(FRONTEND_ATTRIBUTES))
        attributes[FRONTEND_ATTRIBUTES] = {**frontend, PLACEMENT: "device" if kind is default else kind.value}
        attributes.update(has_side_effect=True, backend_config="")
        attributes.discard("api_version")


def default_kind_hint(module: Module) -> str | None:
    """Advice for a module whose producer seems to have called its default memory `unpinned_host`."""
    kinds = {port.memory_kind for port in module.main.ports}
    if MemoryKind.UNPINNED_HOST in kinds and MemoryKind.DEVICE not in kinds:
        return (
            "older JAX on a CPU writes unpinned_host where it means the default memory; "
            "if this module comes from there, pass --default-memory-kind unpinned_host"
        )
    return None
