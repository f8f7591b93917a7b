"""`hlopass.run`: settings in, a rewritten copy out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hlopass.analysis import Survey
from hlopass.composites import Attention
from hlopass.errors import HlopassError, unknown_name
from hlopass.formats import is_jax_program, parse
from hlopass.ir import MemoryKind, Module, require_module
from hlopass.kernels import Binding, Bindings
from hlopass.manager import Observer, PassManager, run_within_limit
from hlopass.pipeline import Context, PassRecord, PipelineSpec, PipelineStage, build_pipeline, memory_limit_of
from hlopass.sharding import Mesh, Style
from hlopass.targets import Target

if TYPE_CHECKING:
    from jax.export import Exported
    from jax.stages import Lowered

    from hlopass.estimating import Estimate


def run(
    module: Module | Lowered | Exported,
    pipeline: PipelineSpec = "bridge",
    *,
    bind: Mapping[str, Binding] | None = None,
    mesh: Mesh | Mapping[str, int] | str | None = None,
    device_ids: Iterable[int] | None = None,
    sharding: str | None = None,
    default_memory_kind: MemoryKind | str | None = None,
    arg_types: str | Sequence[str] | None = None,
    target: str | None = None,
    after_pass: Callable[[PassRecord], None] | None = None,
    memory: int | str | None = None,
    slices: int = 1,
    options: Mapping[str, bool | int | float | str] | None = None,
    cache: bool = True,
) -> Module:
    """Run passes on a copy of `module`, and return the copy. It may also be JAX's `Lowered` or `Exported`.

    `pipeline` is a pipeline's name, a string such as `"a,b{option=value}"`, a pass, or a list of those. The
    other arguments are those of `hlopass run`. `bind` takes functions, modules, `jax.export.Exported` objects
    and the strings that `--bind` takes. No executable is made for `target`; the passes see it, and kernels
    are lowered for its platform. `memory` is `"least"`, a number of bytes, or a size such as `"40G"`. If the
    target's compiler needs more than that size for every schedule, it raises `DoesNotFitError`. `slices`,
    `options` and `cache` are those of `compile`, for when the compiler is asked.
    """
    module = parse(module) if is_jax_program(module) else module
    require_module(module)
    if sharding is not None and sharding not in list(Style):
        raise unknown_name("sharding style", sharding, [style.value for style in Style])
    chosen = Target.parse(target, slices) if target else None
    with Bindings(bind or {}, chosen.platform if chosen else "tpu") as bindings:
        settings = Context(
            module,
            chosen,
            bindings.kernels,
            _mesh(mesh, device_ids),
            Style(sharding) if sharding else None,
            MemoryKind.parse(default_memory_kind or MemoryKind.DEVICE),
            arg_types if arg_types is None or isinstance(arg_types, str) else ",".join(map(str, arg_types)),
            memory_limit_of(memory),
        )
        return rewritten(settings, pipeline, after_pass, slices=slices, options=options, cache=cache)


def rewritten(
    settings: Context, pipeline: PipelineSpec, observe: Observer | None = None, **of_compiler: Any
) -> Module:
    """Return a copy of `settings.module` after a pipeline. `of_compiler` are arguments for `estimate`."""

    def judge(module: Module, target: str) -> Estimate:
        from hlopass.estimating import estimate

        return estimate(module, target, **of_compiler)

    manager = PassManager(replace(settings, module=settings.module.copy()), observe)
    stages = _with_implied_passes(build_pipeline(pipeline), settings)
    if not any(stage.name == "normalize-shardings" for stage in stages):
        Survey.of(manager.module)  # Whatever the passes are, a bad sharding must not get as far as XLA.
    return run_within_limit(manager, stages, judge).module


def choose_shardings(module: Module, mesh: Mesh, target: Target | None, memory: int | None) -> Module:
    """Run `auto-shard` on a module in place. The limit guides it, and is kept by the passes that follow."""
    PassManager(Context(module, target, requested_mesh=mesh, requested_memory=memory)).run(
        build_pipeline("auto-shard")
    )
    return module


def _mesh(mesh: Mesh | Mapping[str, int] | str | None, device_ids: Iterable[int] | None) -> Mesh | None:
    if mesh is None:
        if device_ids is not None:
            raise HlopassError("device ids give the order of a mesh, so they need a mesh too")
        return None
    if isinstance(mesh, Mesh):
        return mesh if device_ids is None else Mesh(mesh.axes, device_ids)
    return Mesh.parse(mesh, device_ids) if isinstance(mesh, str) else Mesh(mesh, device_ids)


def _with_implied_passes(stages: list[PipelineStage], settings: Context) -> list[PipelineStage]:
    """Add the pass that acts on each setting, if the pipeline lacks it."""
    present = {stage.name for stage in stages}
    before = {
        "refine-shapes": settings.arg_types is not None,
        "normalize-memory-kinds": settings.default_memory_kind is not MemoryKind.DEVICE,
        "splice": bool(settings.kernels),
    }
    after = {
        "lower-attention": any(name in Attention.names for name in settings.kernels),
        "normalize-shardings": bool(settings.style or (settings.requested_mesh and "splice" not in present)),
    }
    first, last = (
        build_pipeline([name for name, is_wanted in table.items() if is_wanted and name not in present])
        for table in (before, after)
    )
    return [*first, *stages, *last]
