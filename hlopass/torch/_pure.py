"""Runs one of a function's last programs again without its Python, which `pure=True` allows.

That is right only if the program was all that the call did. So a call that read a value, drew numbers, or
left a new tensor anywhere but in its result gives no shortcut, and the next one runs the Python again.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.compat import autograd, torch_tracing
from hlopass.compat.dispatch_keys import plainly
from hlopass.compat.tensors import storage_of, storage_of_plain
from hlopass.kernels import static_key
from hlopass.torch._function import FunctionCall, RecordedFunction
from hlopass.torch.state import (
    TURNS,
    Contents,
    Geometry,
    Layout,
    Structure,
    TensorMemory,
    Tree,
    memory_of,
    new_tensor,
    peek,
    require_verdicts,
    send_away,
)
from hlopass.torch.tape import SlotPlan, snapshot
from hlopass.torch.tracing import TensorFactors


class _Lasting:
    """A memory that outlasts the call. Eager code may take it home, as `generate` does a cache's length."""

    def __init__(self, memory: TensorMemory, tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` are those of the state that lie in the memory."""
        self._memory, self._geometry = weakref.ref(memory), memory.geometry
        self._views = [(weakref.ref(tensor), Geometry.of(tensor)) for tensor in tensors]

    def find(self) -> TensorMemory | None:
        """Return the memory that the tensors lie in now, if it is away and they lie in it as they did.

        Setting a tensor's `data`, as for an average of the weights, gives it another memory.
        """
        memory = self._memory()
        for index, (reference, view) in enumerate(self._views):
            if (tensor := reference()) is None or Geometry.of(tensor) != view:
                return None
            if memory is None or getattr(storage_of_plain(tensor), "memory", None) is not memory:
                memory = None if index else send_away(tensor)
                if not (memory and memory.geometry == self._geometry):
                    return None
                self._memory = weakref.ref(memory)
        return memory if memory and memory.is_away else None


class _Made(NamedTuple):
    """A new tensor in the result: the number and layout of its storage's output, and its geometry there."""

    output: int
    layout: Layout
    geometry: Geometry


class Shortcut(NamedTuple):
    """The one program of a call, with all that it takes to run it again on other arguments."""

    function: RecordedFunction
    optimizers: list[torch.optim.Optimizer]
    states: list[Any]
    """Those of the optimizers, which loading a checkpoint replaces."""
    key: Hashable
    plan: SlotPlan
    fixed: list[Contents | None]
    """The plan's inputs that are neither lasting nor arguments, and so stay as they were."""
    lasting: dict[int, _Lasting]
    """By slot, the memories that the program reads or changes."""
    arguments: dict[Any, int]
    """By slot, the number of the argument's tensor."""
    result: Structure
    leaves: list[Any]
    """Each tensor of the result is `_Made`, or else is of the state."""
    suspects: dict[int, weakref.ref[Any]]
    """By number, the storages of the arguments that the function may also close over. Both are one input of
    the program, until a call with another argument has shown that they are not."""

    def repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return a list of what the function would return, which is empty if its Python must run."""
        tree = _tree_of(self.function, args, kwargs)
        is_reloaded = any(optimizer.state is not old for optimizer, old in zip(self.optimizers, self.states))
        if is_reloaded or _key(tree, self.optimizers) != self.key:
            return []
        with plainly():
            require_verdicts()
            given = [leaf.value for leaf in tree.tensors]
            if any(storage_of(given[number]) is not storage() for number, storage in self.suspects.items()):
                return []
            memories: dict[Any, Any] = {slot: lasting.find() for slot, lasting in self.lasting.items()}
            distinct = set(memories.values())
            if len(distinct) < len(memories) or not distinct.isdisjoint([None, *map(memory_of, given)]):
                return []
            found: dict[Any, Any] = {slot: memory.contents for slot, memory in memories.items()}
            found |= {slot: _contents_of(given[number]) for slot, number in self.arguments.items()}
            outputs = self.plan.start(list(map(found.get, self.plan.sources, self.fixed)))
            for slot, contents in zip(self.plan.slots, outputs):
                if slot in memories:
                    memories[slot].contents = contents
            made = {leaf.output: leaf.layout for leaf in self.leaves if type(leaf) is _Made}
            wholes = {number: new_tensor(layout, outputs[number])[0] for number, layout in made.items()}
            leaves = [
                _view(wholes[leaf.output], leaf.geometry) if type(leaf) is _Made else leaf
                for leaf in self.leaves
            ]
        return [self.result.build(iter(leaves))]


class PureCall(FunctionCall):
    """A call that leaves a `shortcut`, if its program was all that it did."""

    defers_scalars = True
    checks_on_the_host = False
    shortcut: Shortcut | None = None

    def __init__(
        self,
        function: RecordedFunction,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        earlier: Sequence[Shortcut],
    ) -> None:
        super().__init__(function, args, kwargs)
        self._earlier, self._reads_before = earlier, TURNS.reads
        self._tree = _tree_of(function, args, kwargs)
        self._result: Tree | None = None

    def run_python(self) -> Any:
        """Run the function with libraries on their paths that read no values, as in an export."""
        with torch_tracing.as_if_compiling(), TensorFactors():
            return super().run_python()

    def finish(self, returned: Any) -> None:
        after = _tree_of(self._function, self._args, self._kwargs)
        is_as_given = _ids_in(after) == _ids_in(self._tree)
        if (
            is_as_given
            and not self.has_used_python
            and TURNS.reads == self._reads_before
            and self.backward_ended_at == autograd.next_sequence_number()
        ):
            self._result = self._function.state.tree_of(returned, "result")
        self.flush()

    def note_flush(self, plan: SlotPlan, inputs: Sequence[Contents]) -> None:
        if not self._result:
            return
        given = [leaf.value for leaf in self._tree.tensors]
        arguments = {self.slot_of(tensor): number for number, tensor in enumerate(given)}
        storages = {id(storage_of(tensor)) for tensor in given}
        state, tensors = [entry.tensor for entry in self.whole_state().entries()], defaultdict(list)
        for tensor in state:
            tensors[memory_of(tensor)].append(tensor)
        lasting = {
            slot: _Lasting(memory, tensors[memory])
            for slot in self.known
            if type(slot) is int and (memory := self.memories[slot]())
            if storages.isdisjoint(map(id, memory.storages()))
        }
        leaves = [self._leaf(leaf.value, plan) for leaf in self._result.tensors]
        returned = {plan.slots[leaf.output] for leaf in leaves if type(leaf) is _Made}
        is_all_of_the_call = (
            {source for source in plan.sources if type(source) is int}
            <= {*arguments, *lasting, *self.literals}
            and {slot for slot in plan.slots if self.memories[slot]()} <= {*returned, *lasting}
            and all(type(leaf) is _Made or any(leaf is own for own in state) for leaf in leaves)
            and storages.isdisjoint(id(storage_of(leaf)) for leaf in leaves if type(leaf) is not _Made)
            and len(storages) == len(given)
        )
        if is_all_of_the_call:
            arguments.pop(None, None)
            fixed = [
                None if source in lasting or source in arguments else contents
                for source, contents in zip(plan.sources, inputs)
            ]
            self.shortcut = Shortcut(
                self._function,
                self.optimizers,
                [optimizer.state for optimizer in self.optimizers],
                _key(self._tree, self.optimizers),
                plan,
                fixed,
                lasting,
                arguments,
                self._result.structure,
                leaves,
                self._suspects(given, plan),
            )

    def _suspects(self, given: Sequence[torch.Tensor], plan: SlotPlan) -> dict[int, weakref.ref[Any]]:
        suspects = {number: weakref.ref(storage_of(tensor)) for number, tensor in enumerate(given)}
        earlier = next((old.suspects for old in self._earlier if old.plan.run is plan.run), suspects)
        return {
            number: now
            for number, now in suspects.items()
            if number in earlier and earlier[number]() is now()
        }

    def _leaf(self, tensor: torch.Tensor, plan: SlotPlan) -> Any:
        memory = memory_of(tensor)
        if not memory or memory.segment is not self or memory.slot in self.known or tensor.requires_grad:
            return tensor
        return _Made(plan.slots.index(memory.slot), self.layouts[memory.slot], Geometry.of(tensor))


def _tree_of(function: RecordedFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tree:
    return function.state.tree_of((tuple(args), dict(kwargs)), "")


def _ids_in(tree: Tree) -> list[int]:
    return [id(leaf.value) for leaf in tree.leaves]


def _key(tree: Tree, optimizers: Sequence[torch.optim.Optimizer]) -> Hashable:
    """Return all that is looked at before the Python is skipped."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    options = [value for group in groups for name, value in group.items() if name != "params"]
    return (
        tree.structure.key(),
        *((leaf.value.shape, leaf.value.dtype, leaf.value.requires_grad) for leaf in tree.tensors),
        *(id(value) if torch.is_tensor(value) else static_key(value) for value in options),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch_tracing.autocast_dtype(),
    )


def _contents_of(tensor: torch.Tensor) -> Contents:
    memory = memory_of(tensor)
    if memory and memory.is_away and memory.geometry == Geometry.of(tensor):
        return memory.contents
    return snapshot(peek(tensor))


def _view(whole: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    if Geometry.of(whole) == geometry:
        return whole
    flat = whole.as_strided((whole.numel(),), (1,)).view(geometry.dtype)
    return flat.as_strided(geometry.shape, geometry.strides, geometry.offset)
