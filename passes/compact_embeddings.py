from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hlopass.analysis import OpIndex, Survey
from hlopass.ir import Module, Op, ScatterDimensions, is_static
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_if_dead
from hlopass.sharding import has_sharding

if TYPE_CHECKING:
    from jax import Array
    from numpy.typing import DTypeLike

# The table must have so many times as many rows as there are tokens.
_LEAST_SPARSITY = 4


@dataclass(frozen=True)
class CompactEmbeddings(Pass):
    """Add up an embedding's gradient in one row for each token, and not in a whole table of zeros.

    The table's gradient is then a gather from those rows, which the compiler fuses into what reads it, or
    writes once in the weight's own dtype. The sums are the same. A module for several devices is left as it
    is, since the partitioner has its own way with the scatter.

    Before:  %dw = scatter %zeros[50000], %ids, %dy[1024]
    After:   %rows = scatter %zeros[1025], %slots[%ids], %dy;  %dw = gather %rows, %slots[50000]
    """

    def apply(self, module: Module, context: Context) -> bool:
        scatters = list(filter(_fills_a_sparse_table, OpIndex.of(module).find("stablehlo.scatter")))
        if not scatters or Survey.of(module).device_count > 1:
            return False
        from hlopass.jax import emit

        for scatter in scatters:
            (zeros, ids, updates), [reader, *others] = scatter.operands, scatter.result.users
            last = reader if reader.name == "stablehlo.convert" and not others else scatter
            with scatter.building():
                gradient = emit(_table_gradient, ids, updates, zeros.shape, last.result.dtype)
            context.remark(scatter, "added up this gradient without a table of zeros")
            last.result.replace_uses_with(gradient)
            erase_if_dead([last])
        return True


def _fills_a_sparse_table(op: Op) -> bool:
    """Whether a scatter adds a few whole rows to a matrix of zeros."""
    if len(op.results) > 1 or not op.is_used or has_sharding(op) or not all(map(is_static, op.operand_types)):
        return False
    (table, ids, updates), [body] = op.operands, op.regions
    last, adding = len(updates.shape) - 1, body.returned[0].produced_by("stablehlo.add")
    is_sum = adding and {*adding.operands} == {*body.arguments}
    if not is_sum or {table.dtype, updates.dtype} != {op.result.dtype}:
        return False
    if len(table.shape) != 2 or op.dimensions != ScatterDimensions((last,), (0,), (), (), (0,), last):
        return False
    is_sparse = 0 < _LEAST_SPARSITY * math.prod(ids.shape) <= table.shape[0] and ids.dtype == np.int32
    if not is_sparse or updates.shape[-1] != table.shape[1]:
        return False
    filling = table.constant
    return filling is not None and not filling.any()


def _table_gradient(ids: Array, updates: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    """Return a table's gradient, as a gather from the sums of one slot for each token.

    A row's *slot* is the first token that names it. All other rows share a last slot, of zeros.
    """
    import jax.numpy as jnp

    ids, tokens = ids.reshape(-1), ids.size
    ids = jnp.where(ids < 0, shape[0], ids)  # A scatter drops them, where NumPy would count from the end.
    slots = jnp.full(shape[0], tokens, np.int32).at[ids].min(jnp.arange(tokens, dtype=np.int32), mode="drop")
    owners = slots.at[ids].get(mode="fill", fill_value=tokens + 1)
    zeros = jnp.zeros((tokens + 1, shape[1]), updates.dtype)
    rows = zeros.at[owners].add(updates.reshape(tokens, -1), mode="drop")
    return rows.astype(dtype).at[slots].get(mode="promise_in_bounds")
