from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hlopass.analysis import Survey
from hlopass.ir import TUNED_FOR, Module, Op
from hlopass.passes.tune_for_cpu import (
    _convolutions,
    _groups,
    _indexing,
    _matmuls,
    _pads,
    _reductions,
    _windows,
)
from hlopass.passes.tune_for_cpu._arrays import Array, share_stored
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_dead_ops, erase_if_dead
from hlopass.transforms import merge_equal_ops


@dataclass(frozen=True)
class TuneForCpu(Pass):
    """Rewrite convolutions, pools, gathers, matmuls and reductions into forms that XLA runs fast on a CPU.

    The transposes around them cancel, and the module is marked, so that hlopass compiles it with the options
    that those forms need. Results change only by rounding. A module for several devices is left as it is,
    since its shardings would not survive. With `strict-library`, matmuls take the one form that is fast
    before jaxlib 0.12. By default the installed jaxlib decides. Run it last: it hides the model from others.

    Before:  %y = convolution %x, %w [b, f, 0, 1]
    After:   %patches = gather %x;  %y = dot_general %patches, %w
    """

    strict_library: bool | None = None

    def apply(self, module: Module, context: Context) -> bool:
        if Survey.of(module).device_count > 1:
            context.remark(module.op, "left this module, because it is for several devices")
            return False
        is_strict = _has_a_strict_library() if self.strict_library is None else self.strict_library
        _replace(module, "gather", _indexing.gather_rows)
        _replace(module, "scatter", _indexing.scatter_rows)
        _replace(module, "convolution", _convolutions.lower_convolution)
        _replace(module, "reduce_window", _windows.unroll_window)
        _replace(module, "add", _pads.join_pads)
        _groups.cancel_transposes(module)
        _replace(module, "maximum", _windows.widen_extreme)
        _replace(module, "minimum", _windows.widen_extreme)
        _groups.flatten_short_rows(module)
        _replace(module, "scatter", _indexing.flatten_scatter)
        # The convolutions have made matmuls, and both make reductions and transposes.
        _replace(module, "dot_general", partial(_matmuls.lower_matmul, is_library_strict=is_strict))
        _replace(module, "reduce", _reductions.stage_reduction)
        _replace(module, "transpose", _groups.store_transpose)
        erase_dead_ops(module)
        merge_equal_ops(module)
        share_stored(module)
        module.attributes[TUNED_FOR] = "cpu"
        return True


def _has_a_strict_library() -> bool:
    from importlib import metadata

    return [*map(int, metadata.version("jaxlib").split(".")[:2])] < [0, 12]


def _replace(module: Module, name: str, rule: Callable[[Op], Array | list[Array] | None]) -> None:
    """Offer each op of a name to a rule, once. The pattern driver would offer it what it builds, too."""
    replaced = []
    for op in module.find(f"stablehlo.{name}"):
        if results := rule(op):
            replaced += [operand.producer for operand in op.operands if operand.producer]
            op.replace_with(*(array.value for array in (results if isinstance(results, list) else [results])))
    erase_if_dead(replaced)
