from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.passes.micro_batch import Accumulation
from hlopass.passes.rematerialize import loops_pay, rematerialize
from hlopass.passes.roll_layers._micro_batches import close_with_stacks
from hlopass.passes.roll_layers._rolling import roll_layers
from hlopass.pipeline import Context, Pass


@dataclass(frozen=True)
class RollLayers(Pass):
    """Turn each run of structurally identical layers into one `stablehlo.while`, which compiles faster.

    A layer that differs, a side effect and an offload all stay outside. The weights are stacked inside the
    program; with `stack-arguments`, it takes and returns them stacked instead, and an `Executable` accepts
    either form. With `recompute`, a backward loop computes each layer's activations again, as
    `rematerialize` has it, in place of reading stacks of them. An optimizer's update becomes ops on the
    stacks. With `if-it-pays`, the layers stay as they are for a GPU that has memory to spare or whose weights
    outweigh its activations, and where stacking would copy the arguments.

    Before:  %1 = dot %0, %w0;  %2 = tanh %1;  %3 = dot %2, %w1;  %4 = tanh %3;  ...
    After:   %w = concatenate %w0, %w1, ...
             while %i < 80 { %x = tanh (dot %x, %w[%i]) }
    """

    min_layers: int = 3
    stack_arguments: bool = False
    recompute: bool = True
    if_it_pays: bool = False

    def apply(self, module: Module, context: Context) -> bool:
        if self.min_layers < 2:
            raise module.error("min-layers must be at least 2")
        if not (accumulation := Accumulation.find(context)):
            return self._roll(context, stack_arguments=self.stack_arguments)
        # The body's arguments are stacked before the loop, which is a copy unless the entry's can be.
        with accumulation.context.module.scope():
            self._roll(accumulation.context, stack_arguments=self.stack_arguments or not self.if_it_pays)
        if (stacks := close_with_stacks(accumulation)).layers:
            roll_layers(
                context, self.min_layers, stack_arguments=self.stack_arguments, is_thrifty=True, known=stacks
            )
        return True

    def _roll(self, context: Context, *, stack_arguments: bool) -> bool:
        if self.if_it_pays and not loops_pay(context):
            context.remark(
                context.module.op, "rolled nothing, because a loop would be slower or larger on this target"
            )
            return False
        is_changed = self.recompute and rematerialize(context, fewest=self.min_layers)
        return (
            roll_layers(context, self.min_layers, stack_arguments=stack_arguments, is_thrifty=self.if_it_pays)
            or is_changed
        )
