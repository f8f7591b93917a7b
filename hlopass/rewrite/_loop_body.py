"""Presents the body of a loop over micro-batches as a step of its own, and puts it back."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.analysis import Costs, Effects, OpIndex, Phase, Role, Shardings, Step, Trait, ops_with
from hlopass.ir import ROLE, STACKED_FROM, Function, Module, Op, Port, Value, is_static
from hlopass.rewrite._dead_code import erase_dead_ops, erase_unused_functions
from hlopass.rewrite._functions import import_function
from hlopass.rewrite._inline_outline import extract, outline
from hlopass.rewrite._stacks import Stacks
from hlopass.sharding import Style, set_shardings

_SYMBOL = "micro_batch"


class LoopBody:
    """The body of a loop that holds the whole forward and backward pass. `micro-batch` makes such a loop.

    Until `close`, the loop's body is one call, and `module` is a copy of what that calls. Its arguments have
    the roles and the shardings that they have in the whole step.
    """

    def __init__(self, loop: Op) -> None:
        self._outer, body = loop.module, loop.regions[1]
        with self._outer.scope():
            for start, argument, returned in zip(loop.operands, body.arguments, body.returned):
                if returned == argument:  # JAX carries the weights through a loop unchanged.
                    for use in argument.readers:
                        use.set(argument if use.op == body.terminator else start)
            self._call = outline(body.ops[:-1], _SYMBOL)
            function = self._call.callee
            assert function is not None
            self.module = extract(function.body.returned, function.body.arguments)
            self._describe_arguments()

    @classmethod
    def exists_in(cls, module: Module) -> bool:
        return _find_loop(module) is not None

    @classmethod
    def open(cls, module: Module) -> LoopBody | None:
        loop = _find_loop(module)
        return cls(loop) if loop else None

    @property
    def bytes_outside(self) -> int:
        """The bytes on a device of the arguments that the body does not read, such as Adam's moments."""
        unread = set(self._outer.main.body.arguments).difference(self._call.operands)
        return sum(map(Costs.of(self._outer).bytes, unread))

    def close(self) -> None:
        """Put the body, as it is now, back into the loop. If it takes stacks, the loop then carries those."""
        with self._outer.scope():
            function, call = import_function(self.module.main, self._outer, _SYMBOL), self._call
            if is_stacked := any(STACKED_FROM in port.attributes for port in function.ports):
                call = _call_with_stacks(call, function)
            call.replace_with(*function.body.move_to(call, call.operands))
            function.erase()
            erase_unused_functions(self._outer)
            if is_stacked:
                erase_dead_ops(self._outer)

    def _describe_arguments(self) -> None:
        outer, main = self._outer.main, self.module.main
        step, shardings = Step.of(self._outer), Shardings.of(self._outer)
        outer_ports = {port.value: port for port in outer.inputs}
        with self.module.scope(), outer.batch(), main.batch():
            for value, port in zip(self._call.operands, main.inputs):
                outer_port, is_carried = outer_ports.get(value), value.region == self._call.region
                role = step.role(outer_port) if outer_port else _role_of(value, step, is_carried=is_carried)
                port.attributes[ROLE] = role.value
                if sharding := shardings[value]:
                    set_shardings(port, [sharding], Style.SHARDY)
                if is_carried or (outer_port and outer_port.is_donated):
                    port.donate()


def _find_loop(module: Module) -> Op | None:
    """Return the loop of the entry that has no side effect, and holds every matmul but an update's."""
    loops = [op for op in OpIndex.of(module).find("stablehlo.while") if op.parent == module.entry]
    matmuls = module.main.find(*ops_with(Trait.MATMUL)) if loops else []
    loop = module.main.body.op_around(matmuls[0]) if matmuls else None
    if loop is None or loop not in loops or loop in Effects.of(module):
        return None
    step = Step.of(module)
    phases = {(op.is_inside(loop), step.phase(op)) for op in matmuls} - {(False, Phase.UPDATE)}
    return loop if phases == {(True, Phase.FORWARD), (True, Phase.BACKWARD)} else None


def _role_of(value: Value, step: Step, *, is_carried: bool) -> Role:
    if is_carried or not is_static(value.type) or not value.shape:
        return Role.OTHER
    return next((role for role in (Role.DATA, Role.WEIGHT) if step.depends_on(value, role)), Role.OTHER)


class _Grouping:
    """Says which of a list of values go into stacks. As in a stacked signature, the stacks come last."""

    def __init__(self, groups: Sequence[Sequence[int]], count: int) -> None:
        self.groups = groups
        self._single = sorted(set(range(count)).difference(*groups))

    @classmethod
    def of(cls, ports: Sequence[Port], count: int) -> _Grouping:
        return cls([list(group) for port in ports if (group := port.attributes.get(STACKED_FROM))], count)

    def packed(self, values: Sequence[Value], stacks: Stacks, before: Op) -> list[Value]:
        wholes = [stacks.whole([values[index] for index in group], before) for group in self.groups]
        return [*(values[index] for index in self._single), *wholes]

    def unpacked(self, values: Sequence[Value], stacks: Stacks, before: Op) -> list[Value]:
        found = dict(zip(self._single, values))
        for group, stack in zip(self.groups, values[len(self._single) :]):
            found |= {index: stacks.take_out(stack, row, before) for row, index in enumerate(group)}
        return [found[index] for index in sorted(found)]


def _call_with_stacks(call: Op, function: Function) -> Op:
    """Replace the loop around a call with one that calls `function` on stacks, and return the new call."""
    outside, inside, old, body = Stacks(), Stacks(), call.region.op, call.region
    taken = _Grouping.of(function.inputs, len(call.operands))
    given = _Grouping.of(function.outputs, len(call.results))
    places = {argument: index for index, argument in enumerate(body.arguments)}
    totals = [[places.get(call.operands[index], -1) for index in group] for group in taken.groups]
    carried = _Grouping([group for group in totals if min(group) >= 0], len(places))

    starts = carried.packed(old.operands, outside, old)
    types = [start.type for start in starts]
    loop = old.insert_before("stablehlo.while", starts, types, old.attributes.raw_items(), regions=2)
    condition, new = loop.regions
    rows = carried.unpacked(condition.create_body(types), inside, condition.terminator)
    condition.set_returned(old.regions[0].copy_to(condition.terminator, rows))

    state = new.create_body(types)
    end, values = new.terminator, dict(zip(body.arguments, carried.unpacked(state, inside, new.terminator)))
    for group, total in zip(taken.groups, totals):
        if max(total) < 0:  # These are the same in each iteration, as the weights are.
            layers = [call.operands[index] for index in group]
            inside.know(outside.whole(layers, loop), layers)
    operands = taken.packed([values.get(value, value) for value in call.operands], inside, end)
    stacked_call = end.insert_call(function, operands)
    values |= zip(call.results, given.unpacked(stacked_call.results, inside, end))
    new.set_returned(carried.packed([values.get(value, value) for value in body.returned], inside, end))
    old.replace_with(*carried.unpacked(loop.results, outside, old))
    return stacked_call
