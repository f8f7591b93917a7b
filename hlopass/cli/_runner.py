"""What `hlopass run` does with its flags, for one input, for a test file, and for many inputs."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

import hlopass
from hlopass.cli._batch import attempt, for_each_class, make_parent, output_paths, report_failures
from hlopass.cli._inputs import read_bytes, read_module
from hlopass.errors import HlopassError, unknown_name
from hlopass.formats import parse
from hlopass.ir import Module, names_bytecode
from hlopass.pipeline import ChooseSchedule, MemoryLimit, PassRecord, build_pipeline
from hlopass.scheduling import Schedule
from hlopass.support import atomic_write, progress
from hlopass.targets import Target

if TYPE_CHECKING:
    from hlopass.runtime import Executable


# With --target, these passes prepare the result for XLA.
PREPARING_PASSES = (
    "select-platform",
    "normalize-memory-kinds",
    "flatten-results",
    "pad-signature",
    "expand-ragged-dots",
    "constrain-op-shardings",
    "drop-transfers",
    "prepare-entry",
)


def users_output_to_stderr() -> redirect_stdout[Any]:
    """Send stdout to stderr, since a `print` in a kernel or a plugin must not end up in the module."""
    return redirect_stdout(sys.stderr)


@dataclass
class Runner:
    steps: list[str]
    settings: dict[str, Any]
    """The arguments that only `hlopass.run` takes."""
    target: str | None
    slices: int
    options: dict[str, Any]
    cache: bool
    verbose: bool
    bytecode: bool
    locations: bool
    print_ir_after: Sequence[str]
    timing: bool
    check: bool
    check_inputs: str | None

    def __post_init__(self) -> None:
        names = [stage.name for stage in build_pipeline(self.steps)] if self.print_ir_after else []
        if ChooseSchedule.name in names:
            names += Schedule.pass_names()
        names += ["normalize-shardings", *(PREPARING_PASSES if self.target else ())]
        for name in self.print_ir_after:
            if name not in (*names, "all"):
                raise unknown_name("pass in this pipeline", name, [*names, "all"])
        if self.target:
            Target.parse(self.target, self.slices)
        elif self.slices != 1 or self.options:
            raise click.UsageError("--slices and --option are for the compiler, so they need --target")
        if memory := self.settings["memory"]:
            MemoryLimit.parse(memory)
        if self.check_inputs and not self.check:
            raise click.UsageError("--inputs is for --check")

    def check_output(self, output: str | None, *, is_test: bool) -> None:
        if _names_executable(output) and not self.target:
            raise click.UsageError("an .hlox holds an executable, so it needs --target")
        if is_test and (self.bytecode or _names_executable(output) or names_bytecode(output or "")):
            raise click.UsageError("a file that is split or verified is written as text")
        if self.bytecode and not output and sys.stdout.isatty():
            raise click.UsageError("bytecode is not for a terminal; pass -o")

    def run_one(self, path: str, output: str | None) -> int:
        result = self._transform(read_module(path))
        executable = self._compile(result, path, shows_progress=True)
        if executable and output and _names_executable(output):
            executable.save(output)
        else:
            self._write(result, output)
        return 0

    def run_test(self, path: str, output: str | None, *, split: bool, verify: bool) -> int:
        from hlopass.cli._expectations import SEPARATOR, split_parts, unmet_expectations

        data, source = read_bytes(path)
        texts, problems = [], []
        for part in split_parts(data) if split else [data]:
            text, error = "", None
            try:
                result = self._transform(parse(part, source))
                self._compile(result, source, shows_progress=False)
                text = result.text(locations=self.locations)
            except HlopassError as raised:
                error = raised
            texts.append(text)
            problems += unmet_expectations(part, source, error) if verify else [error] if error else []
        for problem in problems:
            print(problem, file=sys.stderr)
        if not (problems and output):
            _emit(f"{SEPARATOR}\n".join(texts).encode(), output)
        return 2 if problems else 0

    def run_many(self, paths: Sequence[str], folder: str | None, jobs: int | None) -> int:
        outputs = output_paths(paths, folder, ".mlirbc" if self.bytecode else ".mlir") if folder else {}

        def run_class(members: list[str]) -> int:
            """Run each of the inputs that hash alike, as a pass can tell them apart. Compiles are shared."""
            compiled: dict[Hashable, Executable] = {}

            def run_member(path: str) -> None:
                result = self._transform(read_module(path))
                self._compile(result, path, shows_progress=False, earlier=compiled)
                if path in outputs:
                    make_parent(outputs[path])
                    self._write(result, outputs[path])

            return report_failures([attempt(run_member, path) for path in members])

        statuses, status = for_each_class(paths, hlopass.canonical_hash, run_class, jobs, "running")
        return max([status, *statuses])

    def _transform(self, module: Module) -> Module:
        timings: list[tuple[str, float]] = []
        snapshots = [("the input", module)]

        def observe(record: PassRecord) -> None:
            timings.append((record.name, record.seconds))
            self._print_if_wanted(record)
            if self.check:
                snapshots.append((record.name, record.module.copy()))

        with users_output_to_stderr():
            result = hlopass.run(module, self.steps, after_pass=observe, **self.settings, **self._compiler)
        if self.timing:
            for name, seconds in [*timings, ("total", sum(seconds for _, seconds in timings))]:
                print(f"{seconds * 1000:9.1f} ms  {name}", file=sys.stderr)
        if self.check:
            from hlopass.runtime.checking import check_each_pass

            with progress(lambda: "checking each pass"):
                verdict = check_each_pass(snapshots, self.check_inputs, self._where_to_check())
            print(verdict, file=sys.stderr)
        return result

    @property
    def _compiler(self) -> dict[str, Any]:
        """The arguments that `hlopass.run` and `hlopass.compile` share."""
        return {"target": self.target, "slices": self.slices, "options": self.options, "cache": self.cache}

    def _where_to_check(self) -> str:
        """Return an attached accelerator, which can run its own kernels, or for any other target the CPU."""
        target = Target.parse(self.target or "cpu", self.slices)
        return "cpu" if target.is_offline else target.name

    def _print_if_wanted(self, record: PassRecord) -> None:
        if "all" in self.print_ir_after or record.name in self.print_ir_after:
            text = record.module.text(locations=self.locations)
            print(f"// -----// IR Dump After {record.name} //----- //\n{text}", file=sys.stderr)

    def _compile(
        self,
        module: Module,
        title: str,
        *,
        shows_progress: bool,
        earlier: dict[Hashable, Executable] | None = None,
    ) -> Executable | None:
        """Compile for the target, if there is one. `earlier` holds the executables that a batch can reuse."""
        if not self.target:
            return None
        from hlopass.compiling import Program
        from hlopass.render import report_text

        if self.print_ir_after:  # A cache hit would skip the passes that prepare the module for XLA.
            Program(module, Target.parse(self.target), self._print_if_wanted).for_xla()
        identity = None if earlier is None else Program(module, Target.parse(self.target)).identity
        if earlier and identity in earlier:
            executable = earlier[identity]._as_compiled_from(module)
        else:
            with progress(lambda: f"compiling for {self.target}") if shows_progress else nullcontext():
                executable = hlopass.compile(module, verbose=self.verbose, **self._compiler)
        if earlier is not None:
            earlier[identity] = executable
        print(report_text(title, {executable.report.target: executable.report}), file=sys.stderr)
        return executable

    def _write(self, module: Module, output: str | None) -> None:
        if self.bytecode or names_bytecode(output or ""):
            _emit(module.bytecode(), output)
        else:
            _emit(module._verified_text(locations=self.locations).encode(), output)


def _names_executable(output: str | None) -> bool:
    return output is not None and output.lower().endswith(".hlox")


def _emit(data: bytes, output: str | None) -> None:
    if output is None or output == "-":
        click.echo(data, nl=False)
    else:
        with atomic_write(output) as stream:
            stream.write(data)
