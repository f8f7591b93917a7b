"""Each jaxlib's known miscompiles and crashes, and the way round each. docs/xla-faults.md shows the table.

A remedy is a rewrite that keeps the module's meaning, or compiler options. A fault with neither is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jaxlib.version

from hlopass.analysis import Survey
from hlopass.compat import ynnpack
from hlopass.compiling import (
    _index_faults,
    _loop_faults,
    _matmul_faults,
    _partial_sum_faults,
    _partitioner_faults,
    _window_faults,
)
from hlopass.compiling._settings import DISABLED_PASSES, MATMULS_ONLY, YNNPACK_FUSIONS, Setting, options_over
from hlopass.compiling._tuning import tuning_options
from hlopass.ir import Module, Op, Port
from hlopass.targets import PLATFORMS, Target

Version = tuple[int, ...]


class Fault(NamedTuple):
    name: str
    """An executable's report lists it, so it never changes."""
    effect: str
    remedy: str
    find: Callable[[Survey], Sequence[Op | Port]]
    """It returns the places where a module may meet the fault."""
    rewrite: Callable[[Any], None] | None = None
    """It takes those places."""
    options: Mapping[str, Setting] = {}
    since: Version = ()
    fixed_in: Version | None = None
    platforms: Sequence[str] = tuple(PLATFORMS)
    reports: Sequence[str] = ()

    def affects(self, target: Target) -> bool:
        version = jaxlib.version.__version_info__
        is_fixed = self.fixed_in is not None and version >= self.fixed_in
        return target.platform in self.platforms and version >= self.since and not is_fixed


FAULTS = (
    Fault(
        "ynnpack-reductions",
        "a sum after a matrix-vector product is wrong, and a sum of rank 7 or more crashes",
        "YNNPACK gets only matmuls and convolutions",
        lambda survey: [survey.module.op],  # XLA makes reductions of other ops too.
        options={YNNPACK_FUSIONS: MATMULS_ONLY},
        since=ynnpack.FAULTY_SINCE,
        fixed_in=ynnpack.FIXED_IN,
        platforms=["cpu"],
        reports=["jax-ml/jax#39103", "jax-ml/jax#39257", "jax-ml/jax#40412"],
    ),
    Fault(
        "associative-scans",
        "a `chlo.scan`, which is how JAX writes a cumsum for a GPU, aborts the compiler",
        "a cumsum becomes a `reduce_window`, and any other scan a loop",
        _loop_faults.associative_scans,
        _loop_faults.spell_out_scans,
        since=(0, 8),
        platforms=["cpu"],
    ),
    Fault(
        "looped-ffts",
        "a small FFT in a loop aborts the compiler",
        "small loops are compiled as large ones are",
        _loop_faults.ffts_beside_loops,
        options={DISABLED_PASSES: "small-while-loop-hoisting"},
        fixed_in=(0, 10, 2),
        platforms=["cpu"],
        reports=["jax-ml/jax#31446"],
    ),
    Fault(
        "scaled-epilogue",
        "a constant factor after a matmul's bias or activation is applied before it",
        "the factor goes through a barrier",
        _matmul_faults.factors_after_epilogues,
        _matmul_faults.hide_factors,
        since=(0, 8),
        fixed_in=(0, 11, 2),
        platforms=["cuda"],
        reports=["jax-ml/jax#39336"],
    ),
    Fault(
        "odd-indices",
        "a narrow index, or a huge unsigned constant, goes to the wrong element or aborts the partitioner",
        "it becomes a signed one of 32 bits or more",
        _index_faults.odd_indices,
        _index_faults.make_indices_signed,
        fixed_in=(0, 12, 2),
        reports=["openxla/xla#48717", "openxla/xla#48718"],
    ),
    Fault(
        "unclamped-starts",
        "a dynamic slice or update that starts out of range is wrong if it is sharded or nested",
        "the start is clamped first, unless it is proved to be in range",
        _index_faults.unclamped_slices,
        _index_faults.clamp_starts,
        reports=["openxla/xla#49118", "openxla/xla#49120", "openxla/xla#49121", "openxla/xla#49122"],
    ),
    Fault(
        "self-updates",
        "an update in place that reads its own operand, beside a reshape, reads what it has just written",
        "it updates a copy",
        _index_faults.reshaped_self_updates,
        _index_faults.update_copies,
        fixed_in=(0, 12, 2),
        platforms=["cpu"],
        reports=["openxla/xla#49176"],
    ),
    Fault(
        "update-fusions",
        "a sharded dynamic update with a clamped start can crash the code generator",
        "the older code generator is used",
        _index_faults.sharded_updates,
        options={"xla_cpu_use_fusion_emitters": False},
        fixed_in=(0, 10, 2),
        platforms=["cpu"],
    ),
    Fault(
        "cropping-pads",
        "the partitioner confuses two crops of one value by pads with negative edges",
        "they become slices",
        _partitioner_faults.cropping_pads,
        _partitioner_faults.slice_in_place_of_cropping,
        reports=["jax-ml/jax#39301"],
    ),
    Fault(
        "strided-single-elements",
        "the partitioner fails on a slice that takes one element with a stride",
        "the stride is dropped",
        _partitioner_faults.strided_single_elements,
        _partitioner_faults.drop_strides,
        since=(0, 8),
    ),
    Fault(
        "uneven-reshapes",
        "a reshape from or to an unevenly sharded dimension loses elements",
        "it is made whole along the dimensions that change",
        _partitioner_faults.maybe_uneven_reshapes,
        _partitioner_faults.reshape_whole,
        fixed_in=(0, 10, 2),
    ),
    Fault(
        "uneven-scatters",
        "a scatter whose updates are unevenly sharded also applies the padding",
        "they are padded with updates that are out of range",
        _partitioner_faults.maybe_uneven_scatters,
        _partitioner_faults.pad_updates,
        fixed_in=(0, 12, 2),
    ),
    Fault(
        "uneven-scatter-batches",
        "a scatter whose batch is unevenly sharded aborts the partitioner, unless its indices are int32",
        "they are converted",
        _partitioner_faults.maybe_uneven_odd_batches,
        _partitioner_faults.make_uneven_indices_int32,
        fixed_in=(0, 12, 2),
    ),
    Fault(
        "overlapping-pools",
        "a max pool's gradient is wrong if it is sharded along windows of two strides or more",
        "it is computed whole along those dimensions",
        partial(_window_faults.ops_at, _window_faults.overlaps_in_a_selection),
        partial(_window_faults.keep_whole, _window_faults.overlaps_in_a_selection),
        fixed_in=(0, 12, 2),
    ),
    Fault(
        "late-convolutions",
        "a convolution can read past its input if its padding is negative at the start",
        "the input is padded first",
        _window_faults.convolutions_that_start_late,
        _window_faults.pad_before_convolving,
        fixed_in=(0, 12, 2),
        platforms=["cpu"],
    ),
    Fault(
        "cropped-windows",
        "a convolution or a pool is wrong, or aborts, if it is sharded where its padding is negative",
        "it is computed whole along those dimensions",
        partial(_window_faults.ops_at, _window_faults.crops),
        partial(_window_faults.keep_whole, _window_faults.crops),
    ),
    Fault(
        "short-convolutions",
        "a convolution is wrong if it is sharded along a stride, with at most one result for each tile",
        "it is computed whole along those dimensions",
        partial(_window_faults.ops_at, _window_faults.strides_to_few_results),
        partial(_window_faults.keep_whole, _window_faults.strides_to_few_results),
        fixed_in=(0, 12, 2),
    ),
    Fault(
        "thin-convolutions",
        "a dilated convolution can abort the partitioner if each tile has at most one element of its input",
        "it is computed whole along those dimensions",
        partial(_window_faults.ops_at, _window_faults.convolves_few_elements),
        partial(_window_faults.keep_whole, _window_faults.convolves_few_elements),
    ),
    Fault(
        "split-ffts",
        "a sharded FFT can abort the partitioner, unless the square of the device count divides its length",
        "it is computed whole along those dimensions",
        partial(_window_faults.ops_at, _window_faults.transforms_an_odd_length),
        partial(_window_faults.keep_whole, _window_faults.transforms_an_odd_length),
    ),
    Fault(
        "half-deferred-sums",
        "a sum that is unreduced over some mesh axes is never made over the others",
        "its operands are gathered over the others",
        partial(_partial_sum_faults.half_deferred_sums, only_if_split=False),
        _partial_sum_faults.gather_before_summing,
        fixed_in=(0, 10, 2),
    ),
    Fault(
        "split-deferred-sums",
        "a sum that is unreduced over some mesh axes is wrong if another that it sums over splits its result",
        "its operands are gathered over the others",
        partial(_partial_sum_faults.half_deferred_sums, only_if_split=True),
        _partial_sum_faults.gather_before_summing,
        since=(0, 10, 2),
        fixed_in=(0, 12, 2),
        reports=["openxla/xla#42481"],
    ),
    Fault(
        "visible-partial-sums",
        "an unreduced value at the edge of the program or of a manual region aborts the compiler",
        "jax 0.12.1 can compile it",
        _partial_sum_faults.visible_partial_sums,
        since=(0, 12, 2),
    ),
    Fault(
        "partial-sums",
        "any other unreduced value aborts the compiler",
        "its sum is made at once",
        _partial_sum_faults.partial_sums,
        _partial_sum_faults.sum_at_once,
        since=(0, 12, 2),
    ),
    Fault(
        "hoisted-all-reduce",
        "a sharded scatter that accumulates in a loop loses updates",
        "all-reduces stay in their loops",
        _partitioner_faults.accumulating_scatters,
        options={DISABLED_PASSES: "while-loop-all-reduce-code-motion"},
        since=(0, 9),
        fixed_in=(0, 12, 2),
        platforms=["cuda", "tpu"],
        reports=["openxla/xla#49143"],
    ),
    Fault(
        "gloo-reduce-scatter",
        "a large reduce-scatter is sometimes wrong under `jax.distributed`",
        "it becomes an all-to-all and a sum",
        _partitioner_faults.reduce_scatters_in_a_job,
        _partitioner_faults.exchange_and_reduce,
        fixed_in=(0, 12, 2),
        platforms=["cpu"],
        reports=["jax-ml/jax#40830"],
    ),
)


def faults_in(survey: Survey, target: Target) -> list[Fault]:
    """Return the faults that the module may meet. Raise at the first one that has no way round it."""
    met = []
    for fault in FAULTS:
        if fault.affects(target) and (places := fault.find(survey)):
            if not fault.rewrite and not fault.options:
                version = jaxlib.version.__version__
                raise places[0].error(f"with jaxlib {version}, {fault.effect}", fault.remedy)
            met.append(fault)
    return met


def rewrite_around(faults: Iterable[Fault], module: Module) -> None:
    for fault in faults:
        if fault.rewrite and (places := fault.find(Survey.of(module))):
            fault.rewrite(places)


def options_around(
    faults: Iterable[Fault], module: Module, target: Target, options: Mapping[str, Setting]
) -> dict[str, Setting]:
    """Return what to set over the user's `options`: the faults' remedies, and what a tuned module needs."""
    return options_over(options, [*(fault.options for fault in faults), tuning_options(module, target)])


def avoid_faults(module: Module, target: Target, options: Mapping[str, Setting]) -> dict[str, Setting]:
    """Rewrite, in place, a module that JAX is about to compile, and return all the options for that."""
    module._spell_out_resources()  # A kernel from a file may have brought some.
    faults = faults_in(Survey.of(module), target)
    rewrite_around(faults, module)
    return {**options, **options_around(faults, module, target, options)}
