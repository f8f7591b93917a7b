from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.passes.offload._transfers import keep_on_host
from hlopass.passes.offload._waits import Wait, WaitKind, find_waits
from hlopass.pipeline import Context, Pass, Requires


@dataclass(frozen=True)
class Offload(Pass):
    """Keep values in the host's memory while they wait, and bring each to the device just before its use.

    `state`, `gradients`, `activations` and `weights` each give the share of those bytes that goes to
    `pinned_host`, from 0 to 1. Arguments and results change their memory kind, unless `ports=false` leaves
    them all on the device. Barriers keep XLA from fetching early or sending late, and an update that need not
    wait moves into the backward pass. Results do not change.

    Before:  (%m) { ...  %new = update(%m, %g);  return %new }
    After:   (%m {pinned_host}) { ...  %m2, %g2 = optimization_barrier %m, %g
                                  %new = update(to_device(%m2), %g2);  return to_host(%new) }
    """

    state: float = 1
    gradients: float = 1
    activations: float = 1
    weights: float = 0
    ports: bool = True

    requires = Requires.SHARDY | Requires.STATIC_SHAPES | Requires.INLINED
    keeps_signature_if = ("ports", False)

    def __post_init__(self) -> None:
        for kind in WaitKind:
            if not 0 <= getattr(self, kind) <= 1:
                raise ValueError(f"{kind} must be a share from 0 to 1")

    def apply(self, module: Module, context: Context) -> bool:
        if not module.entry or not module.entry.has_body:
            return False
        waits = [wait for wait in find_waits(module) if self.ports or not wait.ports]
        chosen: list[Wait] = []
        for kind in WaitKind:
            if taken := _share_of([wait for wait in waits if wait.kind is kind], getattr(self, kind)):
                size = sum(wait.bytes for wait in taken) / 2**30
                context.remark(module.main, f"offloaded {kind}: {len(taken)} values, {size:.2f} GiB in all")
                chosen += taken
        if not chosen:
            context.remark(module.main, "offloaded nothing, because no such value waits")
            return False
        keep_on_host(module, chosen)
        return True


def _share_of(waits: Sequence[Wait], share: float) -> list[Wait]:
    """Return waits that have at least this share of the bytes.

    The largest stay on the device, since they would take the most room whenever they came back. Of equal
    ones the latest stay, which wait the least.
    """
    staying, taken = (1 - share) * sum(wait.bytes for wait in waits), set[int]()
    for index in sorted(range(len(waits)), key=lambda index: (waits[index].bytes, index), reverse=True):
        if waits[index].bytes <= staying:
            staying -= waits[index].bytes
        else:
            taken.add(index)
    return [waits[index] for index in sorted(taken)]
