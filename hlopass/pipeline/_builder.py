"""Turns what a user gives as a pipeline into a flat list of stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hlopass.compat import mlir
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.pipeline._context import Context
from hlopass.pipeline._directives import ChooseSchedule
from hlopass.pipeline._options import instantiate
from hlopass.pipeline._pass import Pass, PipelineStage
from hlopass.pipeline._registry import Pipeline, lookup, unknown_pass
from hlopass.pipeline._syntax import parse_pipeline

PipelineSpec = str | PipelineStage | type[Pass] | Sequence[str | PipelineStage | type[Pass]]


def build_pipeline(spec: PipelineSpec) -> list[PipelineStage]:
    """Return the stages of a pipeline string, a pass, a pass's class, or a list of those."""
    if isinstance(spec, PipelineStage):
        return _expanded(spec)
    if isinstance(spec, type) and issubclass(spec, Pass):
        return _expanded(instantiate(spec, {}))
    if isinstance(spec, str):
        return [stage for name, options in parse_pipeline(spec) for stage in build_stages(name, options)]
    if not isinstance(spec, Sequence):
        raise TypeError(f"a pipeline is a string, a Pass, a pattern or a list of those, not {spec!r}")
    return [stage for part in spec for stage in build_pipeline(part)]


def build_stages(name: str, options: Mapping[str, str], within: tuple[str, ...] = ()) -> list[PipelineStage]:
    """Return the stages that one name stands for. `within` names the pipelines that are being expanded."""
    if (found := lookup(name)) is None:
        return [_native_pass(name, options)]
    if not isinstance(found, Pipeline):
        return _expanded(instantiate(found, options))
    if name in within:
        raise HlopassError(f"the pipeline '{name}' contains itself")
    steps = [step for text in found.steps for step in parse_pipeline(text)]
    overrides = []
    for key, text in options.items():
        owner, _, option = key.partition(".")
        owners = [step for step in steps if step.name == owner]
        if not option or not (owners or ChooseSchedule.name in dict(steps)):
            raise HlopassError(
                f"the pipeline '{name}' takes no options but those of its passes",
                notes=[f"write PASS.OPTION=VALUE, where PASS is one of {', '.join(dict(steps))}"],
            )
        for step in owners:
            step.options[option] = text
        if not owners:
            overrides.append((owner, option, text))
    return [
        replace(stage, overrides=(*stage.overrides, *overrides))
        if isinstance(stage, ChooseSchedule)
        else stage
        for step in steps
        for stage in build_stages(step.name, step.options, (*within, name))
    ]


def _expanded(stage: PipelineStage) -> list[PipelineStage]:
    steps = stage.steps() if isinstance(stage, Pass) else [stage]
    return [built for step in steps for built in ([stage] if step is stage else build_pipeline(step))]


@dataclass(frozen=True)
class _NativePass(Pass):
    """One of jaxlib's own passes, such as `canonicalize` or `sdy-close-shardings`."""

    text: str

    def apply(self, module: Module, context: Context) -> bool:
        module.run_native_passes(self.text)
        return True

    def __str__(self) -> str:
        return self.text


def _native_pass(name: str, options: Mapping[str, str]) -> Pass:
    """Return jaxlib's pass of a name that neither hlopass nor the user has defined."""
    listed = " ".join(
        f"{option}={value}" if value.isalnum() else f"{option}={{{value}}}"
        for option, value in options.items()
    )
    made = _NativePass(f"{name}{{{listed}}}" if options else name)
    try:
        mlir.parse_native_pipeline(made.text, mlir.new_context())
    except ValueError as error:
        if "does not refer to a registered pass" in str(error):
            raise unknown_pass(name) from None
        raise HlopassError(f"cannot set up jaxlib's pass '{name}': {str(error).splitlines()[0]}") from None
    object.__setattr__(made, "name", name)
    return made
