"""Runs ops on one chunk of a dimension at a time, so that the values between them never exist whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hlopass.analysis import Constants, Dimension, Dimensions, Effects, Trait, Treatment, ops_with, reachable
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Op, Value, move_ops, with_shape
from hlopass.rewrite._op_order import in_order, restore_order
from hlopass.rewrite._shrinker import Shrinker


def in_chunks(
    ops: Iterable[Op],
    dimension: Dimension,
    count: int,
    *,
    interleave: bool = False,
    widen: bool = True,
    dimensions: Dimensions | None = None,
) -> Op:
    """Replace ops of one region with a loop over `count` chunks of a dimension, and return the loop.

    Ops that do not have the dimension stay outside. A result that has it is put together again, and a sum
    over it is added up in float32 or wider. What else mixes its positions is an error, before any edit.

    With `interleave`, a chunk takes each `count`-th position, so a sharded dimension stays on its devices.
    Without `widen`, a matmul rounds each chunk's sum to its own dtype before that is added.

    A pass that makes many loops gives the `dimensions` that it took before the first, so that the module is
    analysed once. It must then go from the last ops to the first, since the analysis knows no loop's results.
    """
    given = in_order(ops)
    if not given or any(op.region != given[0].region for op in given):
        raise ValueError("in_chunks takes ops of one region, and at least one")
    if not 1 <= count <= dimension.size or dimension.size % count:
        raise given[0].error(f"a dimension of {dimension.size} cannot be cut into {count} equal chunks")
    dimensions = dimensions or Dimensions.of(given[0].module)
    for op in given:
        if obstacle := _obstacle(op, dimension, dimensions):
            notes = ["the pass 'inline' opens calls"] if op.name == "func.call" else []
            raise op.error(f"this '{op.name}' cannot run in chunks: {obstacle}", *notes)
    chunking = _Chunking(given, dimensions, dimension, count, interleave=interleave, widen=widen)
    loop = chunking.insert_loop()
    effects = Effects.of(loop.module)
    must_keep_order = any(op in effects for op in chunking.waiting)
    if not must_keep_order:
        move_ops(chunking.waiting, chunking.ops[-1])
    for op in reversed(chunking.ops):
        op.erase()
    if must_keep_order:
        restore_order(loop.region)
    return loop


def chunking_obstacle(op: Op, dimension: Dimension) -> str | None:
    """Return why `in_chunks` would refuse an op, if it would."""
    return _obstacle(op, dimension, Dimensions.of(op.module))


def _obstacle(op: Op, dimension: Dimension, dimensions: Dimensions) -> str | None:
    found = _treatment(op, dimension, dimensions)
    if found is Treatment.ABSENT:
        return None
    captures_it = any(dimensions.places(dimension, value) for value in op.captures)
    if found is Treatment.MIXED or captures_it or op in Effects.of(op.module):
        return "it may need the whole dimension"
    return "it combines them, and not by adding" if found is Treatment.REDUCED and not _is_sum(op) else None


def _treatment(op: Op, dimension: Dimension, dimensions: Dimensions) -> Treatment:
    """Return what an op does with the dimension. A constant or an iota stays outside the loop."""
    found = dimensions.treatment(op, dimension)
    is_outside = found is Treatment.MIXED and op.name in ("stablehlo.constant", "stablehlo.iota")
    return Treatment.ABSENT if is_outside else found


class _Chunking:
    """Decides which of the given ops go into the loop, and writes the loop."""

    def __init__(
        self,
        given: Sequence[Op],
        dimensions: Dimensions,
        dimension: Dimension,
        count: int,
        *,
        interleave: bool,
        widen: bool,
    ) -> None:
        self._dimensions, self._dimension, self._count = dimensions, dimension, count
        self._shrinker = Shrinker(self._dimensions, dimension, count)
        self._interleave, self._widen = interleave, widen
        treatments = {op: _treatment(op, dimension, self._dimensions) for op in given}
        self._sums = {op.result for op in given if treatments[op] is Treatment.REDUCED}
        self._joining = _joining_sums([op for op in given if treatments[op] is Treatment.ABSENT], self._sums)
        self._sums.update(op.result for op in self._joining)
        chosen = {op for op in given if treatments[op] is not Treatment.ABSENT}
        if not chosen:
            raise given[0].error("none of the ops has the dimension that is to be cut into chunks")
        chosen |= self._joining | _between(chosen, given)
        self.ops, region = [op for op in given if op in chosen], given[0].region
        self._outputs = [
            value
            for op in self.ops
            for value in op.results
            if not chosen.issuperset(map(region.op_around, value.users))
        ]
        self.waiting = self._waiting_for(chosen)
        """The other ops that stand before the loop's place, and that need its results."""
        self._require_no_way_back()
        self._require_repeatable(chosen)

    def _require_repeatable(self, chosen: set[Op]) -> None:
        """Refuse an op that must run once. One between two that have the dimension runs for each chunk."""
        effects = Effects.of(self.ops[0].module)
        for op in self.ops:
            if op in effects or any(self._is_cut(value) or value in self._sums for value in op.captures):
                raise op.error(f"this '{op.name}' cannot run in chunks: it must run only once")
            if self._adds_in_place(op.results[0]) and op.operands[0].producer in chosen:
                raise op.error(f"this '{op.name}' cannot run in chunks: each would add to a new array")

    def _waiting_for(self, chosen: set[Op]) -> list[Op]:
        region, last = self.ops[0].region, self.ops[-1]

        def earlier_users(op: Op) -> list[Op]:
            users = (region.op_around(user) for value in op.results for user in value.users)
            return [user for user in users if user and user.is_before(last)]

        return in_order(reachable(chosen, earlier_users) - chosen)

    def _require_no_way_back(self) -> None:
        """Refuse an op in the loop that depends on the loop's results, which exist only once it has ended."""
        late = self._sums.union(value for op in self.waiting for value in op.results)
        for op in self.ops:
            if op not in self._joining and not late.isdisjoint(op.reads):
                raise op.error(
                    f"this '{op.name}' cannot run in chunks: it reads what only the last one gives"
                )

    def insert_loop(self) -> Op:
        last = self.ops[-1]
        starts = [last.insert_constant(np.int32(0)), *map(self._start, self._outputs)]
        types = [start.type for start in starts]
        loop = last.insert_before("stablehlo.while", starts, types, regions=2)
        condition, body = loop.regions
        index, *_ = condition.create_body(types)
        with condition.terminator.building():
            limit = condition.terminator.insert_constant(np.int32(self._count))
            less = stablehlo.ComparisonDirectionAttr.get("LT")
            condition.set_returned([stablehlo.compare(index, limit, less)])
        index, *carried = body.create_body(types)
        with body.terminator.building():
            updated = self._iterate(index, dict(zip(self._outputs, carried)), body.terminator)
            body.set_returned([stablehlo.add(index, body.terminator.insert_constant(np.int32(1))), *updated])
        with last.building():
            for old, new in zip(self._outputs, loop.results[1:]):
                restore = stablehlo.convert if old in self._sums else stablehlo.reshape
                old.replace_all_uses_with(restore(old.type, new))
        return loop

    def _adds_in_place(self, value: Value) -> bool:
        """Whether the value is a scatter that can go on adding to its first operand, unread by the loop."""
        return self._is_last_sum(value, "stablehlo.scatter")

    def _is_last_sum(self, value: Value, name: str) -> bool:
        """Whether the value is a sum that an op of this name gives, and that the loop adds to no other."""
        return value in self._sums and bool(value.produced_by(name)) and self._joining.isdisjoint(value.users)

    def _start(self, output: Value) -> Value:
        assert output.producer is not None
        if self._adds_in_place(output):
            return output.producer.operands[0]
        is_narrow = output in self._sums and "float" in output.dtype.name and output.dtype.itemsize < 4
        zero = np.zeros((), np.float32 if is_narrow else output.dtype)
        shape = self._opened(output)[0] if self._is_cut(output) else output.shape
        return output.producer.insert_constant(np.broadcast_to(zero, shape))

    def _is_cut(self, value: Value) -> bool:
        return bool(self._dimensions.places(self._dimension, value))

    def _iterate(self, index: Value, carried: dict[Value, Value], end: Op) -> list[ir.Value]:
        chunks: dict[Value, Value] = {}

        def chunk_of(whole: Value) -> Value:
            if whole not in chunks:
                chunks[whole] = self._cut(whole, index, end) if self._is_cut(whole) else whole
            return chunks[whole]

        for op in self.ops:
            copy, whole = self._shrinker.copy(op, end, chunk_of), op.results[0]
            chunks.update(zip(op.results, copy.results))
            if whole in carried and self._adds_in_place(whole):
                copy.set_operand(0, carried[whole])
            elif whole in carried and self._widen and self._is_last_sum(whole, "stablehlo.dot_general"):
                copy.result.set_type(carried[whole].type)
        updated = []
        for whole in self._outputs:
            with whole.location:  # `estimate` names the loop's buffer by this place.
                updated.append(self._updated(whole, carried[whole], chunks[whole], index, end))
        return updated

    def _cut(self, whole: Value, index: Value, end: Op) -> Value:
        shape, place = self._opened(whole)
        opened = stablehlo.reshape(with_shape(whole.type, shape), whole)
        sizes = [1 if dim == place else size for dim, size in enumerate(shape)]
        piece = stablehlo.dynamic_slice(opened, _starts(index, place, len(shape), end), sizes)
        return end.module.value(stablehlo.reshape(self._shrinker.type_of(whole), piece))

    def _updated(self, whole: Value, total: Value, chunk: Value, index: Value, end: Op) -> ir.Value:
        if self._adds_in_place(whole):
            return chunk
        if whole in self._sums:
            return stablehlo.add(total, stablehlo.convert(total.type, chunk))
        if not self._is_cut(whole):
            return chunk
        shape, place = self._opened(whole)
        piece = stablehlo.reshape(with_shape(whole.type, [*shape[:place], 1, *shape[place + 1 :]]), chunk)
        return stablehlo.dynamic_update_slice(total, piece, _starts(index, place, len(shape), end))

    def _opened(self, value: Value) -> tuple[list[int], int]:
        """Return the value's shape with the number of the chunk as a dimension of its own, and its place."""
        [place] = self._dimensions.places(self._dimension, value)
        parts, shape = self._dimensions[value][place], value.shape
        slower = [part.size for part in parts[: parts.index(self._dimension)]]
        if self._interleave:
            slower.append(self._dimension.size // self._count)
        split = [*slower, self._count, shape[place] // math.prod(slower) // self._count]
        return [*shape[:place], *split, *shape[place + 1 :]], place + len(slower)


def _between(chosen: set[Op], given: Sequence[Op]) -> set[Op]:
    """Return the other ops on a way from one chosen op to another, such as a weight's after a barrier."""
    after, before = set[Op | None](chosen), set(chosen)
    for op in given:
        if any(value.producer in after for value in op.reads):
            after.add(op)
    for op in reversed(given):
        if any(not before.isdisjoint(result.users) for result in op.results):
            before.add(op)
    return (before & after) - chosen


def _joining_sums(ops: Sequence[Op], sums: set[Value]) -> set[Op]:
    """Return the ops that add sums to one another, as for a tied weight. One total then serves them all."""
    parts, linear = set(filter(_starts_from_zero, sums)), list[Op]()
    for op in ops:
        is_cast = op.name == "stablehlo.convert" and all(
            "float" in value.dtype.name for value in (*op.operands, op.result)
        )
        is_linear = is_cast or op.name == "stablehlo.add" or op.name in ops_with(Trait.REARRANGING)
        if is_linear and parts.issuperset(op.operands):
            parts.add(op.result)
            linear.append(op)
    joining: set[Op] = set()
    for op in reversed(linear):
        if op.name == "stablehlo.add" or not joining.isdisjoint(op.result.users):
            joining.add(op)
    return joining


def _starts_from_zero(total: Value) -> bool:
    scatter = total.produced_by("stablehlo.scatter")
    return scatter is None or bool(Constants.of(total.module).element(scatter.operands[0]) == 0)


def _starts(index: Value, place: int, rank: int, before: Op) -> list[Value]:
    zero = before.insert_constant(np.int32(0))
    return [index if dim == place else zero for dim in range(rank)]


def _is_sum(op: Op) -> bool:
    """Whether an op that combines positions adds them. Each chunk's reduction must start from 0."""
    if op.name in ops_with(Trait.MATMUL):
        return True
    if len(op.results) != 1:
        return False
    if op.name == "stablehlo.reduce" and Constants.of(op.module).element(op.operands[1]) != 0:
        return False
    [region] = op.regions
    added = region.returned[0].produced_by("stablehlo.add")
    return added is not None and set(added.operands) == set(region.arguments)
