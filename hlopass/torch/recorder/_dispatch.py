"""Adds an ATen op to the graph, and hears of the ops that its decomposition calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.torch.recorder._decompositions import DECOMPOSITIONS
from hlopass.torch.recorder._emitting import require_lowering
from hlopass.torch.recorder._graph import GraphNode, GraphValue, Seeds, evaluated, new_constant
from hlopass.torch.recorder._recipes import OpPlan, OpUse, plan_decomposition, plan_lowering, short_name
from hlopass.torch.recorder._rules import RULES
from hlopass.torch.recorder._traced_tensor import TracedTensor, owning
from hlopass.torch.recorder._views import Views, as_assignment
from hlopass.torch.recorder.lowerings import entry_for, lowering_of
from hlopass.torch.state import map_tensors
from hlopass.torch.tracing import NeedsValuesError

Handler = Callable[..., Any]
_NEEDING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Dispatch(dispatching.TorchDispatchMode):  # type: ignore[misc]
    """Records ops on traced tensors. It keeps their plans, so one serves all the graphs of a function."""

    def __init__(self, *, tries_lowerings: bool) -> None:
        """With `tries_lowerings`, an op that JAX will not lower raises at once, and not with its module."""
        super().__init__()
        self.take_seed: Callable[[], GraphValue] = Seeds().take
        self.fused: dict[Hashable, GraphNode] = {}
        """The fused ops of the current graph. A backward pass asks for its forward one, and gets the same."""
        self._tries_lowerings, self._views = tries_lowerings, Views(self)
        self._handlers: dict[Any, Handler] = {}
        self._plans: dict[Hashable, OpPlan] = {}
        self._planning: set[Hashable] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(_traced, (args, kwargs or {}))
        return self.call(op, *args, **kwargs)

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record an op. Unlike PyTorch's dispatcher, this takes a traced tensor in the place of a number."""
        if op not in self._handlers:
            self._handlers[op] = self._handler(op)
        return self._handlers[op](*args, **kwargs)

    def record_view(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a view by its lowering, whatever rule it has."""
        return self._views.record(OpUse.of(op, args, kwargs))

    def _handler(self, op: Any) -> Handler:
        """Choose how to record an op. What may give or change an alias is recorded in terms of other ops."""
        if not entry_for(DECOMPOSITIONS, op) and (definition := dispatching.definition_of(op)):
            return partial(self._inline, definition)
        plain = self._plain_handler(op)
        if rule := entry_for(RULES, op):
            return partial(self._by_rule, rule, plain)
        return plain

    def _plain_handler(self, op: Any) -> Handler:
        if op.is_view and lowering_of(op):
            return partial(self.record_view, op)
        # Each tensor of a list gets nodes of its own, so that equal tensors share their recipes.
        is_inlined = op.is_view or short_name(op).startswith("_foreach_")
        if is_inlined and (parts := dispatching.decomposition_of(op)):
            return partial(self._inline, parts)
        if dispatching.schema_of(op).is_mutable and (assignment := as_assignment(op, self._call_aside)):
            return partial(self._inline, assignment)
        return partial(self._compute, op)

    def _inline(self, function: Handler, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _call_aside(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        with dispatching.without_innermost_mode():
            return self.call(op, *args, **kwargs)

    def _by_rule(self, rule: Handler, plain: Handler, /, *args: Any, **kwargs: Any) -> Any:
        returned = self._inline(rule, *args, **kwargs)
        return plain(*args, **kwargs) if returned is NotImplemented else returned

    def _compute(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        use = OpUse.of(op, args, kwargs)
        operands = [tensor.alias.read() for tensor in use.tensors]
        if use.key not in self._plans:
            try:
                self._plans[use.key] = self._plan(use)
            except Exception:
                draws = torch.Tag.nondeterministic_seeded in op.tags
                is_pure = not (draws or dispatching.schema_of(op).is_mutable)
                if not (self._planning and is_pure and all(operand.node.is_constant for operand in operands)):
                    raise
                args, kwargs = use.filler()(evaluated(operands))  # A decomposition reads its own constant.
                return map_tensors(_traced, op(*args, **kwargs))
        plan = self._plans[use.key]
        if plan.takes_a_seed:
            operands.append(self.take_seed())
        node = GraphNode(plan.recipe, operands, plan.recipe.results)
        if op.namespace == "hlopass":
            node = self.fused.setdefault((plan.recipe, *operands), node)
        return plan.deliver(node, use.tensors)

    def _plan(self, use: OpUse) -> OpPlan:
        op = use.op
        if (lowering := lowering_of(op)) and not dispatching.schema_of(op).is_mutable:
            plan = plan_lowering(use, lowering)
            if self._tries_lowerings:
                require_lowering(plan.recipe)
            return plan
        decomposition = entry_for(DECOMPOSITIONS, op) or dispatching.decomposition_of(op)
        if _NEEDING_VALUES.intersection(op.tags) and not entry_for(DECOMPOSITIONS, op):
            raise NeedsValuesError
        if decomposition is None or use.key in self._planning or op.is_view:
            raise NotImplementedError
        self._planning.add(use.key)
        outer, seeds = self.take_seed, Seeds(len(self._planning))
        self.take_seed = seeds.take
        try:
            return plan_decomposition(use, partial(self._inline, decomposition), seeds)
        finally:
            self.take_seed = outer
            self._planning.discard(use.key)


def _traced(tensor: torch.Tensor) -> TracedTensor:
    """Return a traced tensor. A real one in a decomposition becomes one of its constants."""
    return tensor if type(tensor) is TracedTensor else owning(new_constant(tensor.detach().clone()))
