"""The compiler options that go with the forms which `tune-for-cpu` writes. docs/cpu.md explains them."""

from __future__ import annotations

import math

import jaxlib.version

from hlopass.compiling._settings import DISABLED_PASSES, YNNPACK_FUSIONS, Setting
from hlopass.ir import TUNED_FOR, DotSide, Module, Op, has_dtype, is_static
from hlopass.targets import Target

_FOR_A_CPU: dict[str, Setting] = {
    # YNNPACK's reductions need their operand in memory, and its convolutions lose to XLA's on several cores.
    YNNPACK_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}
# The usual scheduler starts each op as early as it can, so a backward pass's operands wait for it in memory.
_DEPTH_FIRST = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# A float32 sum of up to so many terms may be added up in order. `tune-for-cpu` cuts the longer ones.
_LONGEST_CHAIN = 8192


def is_tuned(module: Module, target: Target) -> bool:
    return bool(target.name == module.attributes.get(TUNED_FOR) == "cpu")


def tuning_options(module: Module, target: Target) -> dict[str, Setting]:
    """Return the options for a module that was tuned for the target, or else those that recomputing needs.

    The first would slow any other module down.
    """
    if target.name != "cpu" or jaxlib.version.__version_info__ < (0, 10, 2):
        return {}
    barriers, is_for_speed = module.find("stablehlo.optimization_barrier"), is_tuned(module, target)
    # A barrier that ties values together orders the ops of a step that recomputes.
    is_ordered = any(len(op.operands) > 1 for op in barriers)
    if not (is_for_speed or is_ordered):
        return {}
    disabled = ["cse_barrier_expander"]  # It removes the barriers before they have had their effect.
    if any(op.parent != module.entry for op in barriers):
        # It makes one kernel of a loop, and aborts on a barrier.
        disabled.append("small-while-loop-hoisting")
    if not is_for_speed:
        return {DISABLED_PASSES: ",".join(disabled)}
    if not any(map(_would_drift, module.find("stablehlo.reduce", "stablehlo.dot_general"))):
        # It keeps a reduction from being fused with what feeds it.
        disabled.append("tree_reduction_rewriter")
    return _FOR_A_CPU | {DISABLED_PASSES: ",".join(disabled)} | ({} if is_ordered else _DEPTH_FIRST)


def _would_drift(op: Op) -> bool:
    """Whether an op has a sum that the pass did not cut, and that is too long to add up in one chain.

    XLA makes a reduction of a product with a vector.
    """
    operand = op.operands[0]
    if not (has_dtype(operand.type) and is_static(operand.type)) or operand.dtype.kind in "biu":
        return False
    if op.name == "stablehlo.reduce":
        summed = op.attributes["dimensions"] if op.find("stablehlo.add", "stablehlo.multiply") else ()
    else:
        sides = DotSide.both(op)
        has_a_vector = any(math.prod(side.value.shape[dim] for dim in side.free) == 1 for side in sides)
        summed = sides[0].summed if has_a_vector else ()
    return math.prod(operand.shape[dim] for dim in summed) > _LONGEST_CHAIN
