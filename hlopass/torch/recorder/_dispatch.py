"""Hears of each ATen op, below autograd and autocast, and adds it to the graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from hlopass.compat import dispatching, tensors
from hlopass.errors import HlopassError
from hlopass.torch.recorder._aliases import TracedTensor, owning
from hlopass.torch.recorder._decompositions import DECOMPOSITIONS
from hlopass.torch.recorder._draws import Seeds
from hlopass.torch.recorder._graph import Node, evaluated, new_constant
from hlopass.torch.recorder._mutations import as_assignment
from hlopass.torch.recorder._recipes import (
    Plan,
    Use,
    generator_in,
    plan_decomposition,
    plan_lowering,
    short_name,
)
from hlopass.torch.recorder._refusals import cannot_record, needs_values, require_dense
from hlopass.torch.recorder._rules import RULES
from hlopass.torch.recorder._views import Views
from hlopass.torch.recorder.lowerings import entry_for, lowering_of
from hlopass.torch.tracing import map_tensors

Handler = Callable[..., Any]
_NEEDING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Dispatch(dispatching.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True  # So that they are refused by name.

    def __init__(self, lift: Callable[[Any], TracedTensor], seeds: Seeds) -> None:
        """`lift` gives the traced tensor for a real one."""
        super().__init__()
        self._lift, self._seeds, self._views = lift, seeds, Views(lambda: self)
        self._handlers: dict[Any, Handler] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._planning: set[Hashable] = set()
        self._wholes: dict[Hashable, Node] = {}
        self.call = ""
        """The name of the function's current call into PyTorch, which a user knows better than the op's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with tensors.as_plain():
            if op is torch.ops.aten.lift_fresh.default and type(args[0]) is not TracedTensor:
                return fresh_constant(args[0])
            args, kwargs = map_tensors(self._traced, (args, kwargs or {}))
            try:
                if op not in self._handlers:
                    self._handlers[op] = self._handler(op)
                return self._handlers[op](*args, **kwargs)
            except HlopassError:
                raise
            except Exception as error:
                raise cannot_record(op, error) from None

    def _traced(self, tensor: Any) -> TracedTensor:
        if type(tensor) is TracedTensor:
            return tensor
        # A real tensor in a decomposition is that of a number.
        return fresh_constant(tensor) if self._planning else self._lift(tensor)

    def _handler(self, op: Any) -> Handler:
        """Choose how to record an op. What may give or change an alias is recorded in terms of other ops."""
        if not hasattr(op, "overloadpacket"):
            raise NotImplementedError
        if op.namespace == "profiler":
            return op  # type: ignore[no-any-return]
        if not entry_for(DECOMPOSITIONS, op) and (definition := dispatching.definition_of(op)):
            return partial(self._inline, definition)
        plain = self._plain_handler(op)
        if rule := entry_for(RULES, op):
            return partial(self._by_rule, rule, plain)
        return plain

    def _plain_handler(self, op: Any) -> Handler:
        lowering = lowering_of(op)
        if op.is_view and lowering:
            return lambda *args, **kwargs: self._views.record(Use.of(op, args, kwargs), lowering)
        # Each tensor of a list gets nodes of its own, so that equal tensors share their recipes.
        if (op.is_view or short_name(op).startswith("_foreach_")) and (
            parts := dispatching.decomposition_of(op)
        ):
            return partial(self._inline, parts)
        if dispatching.schema_of(op).is_mutable and (assignment := as_assignment(op)):
            return partial(self._inline, assignment)
        return partial(self._compute, op)

    def _inline(self, function: Handler, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _by_rule(self, rule: Handler, plain: Handler, /, *args: Any, **kwargs: Any) -> Any:
        returned = self._inline(rule, *args, **kwargs)
        return plain(*args, **kwargs) if returned is NotImplemented else returned

    def _compute(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        use = Use.of(op, args, kwargs)
        operands = [each.alias.read() for each in use.tensors]
        if use.key not in self._plans:
            try:
                self._plans[use.key] = self._plan(use)
            except Exception:
                is_pure = not (
                    dispatching.schema_of(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags
                )
                if not (is_pure and all(each.node.is_constant for each in operands)):
                    raise
                return _computed_now(use, evaluated(operands))
        plan = self._plans[use.key]
        if plan.takes_a_seed:
            operands.append(self._seeds.take(generator_in(args, kwargs)))
        node = Node(plan.recipe, operands, plan.recipe.results)
        if op.namespace == "hlopass":  # A backward pass asks for its forward one again, and gets the same.
            node = self._wholes.setdefault((plan.recipe, *operands), node)
        return plan.deliver(node, use.tensors)

    def _plan(self, use: Use) -> Plan:
        op = use.op
        if (lowering := lowering_of(op)) and not dispatching.schema_of(op).is_mutable:
            return plan_lowering(use, lowering)
        decomposition = entry_for(DECOMPOSITIONS, op) or dispatching.decomposition_of(op)
        if _NEEDING_VALUES.intersection(op.tags) and not entry_for(DECOMPOSITIONS, op):
            raise needs_values(op, self.call)
        if decomposition is None or use.key in self._planning or op.is_view:
            raise cannot_record(op, NotImplementedError())
        outer, self._seeds = self._seeds, Seeds(self._seeds.depth + 1)
        self._planning.add(use.key)
        try:
            return plan_decomposition(use, partial(self._inline, decomposition), self._seeds)
        finally:
            self._seeds = outer
            self._planning.discard(use.key)


def fresh_constant(tensor: Any) -> TracedTensor:
    require_dense(tensor)
    return owning(new_constant(tensor.detach().to("cpu", copy=True)))


def _computed_now(use: Use, operands: Sequence[Any]) -> Any:
    """Run an op that cannot be recorded, but whose operands depend on no input."""
    args, kwargs = use.filler()(operands)
    return map_tensors(fresh_constant, use.op(*args, **kwargs))
