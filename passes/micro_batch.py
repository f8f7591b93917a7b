"""Runs a step on one part of its batch at a time. `docs/micro-batch.md` has a picture."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hlopass.analysis import (
    Constants,
    Dimension,
    Dimensions,
    Role,
    Step,
    Trait,
    Treatment,
    batch_shardings,
    ops_with,
    reachable,
)
from hlopass.composites import Attention
from hlopass.dialects import stablehlo
from hlopass.errors import HlopassError
from hlopass.ir import GatherDimensions, Module, Op, ScatterDimensions, Value, clone_ops
from hlopass.pipeline import Context, Pass, Requires
from hlopass.rewrite import (
    chunking_obstacle,
    erase_dead_ops,
    erase_unused_functions,
    in_chunks,
    in_order,
    inline,
)
from hlopass.transforms import inline_calls, unroll_layers

_BARRIER = "stablehlo.optimization_barrier"
_LONGEST_COUNT = 1 << 24


@dataclass(frozen=True)
class MicroBatch(Pass):
    """Run a step's forward and backward pass as a loop over `count` parts of its batch, and update once.

    The results are those of the whole batch but for rounding, also where the parts have unequal numbers of
    labels. It is an error if examples interact, as under batch norm or a contrastive loss. It goes before
    `optimize`, which then works inside the loop.

    Before:  %loss, %dw = gradient(%w, %x);  %w2 = update(%w, %dw)
    After:   %loss, %dw = while %i < 4 { %loss, %dw += gradient(%w, %x[%i]) };  %w2 = update(%w, %dw)
    """

    requires = Requires.SHARDY | Requires.STATIC_SHAPES

    count: int

    def apply(self, module: Module, context: Context) -> bool:
        if self.count < 1:
            raise module.error("count must be at least 1")
        if self.count == 1:
            return False
        _open_up(module, context)
        step = Step.of(module)
        if step.batch is None:
            raise module.main.error("found no batch to cut", "assign-roles{data=NAME} names the data")
        batch = step.batch
        self._require_equal_parts(module, batch, context)
        division = _Division(step, batch)
        if not division.inside:
            raise module.main.error(
                "found no op of a weight that could run on a part of the batch",
                "assign-roles{weights=NAME} names the weights",
            )
        _copy_for_early_readers(division)
        # That edit has outdated the analysis, and `in_chunks` takes a dimension of the current one.
        current = Step.of(module).batch
        assert current is not None
        loop = in_chunks(division.inside, current, self.count, interleave=True, widen=False)
        _copy_into(loop, division.invariant)
        erase_dead_ops(module)
        erase_unused_functions(module)
        context.remark(module.main, f"runs the batch of {batch.size} in {self.count} parts")
        return True

    def _require_equal_parts(self, module: Module, batch: Dimension, context: Context) -> None:
        if batch.size < self.count or batch.size % self.count:
            raise module.main.error(f"a batch of {batch.size} cannot be cut into {self.count} equal parts")
        dimensions, part = Dimensions.of(module), batch.size // self.count
        for port, sharding in batch_shardings(module).items():
            devices = math.prod(sharding.tiles[dim] for dim in dimensions.places(batch, port.value))
            if part % devices:
                context.warn(
                    port, f"{devices} devices cannot share a part of {part} equally, so some repeat work"
                )
                return


def _open_up(module: Module, context: Context) -> None:
    """Bring all that sums over the batch into the entry's own block, and show what keeps examples apart."""
    inline_calls(module, remark=context.remark)
    unroll_layers(module, remark=context.remark)
    kept = {*Attention.names, *context.kernels}  # A later pass puts a kernel in the place of each of these.
    while closed := [op for op in module.main.find("stablehlo.composite") if op.target not in kept]:
        for op in closed:
            inline(op)
        inline_calls(module, remark=context.remark)
    _make_rows_a_batch(module)
    erase_dead_ops(module)


def _copy_for_early_readers(division: _Division) -> None:
    """Copy the ops that are needed both in the loop and before it, as the labels' mask is."""
    copies: dict[Value, Value] = {}
    for op in in_order(division.early):
        if op in division.inside:
            clone_ops([op], op, copies)
        else:
            for use in (use for value in op.reads if value in copies for use in value.readers):
                if use.op == op or use.op.is_inside(op):
                    use.set(copies[use.op.operands[use.position]])


def _copy_into(loop: Op, invariant: Container[Op]) -> None:
    """Copy the cheap invariant ops into the loop. Outside it, each weight's cast would be kept throughout."""
    producers = (op for value in loop.captures if (op := value.producer) and op in invariant)
    body, copies = loop.regions[1], dict[Value, Value]()
    uses = [use for value in loop.captures for use in value.readers if body.op_around(use.op)]
    clone_ops(in_order(_ancestors(producers, invariant)), body.first_op, copies)
    for use in uses:
        use.set(copies.get(value := use.op.operands[use.position], value))


class _Division:
    """A step's ops, divided into those before a loop over the batch, those in it, and those after it.

    What needs all examples but no weight, such as the number of labels, is computed before the loop.
    What needs all examples and the weights comes after it. It is an error if that is a matmul of examples.
    """

    def __init__(self, step: Step, batch: Dimension) -> None:
        self._step, self._batch, self._dimensions = step, batch, Dimensions.of(step.module)
        ops = step.module.main.ops[:-1]
        self._treatments = {op: self._dimensions.treatment(op, batch) for op in ops}
        self._other_batches = _other_batches(step, batch)
        learned = [op for op in ops if self._depends_on(op, Role.WEIGHT)]
        free = set(ops).difference(learned)
        by_example = {op for op in free if self._treatments[op] is Treatment.KEPT}
        by_example = {op for op in by_example if not chunking_obstacle(op, batch)}
        self.inside = _ancestors(self._before_any_total(learned), by_example)
        """The ops of the loop."""
        of_all = (op for op in free - by_example if self._treatments[op] is not Treatment.ABSENT)
        self.early = _ancestors(of_all, free)
        """The ops that must also run before it."""
        self.invariant = {
            op
            for op in ops
            if op.name in ops_with(Trait.PURE) and op.name not in ops_with(Trait.COSTLY) and not op.regions
            if not self._depends_on(op, Role.DATA)
        }
        """Cheap ops that are the same for all parts, such as a weight's cast."""

    def _before_any_total(self, learned: list[Op]) -> list[Op]:
        """Return the ops that can run for a part, and those that add up their sums."""
        after_a_sum, after_mixing, found = dict[Op | None, Op](), dict[Op | None, Op](), []
        for op in learned:
            treatment = self._treatments[op]
            total, mixing = (_inherited(op, causes) for causes in (after_a_sum, after_mixing))
            if treatment is not Treatment.ABSENT and not mixing:
                if total:  # A barrier only makes the examples wait for the sum, so it is the cause itself.
                    mixing = op if op.name == _BARRIER else total
                elif chunking_obstacle(op, self._batch) or self._pairs_examples(op):
                    mixing = op
            if mixing and (op.name in ops_with(Trait.MATMUL) or op.find(*ops_with(Trait.COSTLY))):
                raise _refusal(mixing, op, self._treatments[mixing])
            if mixing:
                after_mixing[op] = mixing
                continue
            found.append(op)
            if total or treatment is Treatment.REDUCED:
                after_a_sum[op] = total or op
        return found

    def _pairs_examples(self, op: Op) -> bool:
        """Whether a matmul makes all pairs of two towers' examples, whose batches are two dimensions."""
        if op.name not in ops_with(Trait.MATMUL):
            return False
        return not self._other_batches.isdisjoint(self._dimensions.parts(op.results[0]))

    def _depends_on(self, op: Op, role: Role) -> bool:
        return any(self._step.depends_on(value, role) for value in op.results)


def _ancestors(ops: Iterable[Op], among: Container[Op]) -> set[Op]:
    """Return the ops, and those of `among` that they read, directly or by way of others of `among`."""

    def producers(op: Op) -> list[Op]:
        return [maker for value in op.reads if (maker := value.producer) and maker in among]

    return reachable(ops, producers)


def _other_batches(step: Step, batch: Dimension) -> set[Dimension]:
    """Return the leading dimensions of data that are as long as the batch, and are not its tokens."""
    dimensions = Dimensions.of(step.module)
    data = [dimensions[port.value] for port in step.module.main.inputs if step.role(port) is Role.DATA]
    leading = {part for dims in data for parts in dims[:1] for part in parts[:1] if part.size == batch.size}
    return leading - {batch, *(part for dims in data for parts in dims[1:] for part in parts)}


def _inherited(op: Op, causes: Mapping[Op | None, Op]) -> Op | None:
    return next((causes[value.producer] for value in op.reads if value.producer in causes), None)


def _refusal(cause: Op, reader: Op, treatment: Treatment) -> HlopassError:
    notes = [f"the '{reader.name}' at {reader.location} needs its result"] if reader != cause else []
    if cause.name == "stablehlo.composite":
        return cause.error(
            f"the composite '{cause.target}' cannot be cut along the batch",
            *notes,
            "splice its kernel in by an earlier run, or put micro-batch before the pass that made it",
        )
    if cause.name in ("stablehlo.while", "sdy.manual_computation", "stablehlo.custom_call"):
        return cause.error(
            f"this '{cause.name}' cannot be cut along the batch",
            *notes,
            "if it is a kernel or a loop that 'optimize' made, put micro-batch before that",
        )
    if cause.name == _BARRIER:
        return cause.error(
            "this barrier makes the examples wait for a result of the whole batch, such as a gradient",
            *notes,
            "if 'update-early', 'offload' or 'optimize' made it, put micro-batch before that",
        )
    if treatment is Treatment.REDUCED:
        return cause.error(
            f"the examples interact: this '{cause.name}' combines them, as batch norm does", *notes
        )
    return cause.error(
        f"the examples may interact: this '{cause.name}' takes them all, as a contrastive loss or a sort of"
        " tokens by their experts does",
        *notes,
    )


def _make_rows_a_batch(module: Module) -> None:
    """Rewrite each `x[arange(n), i]` with a batching dimension, which says that a row reads only itself."""
    constants = Constants(module, largest=_LONGEST_COUNT)
    for op in module.main.find("stablehlo.gather", "stablehlo.scatter"):
        if len(op.results) == 1 and (found := _counting_index(op, constants)):
            _batch(op, *found)


def _counting_index(op: Op, constants: Constants) -> tuple[int, int] | None:
    """Return which of the joined indices counts, and along which dimension of the indices."""
    numbers, joined = op.dimensions, op.operands[1].produced_by("stablehlo.concatenate")
    assert isinstance(numbers, GatherDimensions | ScatterDimensions)
    _, collapsed, _, batched, indexed, vector = numbers
    if not joined or joined.attributes["dimension"] != vector or not 1 < len(joined.operands) == len(indexed):
        return None
    for position, (index, dim) in enumerate(zip(joined.operands, indexed)):
        values = constants[index] if dim in collapsed and index.shape[vector] == 1 else None
        if values is None:
            continue
        for along, size in enumerate(index.shape):
            is_free = along not in (vector, *batched) and size == op.operands[0].shape[dim]
            if is_free and (np.moveaxis(values, along, -1) == np.arange(size)).all():
                return position, along
    return None


def _batch(op: Op, position: int, along: int) -> None:
    numbers, joined = op.dimensions, op.operands[1].producer
    assert joined and isinstance(numbers, GatherDimensions | ScatterDimensions)
    window, collapsed, of_operand, of_indices, indexed, vector = numbers
    dim, others = indexed[position], [part for at, part in enumerate(joined.operands) if at != position]
    operand_dims, index_dims = zip(*sorted([*zip(of_operand, of_indices), (dim, along)]))
    with op.building():
        op.set_operand(1, stablehlo.concatenate(others, vector))
    name = "dimension_numbers" if op.name == "stablehlo.gather" else "scatter_dimension_numbers"
    collapsed, indexed = (tuple(other for other in dims if other != dim) for dims in (collapsed, indexed))
    op.attributes[name] = type(numbers)(window, collapsed, operand_dims, index_dims, indexed, vector)
    op.attributes.discard("indices_are_sorted")
