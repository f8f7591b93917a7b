from dataclasses import dataclass

from hlopass.annotations._host_values import HostValues
from hlopass.annotations._transfers import destination, is_transfer, transfers
from hlopass.ir import MemoryKind, Module, Op, Value
from hlopass.ir._effects import is_constraint
from hlopass.pipeline._pass import Pass
from hlopass.sharding._attributes import ShardingReader


@dataclass(frozen=True)
class SimplifyTransfers(Pass):
    """Remove the transfers that change nothing, and give the others their operand's sharding.

    A round trip through the host stays: that is an offload. A device result that is computed from host memory
    without a transfer is an error, as it is to the TPU compiler.

    Before:  %a = stablehlo.tanh %x
             %b = stablehlo.custom_call @annotate_device_placement(%a) {... _xla_buffer_placement = "device"}
    After:   %a = stablehlo.tanh %x
    """

    def run(self, module: Module) -> None:
        found = transfers(module)
        if not found and not any(
            port.memory_kind for function in module.functions for port in function.ports
        ):
            return
        host_values = HostValues(module)
        host_values.check_results()
        maybe_on_host, reader = host_values.possible(), ShardingReader(module)
        entry = module._entry()
        arguments = {port.value: port.memory_kind for port in entry.inputs} if entry else {}
        for transfer in found:
            [source] = transfer.operands
            kind = _stated_kind(source, arguments) if source in maybe_on_host else MemoryKind.DEVICE
            before, after = reader.of_value(source), reader.of_value(transfer.result)
            if kind is destination(transfer) and after in (None, before) and not _does_more(transfer):
                transfer.replace_with(source)
            elif after is None and before is not None and not before.is_open:
                reader.annotate(transfer, before)


def _stated_kind(value: Value, arguments: dict[Value, MemoryKind | None]) -> MemoryKind | None:
    while (op := value.producer) and is_constraint(op.raw):
        [value] = op.operands
    return destination(op) if op and is_transfer(op) else arguments.get(value)


def _does_more(transfer: Op) -> bool:
    return len(transfer.attributes["mhlo.frontend_attributes"]) > 1
