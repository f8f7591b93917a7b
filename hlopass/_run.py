"""`hlopass.run`: settings in, a rewritten copy out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hlopass._errors import HlopassError, unknown_name
from hlopass.annotations._survey import Style, Survey
from hlopass.backend._targets import Target
from hlopass.ir import MemoryKind, Module
from hlopass.ir._module import require_module
from hlopass.jax._bindings import Binding, Bindings
from hlopass.pipeline._manager import PassRecord, PipelineSpec, build_pipeline, run_passes
from hlopass.pipeline._options import fields_of
from hlopass.pipeline._pass import Pass
from hlopass.sharding._mesh import Mesh

# The pass that a setting brings along when no pass in the pipeline takes it.
_BEFORE = {"arg_types": "refine-shapes", "default_memory_kind": "normalize-memory-kinds", "kernels": "splice"}
_AFTER = {"mesh": "normalize-shardings", "sharding": "normalize-shardings"}


def run(
    module: Module,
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
) -> Module:
    """Run passes on a copy of `module`, and return the copy.

    `pipeline` is a pipeline's name, a string such as `"a,b{option=value}"`, a pass, or a list of those. The
    other arguments are those of `hlopass run`. `bind` takes functions, modules, `jax.export.Exported` objects
    and the strings that `--bind` takes. `target` only chooses the platform that kernels are lowered for.
    """
    require_module(module)
    if sharding is not None and sharding not in list(Style):
        raise unknown_name("sharding style", sharding, [style.value for style in Style])
    with Bindings(bind or {}, Target.parse(target).platform if target else "tpu") as bindings:
        settings = {
            "arg_types": arg_types
            if arg_types is None or isinstance(arg_types, str)
            else ",".join(map(str, arg_types)),
            "default_memory_kind": default_memory_kind and MemoryKind.parse(default_memory_kind),
            "kernels": bindings.kernels or None,
            "mesh": _mesh(mesh, device_ids),
            "sharding": sharding and Style(sharding),
        }
        passes = _passes(pipeline, {name: value for name, value in settings.items() if value is not None})
        if not any(each.name == "normalize-shardings" for each in passes):
            Survey(module)  # Whatever the passes are, a bad sharding must not get as far as XLA.
        result = module.copy()
        run_passes(result, passes, after_pass)
    return result


def _mesh(mesh: Mesh | Mapping[str, int] | str | None, device_ids: Iterable[int] | None) -> Mesh | None:
    if mesh is None:
        if device_ids is not None:
            raise HlopassError("device ids give the order of a mesh, so they need a mesh too")
        return None
    if isinstance(mesh, Mesh):
        return mesh if device_ids is None else Mesh(mesh.axes, device_ids)
    return Mesh.parse(mesh, device_ids) if isinstance(mesh, str) else Mesh(mesh, device_ids)


def _passes(pipeline: PipelineSpec, settings: Mapping[str, Any]) -> list[Pass]:
    passes = build_pipeline(pipeline, settings)
    untaken = settings.keys() - {field.name for each in passes for field in fields_of(type(each))}
    before, after = (
        build_pipeline(
            list(dict.fromkeys(name for setting, name in table.items() if setting in untaken)), settings
        )
        for table in (_BEFORE, _AFTER)
    )
    return [*before, *passes, *after]
