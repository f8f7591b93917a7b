"""Traces a Python function to a module, on an abstract mesh and without any device of the platform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from jaxlib.mlir import ir

from hlopass.errors import HlopassError
from hlopass.formats import parse_into
from hlopass.ir import Module
from hlopass.pipeline import summary, user_frames
from hlopass.sharding import NUM_PARTITIONS, Mesh


def lower(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *,
    context: ir.Context,
    source: str,
    platform: str,
    x64: bool,
    ambient: Any = None,
    manual_axes: frozenset[str] = frozenset(),
    donated: Sequence[int] = (),
) -> Module:
    """Lower under the abstract mesh `ambient`.

    With `manual_axes`, `function` sees one device's part, and is wrapped in a stand-in manual region.
    """
    import jax

    from hlopass.compat import tracing

    if manual_axes:
        whole = jax.sharding.PartitionSpec()
        function = jax.shard_map(
            function, in_specs=whole, out_specs=whole, axis_names=manual_axes, check_vma=False
        )
    with (
        tracing.off_the_accelerators(ambient.size if ambient else 1),
        tracing.tracing_settings(x64=x64),
        tracing.shard_maps_that_forget(),
        tracing.use_abstract_mesh(ambient) if ambient else nullcontext(),
    ):
        traced = jax.jit(function, keep_unused=True, donate_argnums=tuple(donated)).trace(*arguments)
        lowered = tracing.lower_without_callbacks(traced, platform)
    if lowered is None:
        raise HlopassError("calls back into Python, as jax.debug.print does, which a module cannot carry")
    module = parse_into(context, tracing.bytecode_of(lowered), source)
    if module.attributes.get(NUM_PARTITIONS) == 1:  # JAX counts only the devices of the arguments' shardings.
        del module.attributes[NUM_PARTITIONS]
    return module


def raised_by_user(error: BaseException, mesh: Mesh | None) -> HlopassError:
    notes = user_frames(error)
    if any(word in str(error).lower() for word in ("mesh", "axis name", "shard_map")):
        notes.append(_describe_host(mesh))
    cause = summary(error).partition("\n--------------------\nFor simplicity, JAX")[0]
    return HlopassError(f"raised {cause}", notes=notes)


def _describe_host(mesh: Mesh | None) -> str:
    if mesh is None:
        return "the host has no mesh; pass --mesh to give it one"
    advice = ", which was inferred; pass --mesh to name its axes" if mesh.is_inferred else ""
    return f"the host's mesh is {mesh}{advice}"
