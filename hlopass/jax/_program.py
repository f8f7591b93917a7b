"""Puts the passes' output in the place of the module that JAX has lowered, and calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from hlopass.analysis import Survey
from hlopass.compat.lowerings import Groups, JaxLowering
from hlopass.compat.mlir import module_of
from hlopass.compat.tracing import uses_shardy
from hlopass.compiling import advised_options, avoid_faults
from hlopass.formats import parse
from hlopass.ir import STACKED_FROM, Module, Port
from hlopass.jax._intercept import keeping_the_signature, ports_on_host, require_same_signature
from hlopass.jax._rows import Row, plain, rows_of, stack_of
from hlopass.pipeline import PipelineSpec
from hlopass.runtime import numbers_before_stacking
from hlopass.targets import Target
from hlopass.transforms import mark_jax_step


class Rewriter(NamedTuple):
    """The passes of one `hlopass.jax.jit`."""

    pipeline: PipelineSpec
    run: Callable[..., Module]
    """It does as `hlopass.run` does, with the user's other settings."""

    def rewritten(self, lowered: Any, *, may_stack: bool) -> tuple[Any, Module]:
        """Return a `Lowered` that holds the passes' output, and that output."""
        lowering = JaxLowering(lowered)
        before = parse(*module_of(lowered))
        mark_jax_step(before)
        target = Target.parse(lowering.platform if lowering.platform in ("cpu", "tpu") else "gpu")
        passes = self.pipeline if may_stack else keeping_the_signature(self.pipeline, overrules=True)
        after = self.run(before, passes, target=target.name, sharding=None if uses_shardy() else "gspmd")
        if (count := Survey.of(after).device_count) > lowering.device_count:
            raise after.error(
                f"the passes left a module for {count} devices, and JAX runs it on {lowering.device_count}",
                'shardings="auto" and a mesh place the arguments',
            )
        if may_stack and sum(ports_on_host(after)) != sum(ports_on_host(before)):
            return self.rewritten(lowered, may_stack=False)
        if not any(STACKED_FROM in port.attributes for port in after.main.ports) or not may_stack:
            require_same_signature(before, after)
        elif not lowering.can_stack(_groups(after.main.inputs), _groups(after.main.outputs)):
            return self.rewritten(lowered, may_stack=False)
        options = avoid_faults(after, target, {**advised_options(target), **lowering.options})
        return lowering.with_module(after._native_bytecode(), options), after


class RewrittenProgram:
    """The rewritten function for one kind of call, compiled."""

    def __init__(self, lowered: Any, rewriter: Rewriter) -> None:
        lowering, (rewritten, module) = JaxLowering(lowered), rewriter.rewritten(lowered, may_stack=True)
        ports = module.main.inputs[lowering.tokens :]
        inputs, self._outputs = _groups(ports)[: len(lowering.kept)], _groups(module.main.outputs)
        self._executable = lowering.compile(rewritten, inputs, self._outputs)
        self._tree, self._constants = lowered.out_tree, list(lowering.constants)
        self._inputs = [
            lowering.kept[group] if isinstance(group, int) else tuple(lowering.kept[row] for row in group)
            for group in inputs
        ]
        stacks = [(port, group) for port, group in zip(ports, self._inputs) if isinstance(group, tuple)]
        self._donated_layers = [row for port, group in stacks if port.is_donated for row in group]
        for _, group in stacks:
            if max(group) < len(self._constants):
                for number, row in zip(group, rows_of(stack_of([self._constants[layer] for layer in group]))):
                    self._constants[number] = row

    @classmethod
    def of(cls, traced: Any, rewriter: Rewriter) -> RewrittenProgram | None:
        """Compile a traced function. Return None if it has a type of the user's, which only JAX unpacks."""
        if any(getattr(aval, "is_high", False) for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
            return None
        return cls(traced.lower(), rewriter)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        leaves = [*self._constants, *leaves]
        arrays = [
            plain(leaves[group]) if isinstance(group, int) else stack_of([leaves[row] for row in group])
            for group in self._inputs
        ]
        # A donated layer that was copied into a new stack is given up, as it would have been to JAX. That
        # waits until the step has started, unless the step has no room beside it.
        copied = [leaves[layer] for layer in self._donated_layers if type(leaves[layer]) is not Row]
        if copied and not self._executable.has_room():
            _delete(copied)
        results = self._executable.call(*arrays)
        _delete(copied)
        found: dict[int, Any] = {}
        for group, array in zip(self._outputs, results):
            if isinstance(group, int):
                found[group] = array
            else:
                found.update(zip(group, rows_of(array)))
        return self._tree.unflatten(map(found.__getitem__, range(len(found))))

    def shortcut(self, leaves: Sequence[Any], result: Any) -> Any:
        """Return what lets JAX repeat a call without Python, unless it has stacks or constants."""
        kept = [group for group in self._inputs if isinstance(group, int)]
        stacks = len(kept) < len(self._inputs) or any(isinstance(group, tuple) for group in self._outputs)
        if stacks or self._constants or any(type(leaf) is Row for leaf in leaves):
            return None
        return self._executable.shortcut(leaves, kept, result)


def _groups(ports: Sequence[Port]) -> Groups:
    layers = [tuple(port.attributes.get(STACKED_FROM, ())) or None for port in ports]
    return [own or numbers[0] for own, numbers in zip(layers, numbers_before_stacking(layers))]


def _delete(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, jax.Array):
            leaf.delete()
