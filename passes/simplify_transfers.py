from collections.abc import Mapping
from dataclasses import dataclass

from hlopass.analysis import HostValues, OpIndex
from hlopass.ir import MemoryKind, Module, Op, Value, is_transfer, transfer_destination
from hlopass.pipeline import Context, Pass, Requires
from hlopass.sharding import Sharding, is_constraint, set_shardings, sharding_of, shardings_of


@dataclass(frozen=True)
class SimplifyTransfers(Pass):
    """Remove the transfers that change nothing, and give the others a sharding where one is known.

    A round trip through the host stays: that is an offload. A device result that is computed from host memory
    without a transfer is an error, as it is to the TPU compiler, unless the target is `cpu`.

    Before:  %a = stablehlo.tanh %x
             %b = stablehlo.custom_call @annotate_device_placement(%a) {... _xla_buffer_placement = "device"}
    After:   %a = stablehlo.tanh %x
    """

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        transfers = list(filter(is_transfer, OpIndex.of(module).find("stablehlo.custom_call")))
        if not transfers and not any(
            port.memory_kind for function in module.functions for port in function.ports
        ):
            return False
        host_values, entry = HostValues.of(module), module.entry
        if context.platform != "cpu":  # There all memory is the same, and JAX writes no transfer.
            host_values.check_results()
        maybe_on_host = host_values.possible()
        arguments = {port.value: port.memory_kind for port in entry.inputs} if entry else {}

        def remove_if_idle(transfer: Op) -> bool:
            [source] = transfer.operands
            kind = _stated_kind(source, arguments) if source in maybe_on_host else MemoryKind.DEVICE
            keeps_layout = sharding_of(transfer.result) in (None, sharding_of(source))
            does_more = len(transfer.attributes.frontend) > 1
            if is_idle := kind is transfer_destination(transfer) and keeps_layout and not does_more:
                transfer.replace_with(source)
            return is_idle

        kept = [transfer for transfer in transfers if not remove_if_idle(transfer)]
        returned = {port.value: shardings_of(port) for port in entry.outputs} if entry else {}
        for transfer in kept:
            # It is tried again, because the transfer before it may have just been given its sharding.
            if not remove_if_idle(transfer) and not shardings_of(transfer):
                sharding = _sharding_for(transfer, returned)
                if sharding is not None and not sharding.is_open:
                    set_shardings(transfer, [sharding])
        return bool(transfers)


def _sharding_for(transfer: Op, returned: Mapping[Value, tuple[Sharding, ...]]) -> Sharding | None:
    """Return the sharding of the transfer's host side.

    With any other, XLA would reshard over the hosts' network.
    """
    if transfer_destination(transfer) is not MemoryKind.DEVICE:
        constraints = filter(is_constraint, transfer.result.users)
        if wanted := [*returned.get(transfer.result, ()), *(sharding_of(op.result) for op in constraints)]:
            return wanted[0]
    return sharding_of(transfer.operands[0])


def _stated_kind(value: Value, arguments: Mapping[Value, MemoryKind | None]) -> MemoryKind | None:
    while (op := value.producer) and is_constraint(op):
        [value] = op.operands
    return transfer_destination(op) if op and is_transfer(op) else arguments.get(value)
