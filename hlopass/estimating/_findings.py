"""The known ways to waste memory. A byte that one of them accounts for is not counted again for the next."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from hlopass.analysis import ManualScopes, Shardings, batch_shardings
from hlopass.estimating._attribution import ACTIVATIONS, Attribution, tag_of, tagged_copy
from hlopass.estimating._figures import Finding, LiveBuffer
from hlopass.estimating.dumps import Ledger
from hlopass.ir import Op, Value, has_dtype
from hlopass.manager import run_built_in

_MOST_FINDINGS = 5
# A finding has to cost this share of the peak. Unused donations and gathers count at any size.
_LEAST_SHARE = 0.02
_SOFTMAX_DEPTH = 24


def findings_of(
    ledger: Ledger, attribution: Attribution, buffers: Sequence[LiveBuffer]
) -> tuple[Finding, ...]:
    """Return what wastes memory, costliest first. `buffers` are the ledger's residents, in the same order."""
    search, least = _WasteSearch(ledger, attribution, buffers), _LEAST_SHARE * ledger.device.peak_bytes
    found = filter(None, [search.replicated(), search.scores(), search.padding()])
    large = [finding for finding in found if finding.bytes >= least]
    others = filter(None, [search.unused_donations(), search.gathers_before_kernels()])
    return tuple(sorted([*large, *others], key=lambda finding: -finding.bytes)[:_MOST_FINDINGS])


class _WasteSearch:
    def __init__(self, ledger: Ledger, attribution: Attribution, buffers: Sequence[LiveBuffer]) -> None:
        self._ledger, self._attribution, self._buffers = ledger, attribution, buffers
        self._residents = ledger.device.residents
        self._unexplained = [buffer.bytes for buffer in buffers]
        values = (
            (index, attribution.value(attribution.tags_of(self._residents[index])))
            for index, buffer in enumerate(buffers)
            if buffer.category == ACTIVATIONS
        )
        self._activations = {index: value for index, value in values if value is not None}

    def replicated(self) -> Finding | None:
        if not self._activations or not batch_shardings(self._attribution.module):
            return None
        module = tagged_copy(self._attribution.module)
        run_built_in(module, "normalize-shardings{sharding=shardy}")
        batch = next(iter(batch_shardings(module).values()))
        axes = next(dim.axes for dim in batch.dims if dim.axes)
        shardings, parts = Shardings(module), batch.mesh.size_along(axes)
        names = ", ".join(axis.name for axis in axes)
        twins = {tag_of(op): op for op in module.find() if op.results}

        def is_whole(index: int) -> bool:
            twin = twins.get(self._attribution.tags_of(self._residents[index])[-1])
            if twin is None or ManualScopes.of(module).manual_axes(twin):
                return False
            sharding = shardings[twin.results[min(self._activations[index].index, len(twin.results) - 1)]]
            return not sharding or not {axis for dim in sharding.dims for axis in dim.axes} >= set(axes)

        whole = filter(is_whole, self._activations)
        return self._finding(
            "replicated activations",
            {index: self._unexplained[index] * (parts - 1) // parts for index in whole},
            f"activations are replicated over '{names}', which shards the batch",
            "run the pass shard-activations, or constrain the activations to the batch's sharding",
        )

    def scores(self) -> Finding | None:
        found = filter(None, map(_scores_before, self._attribution.module.find("stablehlo.exponential")))
        sizes = {
            math.prod(scores.shape): scores.shape[-1]
            for scores in found
            if self._attribution.is_between_activations(scores)
        }
        costs = {
            index: self._unexplained[index]
            for index, value in self._activations.items()
            if sizes.get(math.prod(value.shape)) in value.shape
        }
        return self._finding(
            "attention scores",
            costs,
            "attention scores are held in memory, and grow with the square of the length",
            "run the pass raise-attention, or call a flash attention kernel",
        )

    def padding(self) -> Finding | None:
        costs = {
            index: left * (resident.bytes - resident.unpadded_bytes) // max(1, resident.bytes)
            for index, (resident, left) in enumerate(zip(self._residents, self._unexplained))
        }
        return self._finding(
            "padding",
            costs,
            "buffers are padded to the chip's tiles",
            "make the last two dimensions on each chip multiples of 8 and 128",
        )

    def unused_donations(self) -> Finding | None:
        used = set(self._ledger.aliased_arguments)
        costs = {
            index: resident.bytes
            for index, resident in enumerate(self._residents)
            if resident.argument is not None
            and resident.argument not in used
            and self._attribution.arguments[resident.argument].is_donated
        }
        return self._finding(
            "unused donation",
            costs,
            "arguments are donated, and no result reuses them",
            "return a value of the same shape, dtype and sharding",
        )

    def gathers_before_kernels(self) -> Finding | None:
        work = max(self._ledger.work, key=lambda work: work.gathered_bytes, default=None)
        op = self._attribution.op(work.tags) if work and work.gathered_bytes else None
        if work is None or op is None:
            return None
        return Finding(
            "all-gather before a kernel",
            work.gathered_bytes,
            f"an all-gather puts together the operands of {op.attributes.get('kernel_name', 'a kernel')}",
            "call the kernel under shard_map, with the shardings that its operands already have",
            *self._attribution.place(work.tags),
        )

    def _finding(self, kind: str, costs: Mapping[int, int], message: str, remedy: str) -> Finding | None:
        if not any(costs.values()):
            return None
        for index, cost in costs.items():
            self._unexplained[index] -= cost
        worst = self._buffers[max(costs, key=costs.__getitem__)]
        example = f"{message}, such as {worst.name} {worst.shape}"
        return Finding(kind, sum(costs.values()), example, remedy, worst.location, worst.scope)


def _scores_before(exponential: Op) -> Value | None:
    """Return the matmul's result that the exponential is of, if ops of the same size lead back to one."""
    if not has_dtype(exponential.result.type):
        return None
    size, values = math.prod(exponential.result.shape), set(exponential.operands)
    for _ in range(_SOFTMAX_DEPTH):
        ops = [
            value.producer
            for value in values
            if value.producer and has_dtype(value.type) and math.prod(value.shape) == size
        ]
        if dot := next((op for op in ops if op.name == "stablehlo.dot_general"), None):
            return dot.result
        values = {operand for op in ops for operand in op.operands}
    return None
