"""Which ops do more than compute their results. An op that is not known counts as doing more."""

from __future__ import annotations

from jaxlib.mlir import ir

from hlopass.ir._call_graph import CallGraph
from hlopass.ir._module import Module
from hlopass.ir._op import target_of
from hlopass.ir._references import may_refer_to_functions, referenced_symbols
from hlopass.ir._walk import walk

_PURE_STABLEHLO = """
    abs add after_all all_gather all_reduce all_to_all and atan2 batch_norm_grad batch_norm_inference
    batch_norm_training bitcast_convert broadcast broadcast_in_dim case cbrt ceil cholesky clamp
    collective_broadcast collective_permute compare complex composite concatenate constant convert
    convolution cosine count_leading_zeros create_token divide dot dot_general dynamic_broadcast_in_dim
    dynamic_conv dynamic_gather dynamic_iota dynamic_pad dynamic_reshape dynamic_slice dynamic_update_slice
    einsum exp2 exponential exponential_minus_one fft floor fma gather get_dimension_size get_tuple_element
    if imag iota is_finite log log2 log_plus_one logistic map maximum minimum multiply negate not
    optimization_barrier or pad partition_id popcnt power real real_dynamic_slice reduce reduce_precision
    reduce_scatter reduce_window remainder replica_id reshape return reverse rng_bit_generator
    round_nearest_afz round_nearest_even rsqrt scatter select select_and_scatter set_dimension_size
    shift_left shift_right_arithmetic shift_right_logical sign sine slice sort sqrt subtract tan tanh
    torch_index_select transpose triangular_solve tuple unary_einsum uniform_dequantize uniform_quantize
    while xor
"""
_PURE_SHARDY = (
    "constant manual_computation named_computation propagation_barrier reshard return sharding_constraint"
)
_PURE = frozenset(
    [
        *(f"stablehlo.{name}" for name in _PURE_STABLEHLO.split()),
        *(f"sdy.{name}" for name in _PURE_SHARDY.split()),
        *("func.call", "func.func", "func.return"),
    ]
)


def has_own_effect(op: ir.Operation) -> bool:
    """Whether `op` has an effect, leaving aside its regions and the functions that it calls."""
    name = op.name
    if name == "stablehlo.custom_call":
        return "has_side_effect" in op.attributes and bool(op.attributes["has_side_effect"])
    return name not in _PURE and not name.startswith("chlo.")


def is_constraint(op: ir.Operation) -> bool:
    """Whether `op` is a sharding constraint. One that has no users still constrains its operand."""
    name = op.name
    return name == "sdy.sharding_constraint" or (
        name == "stablehlo.custom_call" and target_of(op) == "Sharding"
    )


class Effects:
    """Answers whether an op has an effect, looking into its regions and callees."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._pure_functions: set[str] | None = None

    def __contains__(self, op: ir.Operation) -> bool:
        return any(map(self._is_or_calls_effect, walk(op) if len(op.regions) else (op,)))

    def _is_or_calls_effect(self, op: ir.Operation) -> bool:
        if has_own_effect(op):
            return True
        return may_refer_to_functions(op) and not all(map(self._is_pure, referenced_symbols(op)))

    def _is_pure(self, symbol: str) -> bool:
        if self._pure_functions is None:
            self._pure_functions = set()
            for function in CallGraph(self._module).bottom_up():
                if function.has_body and function.raw not in self:
                    self._pure_functions.add(function.symbol)
        return symbol in self._pure_functions
