from __future__ import annotations

from dataclasses import dataclass

from hlopass.analysis import Step
from hlopass.ir import Module, has_dtype, is_tensor
from hlopass.passes.micro_batch import Accumulation
from hlopass.passes.rematerialize._budget import costliest_within
from hlopass.passes.rematerialize._fitting import Room, Sizes, loops_pay
from hlopass.passes.rematerialize._recomputing import Recomputer
from hlopass.pipeline import Context, Pass, Size
from hlopass.rewrite import erase_if_dead


@dataclass(frozen=True)
class Rematerialize(Pass):
    """Recompute each layer of a training step in the backward pass, from the layer's input.

    A barrier keeps XLA from undoing that. Random draws and side effects are never repeated. `budget`, such as
    `2G`, is the memory on each device to spend on saving the costliest values in place of recomputing them.
    With `fit` and no budget, that is what the target or `--memory` has to spare.

    Before:  %h = layer(%x);  ...  %dx = layer_gradient(%h, %dy)
    After:   %h = layer(%x);  ...  %x2, %dy2 = optimization_barrier %x, %dy
             %dx = layer_gradient(layer(%x2), %dy2)
    """

    budget: Size | None = None
    fit: bool = False

    def apply(self, module: Module, context: Context) -> bool:
        def recompute(step: Context) -> bool:
            return rematerialize(
                step, self.budget or 0, memory=step.memory if self.fit and self.budget is None else 0
            )

        return Accumulation.within(context, recompute)


def rematerialize(context: Context, budget: int = 0, fewest: int = 1, *, memory: int = 0) -> bool:
    """Recompute the entry's layers, if it has at least `fewest`. Return whether any was.

    With `memory`, the budget is what the step leaves of that.
    """
    module = context.module
    if (
        not module.entry
        or not module.entry.has_body
        or not all(has_dtype(port.type) for port in module.entry.inputs if is_tensor(port.type))
    ):
        return False
    step = Step.of(module)
    if not step.is_training:
        context.remark(module.main, "recomputed nothing, because it has no backward pass")
        return False
    recomputer = Recomputer(step)
    flow, layers = recomputer.flow, recomputer.candidates
    if len(layers) < fewest:
        is_nested = any(layer.output.region.op != module.main for layer in step.layers)
        reason = "its layers are in a loop or a call" if is_nested else "too few layers save anything"
        context.remark(module.main, f"recomputed nothing, because {reason}")
        return False
    if memory:
        saved = _saved_within(memory, step, recomputer, context)
        if saved is None:
            context.remark(module.main, "recomputed nothing, because all that the backward pass reads fits")
            return False
    else:
        saved = costliest_within(budget, recomputer, Sizes.of(module))[0] if budget else set()
    count = sum(recomputer.recompute(layer, saved) for layer in layers)
    context.remark(
        module.main, f"recomputed {count} of {len(layers)} layers, and saved the results of {len(saved)} ops"
    )
    erase_if_dead(flow.ops[node] for layer in layers for node in sorted(layer.nodes))
    return count > 0


def _saved_within(memory: int, step: Step, recomputer: Recomputer, context: Context) -> set[int] | None:
    """Return the ops whose results fit in what the step leaves of `memory`, or None if all do."""
    room = Room(step, recomputer, memory)
    if not loops_pay(context) and room.read_by_the_backward_pass() + room.prefetched <= room.spare:
        return None
    context.remark(step.module.main, f"has about {max(0, room.spare) / 2**30:.2f} GiB for saved activations")
    saved, left = costliest_within(room.spare, recomputer, Sizes.of(step.module))
    if room.prefetched and left < room.prefetched:
        context.requested_memory = (
            0  # The memory is spent, so the later passes must be as thrifty as they can.
        )
    return saved
