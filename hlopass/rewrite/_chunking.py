"""Runs ops on one chunk of a dimension at a time, so that the values between them never exist whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlopass.analysis import Dimension, Dimensions, Effects, Treatment
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Op, Value, clone_ops, with_shape
from hlopass.rewrite._ordering import in_order, restore_order

# These attributes list a size for each dimension of the first operand.
_SIZES = ("limit_indices", "slice_sizes")


def in_chunks(ops: Iterable[Op], dimension: Dimension, count: int) -> Op:
    """Replace ops of one region with a loop over `count` chunks of a dimension, and return the loop.

    Ops that do not have the dimension stay outside. A result that has it is put together again, and a sum
    over it is added up in float32 or wider. What else mixes its positions is an error, before any edit.
    """
    given = in_order(ops)
    if not given or any(op.region != given[0].region for op in given):
        raise ValueError("in_chunks takes ops of one region, and at least one")
    if count < 1 or dimension.size % count:
        raise given[0].error(f"a dimension of {dimension.size} cannot be cut into {count} equal chunks")
    chunking = _Chunking(given, dimension, count)
    loop = chunking.insert_loop()
    for op in reversed(chunking.ops):
        op.erase()
    restore_order(loop.region)
    return loop


class _Chunking:
    def __init__(self, given: Sequence[Op], dimension: Dimension, count: int) -> None:
        self._dimensions, self._dimension, self._count = Dimensions.of(given[0].module), dimension, count
        treatments = {op: self._treatment(op) for op in given}
        self.ops = [op for op in given if treatments[op] is not Treatment.ABSENT]
        if not self.ops:
            raise given[0].error("none of the ops has the dimension that is to be cut into chunks")
        self._sums = {op.result for op in self.ops if treatments[op] is Treatment.REDUCED}
        chosen, region = set(self.ops), given[0].region
        self._outputs = [
            value
            for op in self.ops
            for value in op.results
            if not chosen.issuperset(map(region.op_around, value.users))
        ]
        self._require_no_way_back(chosen)

    def _treatment(self, op: Op) -> Treatment:
        if op.name == "stablehlo.constant" or op.name == "stablehlo.iota":
            counted = [op.attributes.get("iota_dimension")]
            places = self._dimensions.places(self._dimension, op.result)
            is_alike = op.name == "stablehlo.iota" and len(places) == 1 and places != counted
            return Treatment.KEPT if is_alike else Treatment.ABSENT
        found = self._dimensions.treatment(op, self._dimension)
        if found is Treatment.ABSENT:
            return found
        if found is Treatment.MIXED or op.captures or op in Effects.of(op.module):
            notes = ["the pass 'inline' opens calls"] * (op.name == "func.call")
            raise op.error(f"this '{op.name}' cannot run in chunks: it may need the whole dimension", *notes)
        if found is Treatment.REDUCED and not _is_sum(op):
            raise op.error(f"this '{op.name}' cannot run in chunks: it combines them, and not by adding")
        return found

    def _require_no_way_back(self, chosen: set[Op]) -> None:
        """The loop's results exist only once it has ended."""
        late = set(self._sums)
        for op in self.ops[0].region.ops:
            if op not in chosen and any(each in late or each.producer in chosen for each in op.reads):
                late.update(op.results)
            elif op in chosen and not late.isdisjoint(op.operands):
                raise op.error(
                    f"this '{op.name}' cannot run in chunks: it reads what only the last one gives"
                )

    def insert_loop(self) -> Op:
        last = self.ops[-1]
        starts = [last.insert_constant(np.int32(0)), *(self._start(each, last) for each in self._outputs)]
        types = [each.type for each in starts]
        loop = last.insert_before("stablehlo.while", starts, types, regions=2)
        condition, body = loop.regions
        index, *_ = condition.create_body(types)
        with condition.terminator.building():
            limit = condition.terminator.insert_constant(np.int32(self._count))
            less = stablehlo.ComparisonDirectionAttr.get("LT")
            condition.set_returned([stablehlo.compare(index, limit, less)])
        index, *carried = body.create_body(types)
        with body.terminator.building():
            updated = self._iterate(index, dict(zip(self._outputs, carried)), loop)
            body.set_returned([stablehlo.add(index, body.terminator.insert_constant(np.int32(1))), *updated])
        with last.building():
            for old, new in zip(self._outputs, loop.results[1:]):
                restore = stablehlo.convert if old in self._sums else stablehlo.reshape
                old.replace_all_uses_with(restore(old.type, new))
        return loop

    def _start(self, output: Value, before: Op) -> Value:
        """A scatter goes on adding to its first operand. Every other result starts from zeros."""
        assert output.producer
        if output not in self._sums:
            return before.insert_constant(
                np.broadcast_to(np.zeros((), output.dtype), self._opened(output)[0])
            )
        if output.producer.name == "stablehlo.scatter":
            return output.producer.operands[0]
        is_narrow = "float" in output.dtype.name and output.dtype.itemsize < 4
        zero = np.zeros((), np.float32 if is_narrow else output.dtype)
        return before.insert_constant(np.broadcast_to(zero, output.shape))

    def _iterate(self, index: Value, carried: dict[Value, Value], loop: Op) -> list[Any]:
        end = loop.regions[1].terminator
        chunks: dict[Value, Any] = {}
        for op in self.ops:
            places = self._dimensions.operand_places(op, self._dimension, 0) if op.operands else []
            operands = [self._operand(op, at, chunks, index, loop) for at in range(len(op.operands))]
            [copy] = clone_ops([op], end, {})
            total = carried.get(op.results[0]) if op.results[0] in self._sums else None
            if total is not None and op.name == "stablehlo.scatter":
                operands[0] = total
            for position, each in enumerate(operands):
                copy.set_operand(position, each)
            for old, new in zip(op.results, copy.results):
                is_wide = total is not None and op.name == "stablehlo.dot_general"
                new.set_type(total.type if total is not None and is_wide else self._chunk_type(old))
                chunks[old] = new
            copy.attributes.discard("xla_shape", "result_layout")
            for name in filter(copy.attributes.__contains__, _SIZES):
                sizes = list(copy.attributes[name])
                for place in places:
                    sizes[place] = min(sizes[place], copy.operands[0].shape[place])
                copy.attributes[name] = ir.DenseI64ArrayAttr.get(sizes)
        return [self._updated(whole, carried[whole], chunks[whole], index, end) for whole in self._outputs]

    def _operand(self, op: Op, position: int, chunks: dict[Value, Any], index: Value, loop: Op) -> Any:
        whole = op.operands[position]
        places = self._dimensions.operand_places(op, self._dimension, position)
        if whole in chunks or not places:
            return chunks.get(whole, whole)
        if not self._dimensions.places(self._dimension, whole):  # It repeats one element.
            rank = len(whole.shape)
            with loop.building():
                corner = stablehlo.slice(whole, [0] * rank, [1] * rank, [1] * rank)
            return stablehlo.broadcast_in_dim(self._chunk_type(whole, places), corner, list(range(rank)))
        shape, place = self._opened(whole)
        opened = stablehlo.reshape(with_shape(whole.type, shape), whole)
        sizes = [1 if dim == place else size for dim, size in enumerate(shape)]
        piece = stablehlo.dynamic_slice(
            opened, _starts(index, place, len(shape), loop.regions[1].terminator), sizes
        )
        chunks[whole] = stablehlo.reshape(self._chunk_type(whole), piece)
        return chunks[whole]

    def _updated(self, whole: Value, total: Value, chunk: Value, index: Value, end: Op) -> Any:
        if whole in self._sums:
            is_scatter = whole.produced_by("stablehlo.scatter")
            return chunk if is_scatter else stablehlo.add(total, stablehlo.convert(total.type, chunk))
        shape, place = self._opened(whole)
        piece = stablehlo.reshape(with_shape(whole.type, [*shape[:place], 1, *shape[place + 1 :]]), chunk)
        return stablehlo.dynamic_update_slice(total, piece, _starts(index, place, len(shape), end))

    def _opened(self, value: Value) -> tuple[list[int], int]:
        """Return the value's shape with the number of the chunk as a dimension of its own, and its place."""
        [place] = self._dimensions.places(self._dimension, value)
        parts, shape = self._dimensions[value][place], value.shape
        slower = [each.size for each in parts[: parts.index(self._dimension)]]
        split = [*slower, self._count, shape[place] // math.prod(slower) // self._count]
        return [*shape[:place], *split, *shape[place + 1 :]], place + len(slower)

    def _chunk_type(self, value: Value, places: Sequence[int] | None = None) -> ir.Type:
        places = places or self._dimensions.places(self._dimension, value)
        sizes = [size // self._count if dim in places else size for dim, size in enumerate(value.shape)]
        return with_shape(value.type, sizes)


def _starts(index: Value, place: int, rank: int, before: Op) -> list[Value]:
    zero = before.insert_constant(np.int32(0))
    return [index if dim == place else zero for dim in range(rank)]


def _is_sum(op: Op) -> bool:
    if op.name not in ("stablehlo.reduce", "stablehlo.scatter") or len(op.results) != 1:
        return op.name == "stablehlo.dot_general"
    [region] = op.regions
    added = region.returned[0].produced_by("stablehlo.add")
    return added is not None and set(added.operands) == set(region.arguments)
