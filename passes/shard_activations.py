"""Decides how activations are sharded. `docs/shard-activations.md` has a picture."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hlopass.analysis import (
    ManualScopes,
    OpIndex,
    PartialSums,
    Phase,
    Role,
    Shardings,
    Step,
    Survey,
    Trait,
    batch_shardings,
    ops_with,
)
from hlopass.dialects import ir
from hlopass.ir import Module, Op, Use, Value, is_static
from hlopass.pipeline import Context, Pass
from hlopass.sharding import (
    Dim,
    Sharding,
    Style,
    constrain,
    constrain_readers,
    has_sharding,
    is_constraint,
    set_shardings,
)

# Pinning these is enough, since it is only here that a weight's sharding meets an activation's.
_READING_WEIGHTS = (*ops_with(Trait.MATMUL), "stablehlo.gather")
_MANUAL = "sdy.manual_computation"
_NO_DIRECTION = 0


@dataclass(frozen=True)
class ShardActivations(Pass):
    """Keep the batch's sharding on the activations, so that FSDP gathers weights and not activations.

    It propagates the data's shardings alone, and pins the batch's axes on the result of each matmul and
    lookup, and the tokens' if those are split. The other dimensions stay open. An op that has a sharding or a
    constraint of its own keeps that. What a loop saves for its backward pass is split over the other axes
    too. With `split-saved`, so is what a recomputed layer outside a loop starts from.

    Before:  %y = stablehlo.dot_general %x, %w, where both %x and %w are split over "fsdp"
    After:   %y = sdy.sharding_constraint (stablehlo.dot_general %x, %w) <@mesh, [{"fsdp", ?}, {?}]>
    """

    split_saved: bool = True

    def apply(self, module: Module, context: Context) -> bool:
        batches = batch_shardings(module) if module.entry else {}
        if not batches:
            context.remark(module.op, "pinned nothing, because no data argument is sharded")
            if (mesh := context.requested_mesh) and mesh.size > 1 and Survey.of(module).only_replicates:
                context.warn(
                    module.op, f"the mesh {mesh} only replicates; the pass 'auto-shard' would use it"
                )
            return False
        is_pinned = _pin_the_batch(module, batches.values(), context)
        return _split_what_is_saved(module, context, with_barriers=self.split_saved) or is_pinned


def _pin_the_batch(module: Module, batches: Collection[Sharding], context: Context) -> bool:
    step, index, probe = Step.of(module), OpIndex.of(module), module.copy()
    twin_of = dict(zip(index.find(), probe.find(), strict=True))
    _leave_only_data_sharded(probe, twin_of, step)
    twins = [(op.result, twin_of[op].result) for op in index.find(*_READING_WEIGHTS)]
    if any(size > 1 for batch in batches for size in batch.tiles[1:]):
        for op in index.find(_MANUAL):
            values = [*op.operands, *op.results]
            if all(is_static(value.type) and value not in PartialSums.of(module) for value in values):
                twins += zip(values, _isolate(twin_of[op]), strict=True)
    axes = {axis for batch in batches for dim in batch.dims for axis in dim.axes}
    shardings, pins = Shardings(probe), dict[Value, Sharding]()
    for value, twin_value in twins:
        found, maker = shardings[twin_value], value.producer
        if not found or not maker or not step.depends_on(value, Role.DATA):
            continue
        dims = [tuple(itertools.takewhile(axes.__contains__, dim.axes)) for dim in found.dims]
        if (has_sharding(maker) and maker.name != _MANUAL) or any(map(is_constraint, value.users)):
            context.remark(maker, "left this op, which has a sharding of its own")
        elif any(dims):
            pins[value] = Sharding(found.mesh, tuple(Dim(pinned, is_open=True) for pinned in dims))
    for value, sharding in pins.items():
        constrain_readers(value, sharding)
    context.remark(module.op, f"pinned the batch's sharding on {len(pins)} ops")
    return bool(pins)


def _leave_only_data_sharded(probe: Module, twin_of: Mapping[Op, Op], step: Step) -> None:
    """Clear the shardings of a copy of the step, but for the data's and the user's on activations."""
    with probe.main.batch():
        for port, twin_port in zip(step.module.main.ports, probe.main.ports):
            if not port.is_input or step.role(port) is not Role.DATA:
                set_shardings(twin_port, [])
    for op, twin in twin_of.items():
        if op.name == _MANUAL or not (has_sharding(op) or is_constraint(op)):
            continue
        if any(step.depends_on(value, Role.DATA) and step.feeds_a_matmul(value) for value in op.results):
            continue
        if is_constraint(op):
            twin.replace_with(*twin.operands)
        elif not op.name.startswith("sdy."):
            set_shardings(twin, [])


def _isolate(region: Op) -> list[Value]:
    """Let no sharding spread into a manual region or out of it. Return the values on its outer side.

    Attention's kernel moves the tokens' axes to its heads, and the matmuls around it must not follow.
    """

    def barrier(value: Value, before: Op) -> Value:
        direction = {"allowed_direction": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _NO_DIRECTION)}
        return before.insert_before("sdy.propagation_barrier", [value], [value.type], direction).result

    operands = list(region.operands)
    for position, operand in enumerate(operands):
        region.set_operand(position, barrier(operand, region))
    return [*operands, *(result.wrap(barrier) for result in region.results)]


def _split_what_is_saved(module: Module, context: Context, *, with_barriers: bool) -> bool:
    """Split what the forward pass saves over the axes that it is replicated along.

    Only the saved copy is split. Each device keeps its slice for nothing, and the backward pass gathers it
    once.
    """
    if not context.mesh or len(context.mesh.shape) < 2:
        return False
    step = Step.of(module)

    def is_saved(value: Value) -> bool:
        is_activation = step.depends_on(value, Role.DATA) and step.depends_on(value, Role.WEIGHT)
        return is_activation and not step.depends_on(value, Phase.BACKWARD)

    writes, reads = _places(module, with_barriers=with_barriers)
    writes = [use for use in writes if is_saved(use.op.operands[use.position])]
    if not writes or not step.is_training:
        return False
    shardings = Shardings(module)

    def both(value: Value) -> list[Sharding]:
        """Return the value's sharding in the computation and while it is saved, if the two differ."""
        if (found := shardings[value]) and (split := _over_all_axes(found, value.shape)):
            return [Sharding(found.mesh, tuple(Dim(dim.axes) for dim in found.dims)), split]
        return []

    written = [(use, both(use.op.operands[use.position])) for use in writes]
    read = [(value, both(value)) for value in reads if is_saved(value)]
    for use, pair in written:
        for sharding in pair:
            use.set(constrain(use.op.operands[use.position], sharding, use.op, Style.SHARDY))
    for value, pair in read:
        for sharding in pair:  # Each goes in ahead of the one before.
            constrain_readers(value, sharding)
    count = sum(bool(pair) for _, pair in written)
    context.remark(module.op, f"split {count} saved activations over more axes")
    return count > 0


def _places(module: Module, *, with_barriers: bool) -> tuple[list[Use], list[Value]]:
    """Return where a value may be put aside, and where it may be taken up again.

    A loop keeps its values in stacks. A layer outside a loop is recomputed from what goes into a barrier.
    """
    scopes, writes, reads = ManualScopes.of(module), list[Use](), list[Value]()
    names = ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice", "stablehlo.optimization_barrier")
    for op in filter(lambda op: not scopes.manual_axes(op), module.find(*names)):
        if op.name == "stablehlo.optimization_barrier":
            if with_barriers and op.parent == module.main:
                writes += (Use(op, result.index) for result in op.results)
                reads += op.results
        elif _reads_an_argument(op):
            if op.name == "stablehlo.dynamic_slice":
                reads.append(op.result)
            else:
                writes.append(Use(op, 1))
    return writes, reads


def _reads_an_argument(op: Op) -> bool:
    """Whether the op's stack comes from outside a loop's body, or outside the function that that calls."""
    stack = op.operands[0]
    return op.parent != op.module.main and (stack.producer is None or stack.region != op.region)


def _over_all_axes(sharding: Sharding, shape: Sequence[int]) -> Sharding | None:
    """Return the sharding with its unused axes on the last dimension, if any of them divides that."""
    if len(shape) < 2 or sharding.unreduced or not any(dim.axes for dim in sharding.dims[:-1]):
        return None
    used, last = {axis.name for dim in sharding.dims for axis in dim.axes}, sharding.dims[-1].axes
    for axis in sharding.mesh.whole_axes:
        if axis.name not in used and shape[-1] % sharding.mesh.size_along((*last, axis)) == 0:
            last += (axis,)
    if sharding.mesh.size_along(last) == sharding.tiles[-1]:
        return None
    return Sharding(sharding.mesh, (*(Dim(dim.axes) for dim in sharding.dims[:-1]), Dim(last)))
