"""Lists the ways to lay a module out on pods that are worth the compiler's time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from hlopass.analysis import Step, Survey
from hlopass.compiling import least_argument_bytes
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.planning._candidates import RuledOut
from hlopass.running import run
from hlopass.scheduling import Strategies, Strategy
from hlopass.sharding import Mesh, Sharding, factorizations
from hlopass.support import format_bytes
from hlopass.targets import Target, memory_of
from hlopass.transforms import obstacles_to_resizing


class MeshLayout(NamedTuple):
    """A size for each axis of a mesh on a pod, and the passes that put the module on it."""

    target: Target
    sizes: dict[str, int]
    passes: tuple[str, ...]
    summary: str

    def ruled_out(self, reason: str) -> RuledOut:
        return RuledOut(self.target.name, self.sizes, reason)


class Layouts:
    """The `possible` layouts: a module's own shardings on other sizes, or else a rough model's best."""

    def __init__(self, module: Module, targets: Sequence[Target], memory: int | None) -> None:
        self._module, self._memory = run(module, "normalize-shardings{sharding=shardy}"), memory
        self._mesh = Survey.of(self._module).mesh or Mesh()
        self.ruled_out: list[RuledOut] = []
        self._too_large: dict[float, tuple[MeshLayout, RuledOut]] = {}
        is_sharded, found = bool(self._mesh.axes and Survey.of(self._module).shardings), list[MeshLayout]()
        for target in targets:
            found += self._resized(target) if is_sharded or not target.is_offline else self._chosen(target)
        # A larger pod has memory to spare, and so more to try. The long tasks should start first.
        self.possible = sorted(found, key=lambda layout: -math.prod(layout.sizes.values()))
        if self._too_large and not found:  # The compiler can still say how near the nearest is.
            nearest, verdict = self._too_large[min(self._too_large)]
            self.ruled_out.remove(verdict)
            self.possible = [nearest]

    def _resized(self, target: Target) -> Iterator[MeshLayout]:
        """Yield the module's own mesh in each set of sizes. A CPU simulates as many devices as that has."""
        count = target.device_count if target.is_offline else self._mesh.size
        memory = self._memory or memory_of(target, count) or math.inf
        for sizes in factorizations(list(self._mesh.shape), count):
            mesh = Mesh(sizes)
            if sizes:
                layout = MeshLayout(target, sizes, (f"resize-mesh{{sizes={mesh}}}",), "its own shardings")
            else:
                layout = MeshLayout(target, sizes, (), "one device")
            if obstacle := next(obstacles_to_resizing(self._module, self._mesh, mesh), None):
                self.ruled_out.append(layout.ruled_out(obstacle.message))
            elif (least := least_argument_bytes(self._module.main, count, partial(_parts_on, mesh))) > memory:
                verdict = layout.ruled_out(f"the arguments alone take {format_bytes(least)} on each chip")
                self.ruled_out.append(verdict)
                self._too_large[least / memory] = (layout, verdict)
            else:
                yield layout

    def _chosen(self, target: Target) -> list[MeshLayout]:
        memory = self._memory or memory_of(target) or target.chip.memory
        listed = partial(Strategies.of(self._module).shortlist, target.chip, target.device_count, memory)
        strategies = listed()
        cut = next((strategy for strategy in strategies if strategy.micro_batches > 1), None)
        if cut and (refusal := self._refusal_of_micro_batches):
            reason = f"it cannot run in micro-batches: {refusal}"
            self.ruled_out.append(_layout_of(cut, target).ruled_out(reason))
            strategies = listed(may_cut=False)
        return [_layout_of(strategy, target) for strategy in strategies]

    @cached_property
    def _refusal_of_micro_batches(self) -> str | None:
        batch = Step.of(self._module).batch
        try:
            run(self._module, f"micro-batch{{count={batch.size if batch else 2}}}")
        except HlopassError as error:
            return error.message
        return None


def _layout_of(strategy: Strategy, target: Target) -> MeshLayout:
    passes = [f"auto-shard{{strategy={strategy.mesh}}}"] if strategy.mesh.axes else []
    if strategy.micro_batches > 1:
        passes.append(f"micro-batch{{count={strategy.micro_batches}}}")
    return MeshLayout(target, dict(strategy.mesh.shape), tuple(passes), strategy.summary)


def _parts_on(mesh: Mesh, sharding: Sharding) -> int:
    names = {axis.name for dim in sharding.dims for axis in dim.axes}
    return math.prod(mesh.shape.get(name, 1) for name in names)
