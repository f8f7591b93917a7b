from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hlopass.analysis import ManualScopes, OpIndex, batch_shardings
from hlopass.composites import Attention, EmptyRows
from hlopass.ir import Module, Op
from hlopass.passes.lower_attention._kernels import KernelName, choose
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_if_dead, erase_unused_functions, replace_op
from hlopass.sharding import Mesh
from hlopass.transforms import splice_kernels

# Saved modules may hold these, which are attentions with terms and without the flags for padding.
_BIASED_NAMES = ("hlopass.biased_attention", "hlopass.biased_attention_backward")


@dataclass(frozen=True)
class LowerAttention(Pass):
    """Replace each `hlopass.attention` composite, and its backward one, with the target's kernel.

    On a TPU that is Pallas splash attention. On a GPU it is cuDNN's, also for padded and packed batches. A
    CPU, and what those two cannot do, gets plain ops on `blocks` of the scores, so that these are never
    whole. `kernel` names the one to use, and `splash` is then interpreted on a CPU. `block` overrides the
    chip's block size for splash attention. A kernel of your own, as in
    `--bind hlopass.attention=kernels.py:attend`, gets each attention that has no terms.

    Before:  %o, %lse = stablehlo.composite "hlopass.attention" %q, %k, %v, %real_queries, %real_keys
    After:   %o, %lse = sdy.manual_computation(%q, %k, %v, ...) { custom_call @tpu_custom_call ... }
    """

    kernel: KernelName | None = None
    block: Literal[512, 1024, 2048] | None = None

    def apply(self, module: Module, context: Context) -> bool:
        bound = {name: context.kernels[name] for name in Attention.names if name in context.kernels}
        found = OpIndex.of(module).find("stablehlo.composite")
        found = [_upgraded(op) if op.target in _BIASED_NAMES else op for op in found]
        sites = [op for op in found if op.target in Attention.names]
        if own := [op for op in sites if op.target not in bound or Attention.of(op).terms]:
            self._lower(own, module, context)
        if bound:
            splice_kernels(module, bound, context.requested_mesh)
        if sites:
            erase_unused_functions(module)
        return bool(own or bound)

    def _lower(self, sites: Sequence[Op], module: Module, context: Context) -> None:
        from hlopass.jax import emit
        from hlopass.passes.lower_attention._shard_map import spread

        scopes, mesh = ManualScopes.of(module), context.mesh
        batches = batch_shardings(module).values() if module.entry and mesh else ()
        batch_axes = [axis.name for sharding in batches for axis in sharding.dims[0].axes]
        unread = list[Op]()
        for site in sites:
            attention, (row, reason) = Attention.of(site), choose(site, context, self.kernel)
            report = context.warn if reason and self.kernel else context.remark
            report(site, f"took the kernel {row.name}" + (f", since {reason}" if reason else ""))
            heads = site.operands[0].shape[:-2]
            axes = None if mesh is None or scopes.manual_axes(site) else _splits(heads, mesh, batch_axes)
            kernel = row.build(attention, context, self.block)
            with site.building():
                results = emit(spread, kernel, attention, axes, *site.operands)
            unread += filter(None, (value.producer for value in replace_op(site, results)))
        erase_if_dead(unread)


def _splits(sizes: Sequence[int], mesh: Mesh, batch_axes: Sequence[str]) -> list[tuple[str, int]]:
    """Pair each axis of the mesh with the first of these dimensions that it divides, if any.

    The batch's own axes start from the first dimension. The others start from the heads, which come next.
    """
    left, dims, splits = list(sizes), list(range(len(sizes))), []
    for name in dict.fromkeys([*(name for name in batch_axes if name in mesh.shape), *mesh.shape]):
        order = dims if name in batch_axes else dims[1:] + dims[:1]
        if (dim := next((dim for dim in order if left[dim] % mesh.shape[name] == 0), None)) is not None:
            left[dim] //= mesh.shape[name]
            splits.append((name, dim))
    return splits


def _upgraded(biased: Op) -> Op:
    """Replace a `hlopass.biased_attention` of a saved module, or its backward one, by today's composite."""
    q, k, v, *rest = biased.operands
    real = [biased.insert_constant(np.ones((*k.shape[:-2], side.shape[-2]), bool)) for side in (q, k)]
    given = dict(biased.attributes["composite_attributes"])
    given["empty_rows"] = str(EmptyRows.ZERO if given.pop("is_safe", False) else EmptyRows.IMPOSSIBLE)
    attributes = {
        "name": Attention.names[_BIASED_NAMES.index(str(biased.target))],
        "composite_attributes": given,
        "decomposition": biased.attributes.raw("decomposition"),  # It is lowered at once, and so never read.
    }
    op = biased.insert_before("stablehlo.composite", [q, k, v, *real, *rest], biased.result_types, attributes)
    biased.replace_with(*op.results)
    return op
