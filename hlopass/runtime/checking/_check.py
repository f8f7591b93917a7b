"""Runs two modules and compares their results, and finds the first pass that changed them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlopass.compat import xla
from hlopass.compiling import Buffer, artifact_for
from hlopass.errors import HlopassError, ResultsDifferError
from hlopass.ir import Array, Module, dtype_named, require_module
from hlopass.runtime._arrays import is_integer
from hlopass.runtime._executable import Executable
from hlopass.runtime._stacking import unstacked
from hlopass.runtime.checking._first_difference import Execution, describe_parting
from hlopass.runtime.checking._second_opinion import NoSecondOpinion, miscompiled_results
from hlopass.runtime.checking._tolerances import ResultComparison, Tolerances, type_name
from hlopass.runtime.devices import to_host
from hlopass.support import StrPath
from hlopass.targets import Target

_MISCOMPILE_NOTE = "note: the first number is from XLA with its optimizations off, so the fault is XLA's"


Translate = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Adapted:
    """A `module`, and how to call it as the original was called. `check` takes it in place of `after`."""

    module: Module
    arguments: Translate = list
    """It turns the list of the original's arguments into this module's."""
    results: Translate = list
    """It turns the list of this module's results into the original's."""


@dataclass(frozen=True)
class Comparison:
    """What `check` found. It is true if every result agrees, and none says nothing.

    `results` compare the results one by one, unless there is a `signature_difference`. It `differs` if
    anything disagrees, and else `says_nothing` if a result could not have shown a fault. `notes` explain.
    """

    results: tuple[ResultComparison, ...] = ()
    signature_difference: str | None = None
    miscompiles: tuple[str, ...] = ()
    """A line for each result that another of XLA's code paths computes differently from the same module."""
    notes: tuple[str, ...] = ()

    @property
    def differs(self) -> bool:
        is_wrong = self.signature_difference is not None or bool(self.miscompiles)
        return is_wrong or not all(result.agrees for result in self.results)

    @property
    def says_nothing(self) -> bool:
        return not self.differs and (not self.results or any(result.says_nothing for result in self.results))

    def __bool__(self) -> bool:
        return not self.differs and not self.says_nothing

    def __str__(self) -> str:
        lines = [*map(str, self.results), *self.miscompiles, *self.notes]
        return self.signature_difference or "\n".join(lines) or "the modules have no results"


def check(
    before: Module,
    after: Module | Adapted,
    inputs: Sequence[Any] | None = None,
    *,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    target: str = "cpu",
) -> Comparison:
    """Run both modules on simulated CPU devices or on `target`, with `inputs` or with seeded random ones.

    Integers must be equal. Floats must be within `atol + rtol * abs(before)`, where by default `rtol` suits
    the dtype and `atol` the result's magnitudes. If a pass changed the signature, pass `after` as an
    `Adapted`. Another of XLA's code paths gives a second opinion, so that a miscompile of both shows.
    If a result differs, a note names the first line at which the modules part.
    """
    adapter, module = (after, after.module) if isinstance(after, Adapted) else (None, after)
    old, new = compile_afresh(before, target), compile_afresh(module, target)
    return compare(old, new, inputs, seed=seed, rtol=rtol, atol=atol, adapter=adapter)


def compile_afresh(module: Module, target: str = "cpu") -> Executable:
    """Compile without the cache. With it, a fault in the hash would compare an executable with itself."""
    require_module(module)
    return Executable(artifact_for(module, Target.parse(target).attached, cache=False), module.copy())


def compare(
    before: Executable,
    after: Executable,
    inputs: Sequence[Any] | None = None,
    *,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    adapter: Adapted | None = None,
    trusts_before: bool = False,
) -> Comparison:
    """Do `check` for executables. `before` gets a second opinion unless trusted, and `after` if wrong."""
    if adapter is None and (difference := _signature_difference(before, after)):
        return Comparison(signature_difference=difference)
    attempts = [inputs] if inputs is not None else _seeded_inputs(unstacked(before.report.arguments), seed)
    for arrays in attempts:
        copies = [_undonatable(array) for array in arrays]
        old = to_host(before(*copies))
        adapted = adapter.arguments(list(copies)) if adapter else copies
        given = to_host(after(*adapted))
        new = list(map(np.asarray, adapter.results(list(given)))) if adapter else given
        if difference := _type_difference("result", *(list(map(type_name, side)) for side in (old, new))):
            return Comparison(signature_difference=difference)
        pairs = zip(old, new)
        tolerances = Tolerances(rtol, atol, [copy for copy in copies if isinstance(copy, np.ndarray)])
        comparison = Comparison(tuple(tolerances.compare(index, *pair) for index, pair in enumerate(pairs)))
        if not comparison.says_nothing:
            break
    runs = {} if trusts_before else {"before": (before, copies, old)}
    if comparison.differs:
        runs["after"] = after, list(adapted), given
    miscompiles, notes = list[str](), list[str]()
    for name, run in runs.items():
        try:
            miscompiles += [f"{name}, {line}" for line in miscompiled_results(*run, tolerances)]
        except NoSecondOpinion as reason:
            notes.append(f"note: there is no second opinion on the module {name}: {reason}")
    if miscompiles:
        notes.append(_MISCOMPILE_NOTE)
    if comparison.differs:
        parting = describe_parting(Execution(before, copies), Execution(after, adapted), rtol, atol)
        notes.append(f"note: {parting}")
    return replace(comparison, miscompiles=tuple(miscompiles), notes=tuple(notes))


def arguments_for(executable: Executable, inputs: Sequence[Any] | StrPath | None) -> list[Any]:
    """Return arguments that no call can consume: the given ones, those in a file, or random ones."""
    if inputs is None:
        return next(_seeded_inputs(executable.report.arguments, 0))
    if isinstance(inputs, str | os.PathLike):
        return executable._read_inputs(inputs)
    return list(map(_undonatable, inputs))


def _undonatable(array: Any) -> Any:
    """Return a JAX array as NumPy's. One that the first module consumed would be gone for the second."""
    if not hasattr(array, "is_deleted"):
        return array
    return np.asarray(xla.key_data(array))


def _signature_difference(before: Executable, after: Executable) -> str | None:
    a, b = before.report, after.report
    for kind, ours, theirs in (("arg", a.arguments, b.arguments), ("result", a.results, b.results)):
        old, new = ([buffer.type for buffer in unstacked(side)] for side in (ours, theirs))
        if difference := _type_difference(kind, old, new):
            return difference
    return None


def _type_difference(kind: str, old: Sequence[str], new: Sequence[str]) -> str | None:
    if len(old) != len(new):
        return f"the modules have {len(old)} and {len(new)} {kind}s"
    return next((f"{kind} {index}: {x} vs {y}" for index, (x, y) in enumerate(zip(old, new)) if x != y), None)


def _seeded_inputs(buffers: Sequence[Buffer], seed: int) -> Iterator[list[Array]]:
    """Yield random arguments like a network's, and then positive ones, for roots and logarithms."""
    if seed < 0:
        raise HlopassError("the seed must not be negative")
    for positive in (False, True):
        random = np.random.default_rng(seed)
        yield [_random_array(random, buffer, positive=positive) for buffer in buffers]


def _random_array(random: np.random.Generator, buffer: Buffer, *, positive: bool) -> Array:
    dtype, shape = dtype_named(buffer.dtype), buffer.shape
    if dtype == np.bool_ or is_integer(dtype):  # Small, so that they are valid indices and trip counts.
        low, high = (0, 2) if dtype == np.bool_ else (1, 2) if positive else (0, 8)
        return np.asarray(random.integers(low, high, shape)).astype(dtype)
    fan_in = max(shape[-2:]) if len(shape) > 1 and 0 not in shape else 1
    values: Array
    if positive or not shape:
        values = random.uniform(0.25, 1.0, shape) / fan_in
    else:
        values = random.standard_normal(shape, np.float32) / math.sqrt(fan_in)
    if dtype.kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def check_each_pass(snapshots: Sequence[tuple[str, Module]], inputs: str | None, target: str) -> str:
    """Compare the module after each pass with the first that can run: one with unbound sites cannot."""
    reference: tuple[str, Executable] | None = None
    arrays, checked = None, 0
    for index, (name, module) in enumerate(snapshots):
        try:
            executable = compile_afresh(module, target)
        except HlopassError as error:
            if reference is None and index < len(snapshots) - 1:
                continue
            error.notes.append(f"--check could not run the module after '{name}' on the {target.upper()}")
            raise
        if reference is None:
            label = name if index == 0 else f"the module after '{name}', the first that can run"
            reference = label, executable
            arrays = executable._read_inputs(inputs) if inputs else None
            continue
        comparison = compare(reference[1], executable, arrays, trusts_before=checked > 0)
        place = module.error("").location
        lines = [str(result) for result in comparison.results if not result.agrees or result.says_nothing]
        notes = [note.removeprefix("note: ") for note in comparison.notes]
        if comparison.miscompiles:
            message = f"XLA miscompiles the module before or after '{name}'"
            raise ResultsDifferError(message, place, [*comparison.miscompiles, *notes])
        if comparison.differs:
            raise ResultsDifferError(
                f"the pass '{name}' changed the results", place, [*lines, *notes] or [str(comparison)]
            )
        if comparison.says_nothing:
            raise HlopassError(
                "the check says nothing", place, [*lines, "pass --inputs that keep the results finite"]
            )
        checked += 1
    if reference is None or not checked:
        raise snapshots[0][1].error(
            "--check has nothing to compare: the module cannot run before its last pass"
        )
    return f"check: {checked} passes kept the results of {reference[0]}"
