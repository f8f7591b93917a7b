"""A compiled program, to inspect, save, load and call."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from hlopass.compat.forks import require_own_jax
from hlopass.compiling import (
    PARTITIONING_HOOKS,
    Artifact,
    Program,
    Report,
    artifact_for,
    process_tie,
    write_artifact,
)
from hlopass.ir import CallingConvention, Module
from hlopass.support import StrPath
from hlopass.targets import Target

if TYPE_CHECKING:
    from hlopass.runtime.devices import Runtime


class Executable:
    """Get one from `hlopass.compile` or `hlopass.load_executable`. Its first call loads it."""

    def __init__(self, artifact: Artifact, module: Module) -> None:
        self._artifact = artifact
        self._module = module

    def __repr__(self) -> str:
        report = self.report
        return (
            f"<hlopass.Executable of {self._module.source} for {report.num_devices} x {report.device_kind}>"
        )

    @property
    def report(self) -> Report:
        """What the compile said about the executable."""
        return self._artifact.report

    @property
    def module(self) -> Module:
        """A copy of the module that was compiled."""
        return self._module.copy()

    def save(self, path: StrPath) -> None:
        """Write an `.hlox` file."""
        write_artifact(path, self._artifact._replace(module=self._module.bytecode()))

    def __call__(self, *arrays: Any) -> list[Any]:
        """Run on NumPy, JAX or torch arrays, and return one `jax.Array` for each result."""
        require_own_jax()
        runtime = self._runtime
        try:
            return runtime.dispatch(*arrays)
        except (RuntimeError, ValueError) as error:
            raise runtime.failure(error, arrays) from None

    def place(self, *arrays: Any) -> list[Any]:
        """The arguments as a call would put them on the devices, so that later calls copy nothing."""
        require_own_jax()
        return self._runtime.place(arrays)

    @cached_property
    def _runtime(self) -> Runtime:
        from hlopass.runtime.devices import Runtime

        if (op := process_tie(self._module)) and op.target not in PARTITIONING_HOOKS:
            name = f"@{op.target}" if op.target else f"'{op.name}'"
            raise op.error(f"{name} calls back into the process that exported it, so it cannot run here")
        target = Target(self.report.target)
        if target.is_offline and target.platform == "cuda":
            # XLA tunes its matmuls and builds cuDNN's kernels only on a card, so it compiles again there.
            self._artifact = artifact_for(self._module, target.attached, self.report.options, cache=True)
        return Runtime(self._artifact, self._module.source, CallingConvention.of(self._module))

    def _read_inputs(self, path: StrPath) -> list[Any]:
        """Read the arguments from an `.npz` file, in whichever form a call takes them."""
        from hlopass.runtime._arrays import read_inputs
        from hlopass.runtime._stacking import unstacked

        arguments, convention = self.report.arguments, CallingConvention.of(self._module)
        kept = dict(zip(convention.kept_arguments, unstacked(arguments)))
        exported = [[kept.get(index) for index in range(convention.argument_count or 0)]]
        signatures = [unstacked(arguments), arguments, *filter(None, exported)]
        return read_inputs(path, signatures, has_ranks=bool(self.report.ranks))

    def _as_compiled_from(self, equal: Module) -> Executable:
        report = Program(equal, Target(self.report.target)).with_own_names(self.report)
        return Executable(self._artifact._replace(report=report), equal)
