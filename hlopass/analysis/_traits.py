"""What each op is, whatever its operands are."""

from __future__ import annotations

import enum
import functools

import numpy as np

from hlopass.ir import Op, is_static, rank_of
from hlopass.sharding import is_constraint


class Trait(enum.Flag):
    """`op.name in ops_with(trait)` says whether an op has one. An op that is not known has none."""

    PURE = enum.auto()
    """It does nothing but compute its results, if the same holds of its regions and of what it calls."""
    ELEMENTWISE = enum.auto()
    """Each element of its result comes from the operands' elements at the same place."""
    COMMUTATIVE = enum.auto()
    """Its two operands may be swapped."""
    REARRANGING = enum.auto()
    """It only moves or repeats the elements of its one operand."""
    MATMUL = enum.auto()
    """It sums products of its first two operands."""
    COSTLY = enum.auto()
    """It may take far longer than reading its operands does."""
    SUMMARIZING = enum.auto()
    """It combines many elements into one."""


_POINTWISE = Trait.PURE | Trait.ELEMENTWISE
_PRODUCT = Trait.PURE | Trait.MATMUL | Trait.COSTLY | Trait.SUMMARIZING
_TABLE = {
    (_POINTWISE | Trait.COMMUTATIVE, "stablehlo"): "add and maximum minimum multiply or xor",
    (_POINTWISE, "stablehlo"): """
        abs atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide exp2 exponential
        exponential_minus_one floor fma imag is_finite log log2 log_plus_one logistic negate not popcnt power
        real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left
        shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh
    """,
    (_POINTWISE, "chlo"): """
        acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf is_neg_inf
        is_pos_inf lgamma next_after polygamma sinh square tan zeta
    """,
    (Trait.PURE | Trait.REARRANGING, "stablehlo"): "broadcast_in_dim reshape transpose",
    (_PRODUCT, "stablehlo"): "convolution dot dot_general",
    (_PRODUCT, "chlo"): "ragged_dot",
    (Trait.PURE | Trait.SUMMARIZING, "stablehlo"): "reduce scatter",
    (Trait.COSTLY, "stablehlo"): "custom_call",
    (Trait.PURE | Trait.COSTLY, "stablehlo"): "composite",
    (Trait.PURE | Trait.COSTLY, "sdy"): "manual_computation",
    (Trait.PURE, "stablehlo"): """
        after_all all_gather all_reduce all_to_all batch_norm_grad batch_norm_inference batch_norm_training
        bitcast_convert broadcast case cholesky collective_broadcast collective_permute concatenate constant
        create_token dynamic_broadcast_in_dim dynamic_conv dynamic_gather dynamic_iota dynamic_pad
        dynamic_reshape dynamic_slice dynamic_update_slice einsum fft gather get_dimension_size
        get_tuple_element if iota map optimization_barrier pad partition_id real_dynamic_slice reduce_scatter
        reduce_window replica_id return reverse rng_bit_generator select_and_scatter set_dimension_size slice
        sort torch_index_select triangular_solve tuple unary_einsum uniform_dequantize uniform_quantize while
    """,
    (Trait.PURE, "sdy"): "constant named_computation propagation_barrier reshard return sharding_constraint",
    (Trait.PURE, "func"): "call func return",
}


@functools.cache
def ops_with(trait: Trait) -> frozenset[str]:
    """Return the names of the ops that have the trait, or any of several that are joined by `|`."""
    return frozenset(
        f"{dialect}.{name}"
        for (traits, dialect), names in _TABLE.items()
        if traits & trait
        for name in names.split()
    )


def result_dimensions(op: Op, position: int = 0) -> list[int | None] | None:
    """Return, for each dimension of an operand, the dimension of the op's result that it becomes.

    One that is reduced, or that a reshape drops, becomes None. This needs no `Dimensions`, and so is fast
    between edits. It knows only the ops that neither split nor join a dimension, and is None for the others.
    """
    name, operand = op.name, op.operands[position]
    rank = rank_of(operand.type)
    if name in ops_with(Trait.ELEMENTWISE) or name == "stablehlo.reverse" or is_constraint(op) or not rank:
        return list(range(rank))
    if name == "stablehlo.broadcast_in_dim":
        return list(op.attributes["broadcast_dimensions"])
    if name == "stablehlo.transpose":
        return list(np.argsort(op.attributes["permutation"]).tolist())
    if name == "stablehlo.reduce":
        kept, reduced = iter(range(rank)), op.attributes["dimensions"]
        return [None if dim in reduced else next(kept) for dim in range(rank)]
    if name == "stablehlo.reshape" and is_static(operand.type):
        shape, wide = operand.shape, {dim: size for dim, size in enumerate(op.result.shape) if size != 1}
        if list(wide.values()) == [size for size in shape if size != 1]:
            kept = iter(wide)
            return [None if size == 1 else next(kept) for size in shape]
    return None
