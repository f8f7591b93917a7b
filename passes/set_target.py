from __future__ import annotations

from dataclasses import dataclass

from hlopass.ir import Module
from hlopass.pipeline import Context, MemoryLimit, Pass, Requires
from hlopass.targets import Target


@dataclass(frozen=True)
class SetTarget(Pass):
    """Have the later passes work for a target and a memory limit, as `--target` and `--memory` do.

    It leaves the module as it is, and nothing is compiled. With it, a pipeline string says all that its
    result depends on, as those that `plan` prints do.

    Before:  hlopass run --pipeline optimize --target h100:16 --memory 40G
    After:   hlopass run --passes 'set-target{target=h100:16 memory=40G},optimize'
    """

    requires = Requires.NOTHING

    target: str
    memory: MemoryLimit | None = None

    def apply(self, module: Module, context: Context) -> bool:
        context.target = Target.parse(self.target)
        if self.memory is not None:
            context.requested_memory = self.memory
        return False
