from dataclasses import dataclass

from hlopass.analysis import OpIndex
from hlopass.ir import MemoryKind, Module, is_transfer, transfer_destination
from hlopass.pipeline import Context, Pass, Requires

__all__ = ["NormalizeMemoryKinds", "respell_memory_kinds"]


@dataclass(frozen=True)
class NormalizeMemoryKinds(Pass):
    """Write each memory kind in one spelling, and omit the default on arguments and results.

    `default-memory-kind` is the kind that the module's producer meant as `device`.

    Before:  (%x: tensor<8xf32> {mhlo.memory_kind = "tpu_hbm"},
              %y: tensor<8xf32> {mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}})
    After:   (%x: tensor<8xf32>, %y: tensor<8xf32> {mhlo.memory_kind = "pinned_host"})
    """

    default_memory_kind: MemoryKind | None = None

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        default = self.default_memory_kind or context.default_memory_kind
        return respell_memory_kinds(module, MemoryKind.parse(default))


def respell_memory_kinds(module: Module, default: MemoryKind = MemoryKind.DEVICE) -> bool:
    """Write every kind in its one spelling, reading `default` as `device`. Return whether there were any."""
    transfers, is_changed = list(filter(is_transfer, OpIndex.of(module).find("stablehlo.custom_call"))), False
    for function in module.functions:
        with function.batch():
            for port in function.ports:
                if (kind := port.memory_kind) is not None:
                    port.memory_kind = None if kind in (default, MemoryKind.DEVICE) else kind
                    is_changed = True
    for transfer in transfers:
        kind = transfer_destination(transfer)
        transfer.attributes.update_frontend(
            {"_xla_buffer_placement": "device" if kind is default else kind.value}
        )
        transfer.attributes.update(has_side_effect=True, backend_config="")
        transfer.attributes.discard("api_version")
    return is_changed or bool(transfers)
