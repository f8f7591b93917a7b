from dataclasses import dataclass

from hlopass.annotations._host_values import HostValues
from hlopass.annotations._transfers import destination, is_transfer, transfers
from hlopass.ir import MemoryKind, Module, Op, Value
from hlopass.ir._effects import is_constraint
from hlopass.pipeline._pass import Pass
from hlopass.sharding._attributes import ShardingReader
from hlopass.sharding._model import Sharding


@dataclass(frozen=True)
class SimplifyTransfers(Pass):
    """Remove the transfers that change nothing, and give the others a sharding where one is known.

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

        def remove_if_idle(transfer: Op) -> bool:
            [source] = transfer.operands
            kind = _stated_kind(source, arguments) if source in maybe_on_host else MemoryKind.DEVICE
            keeps_layout = reader.of_value(transfer.result) in (None, reader.of_value(source))
            if is_idle := kind is destination(transfer) and keeps_layout and not _does_more(transfer):
                transfer.replace_with(source)
            return is_idle

        kept = [transfer for transfer in found if not remove_if_idle(transfer)]
        returned = {port.value: reader.of_port(port) for port in entry.outputs} if entry else {}
        for transfer in kept:
            # Again, because the transfer before this one may have just been given this one's sharding.
            if not remove_if_idle(transfer) and not reader.of_results(transfer):
                sharding = _sharding_for(transfer, reader, returned)
                if sharding is not None and not sharding.is_open:
                    reader.annotate(transfer, sharding)


def _sharding_for(
    transfer: Op, reader: ShardingReader, returned: dict[Value, tuple[Sharding, ...]]
) -> Sharding | None:
    """That of its host side. Otherwise XLA would reshard in host memory, over the hosts' network."""
    if destination(transfer) is not MemoryKind.DEVICE:
        constraints = (user for user in transfer.result.users if is_constraint(user.raw))
        wanted = [*returned.get(transfer.result, ()), *(reader.of_value(op.result) for op in constraints)]
        if wanted:
            return wanted[0]
    return reader.of_value(transfer.operands[0])


def _stated_kind(value: Value, arguments: dict[Value, MemoryKind | None]) -> MemoryKind | None:
    while (op := value.producer) and is_constraint(op.raw):
        [value] = op.operands
    return destination(op) if op and is_transfer(op) else arguments.get(value)


def _does_more(transfer: Op) -> bool:
    return len(transfer.attributes["mhlo.frontend_attributes"]) > 1
