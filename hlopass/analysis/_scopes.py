"""Which manual regions an op runs in, following calls."""

from __future__ import annotations

from functools import cached_property

from hlopass.analysis._analysis import IndexedAnalysis, OpIndex
from hlopass.analysis._calls import Calls
from hlopass.ir import Function, Module, Op, Port
from hlopass.sharding import MANUAL_COMPUTATION, ManualRegion, Mesh


class ManualScopes(IndexedAnalysis):
    """The *scope* of an op is the chain of `sdy.manual_computation`s around it, or around a call that reaches
    it.

    A function that is called from several scopes takes that of its first call. `is_certain` says where that
    matters.
    """

    def __init__(self, module: Module, index: OpIndex | None = None) -> None:
        super().__init__(module, index)
        self._calls: dict[Function, list[Op]] = {}
        if self.index.find(MANUAL_COMPUTATION):
            calls = Calls(module, self.index)
            self._calls = {
                function: calls.callers(function.symbol) for function in reversed(calls.bottom_up())
            }
        self._around: dict[Function, Op | None] = {}
        for function, callers in self._calls.items():
            self._around[function] = self.enclosing(callers[0]) if callers else None

    def enclosing(self, holder: Op | Port) -> Op | None:
        """Return the innermost manual region around an op or a port."""
        if not self._calls:
            return None
        op = holder.function if isinstance(holder, Port) else holder.parent
        while op is not None and op.name != "func.func":
            if op.name == MANUAL_COMPUTATION:
                return op
            op = op.parent
        return self._around.get(op.function) if op else None

    def chain(self, holder: Op | Port) -> list[Op]:
        """Return every manual region around an op or a port, innermost first."""
        regions = []
        while region := self.enclosing(holder):
            regions.append(region)
            holder = region
        return regions

    def manual_axes(self, holder: Op | Port) -> frozenset[str]:
        """Return the names of the mesh axes that are manual at an op or a port."""
        return frozenset(axis.name for region in self.chain(holder) for axis in ManualRegion.of(region).axes)

    def mesh(self, holder: Op | Port) -> Mesh | None:
        """Return the mesh of the regions around an op or a port, since a module may have several."""
        meshes = (ManualRegion.of(region).mesh for region in self.chain(holder))
        return next((mesh for mesh in meshes if mesh.axes), None)

    def is_certain(self, holder: Op | Port) -> bool:
        """Whether every call that reaches an op or a port is under the same manual axes."""
        return holder.function not in self._uncertain

    @cached_property
    def _uncertain(self) -> set[Function]:
        found: set[Function] = set()
        for function, callers in self._calls.items():
            has_uncertain_caller = any(call.function in found for call in callers)
            if has_uncertain_caller or len(set(map(self.manual_axes, callers))) > 1:
                found.add(function)
        return found
