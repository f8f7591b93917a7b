"""Traces a Python function to a module, on an abstract mesh and without any device of the platform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
from jaxlib.mlir import ir

from hlopass._errors import HlopassError
from hlopass.annotations._survey import NUM_PARTITIONS
from hlopass.ir import Module
from hlopass.ir._reading import parse_into
from hlopass.jax import _compat
from hlopass.pipeline._user_code import summary, user_frames
from hlopass.sharding._mesh import Mesh


def lower(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *,
    context: ir.Context,
    source: str,
    platform: str,
    x64: bool,
    mesh: Mesh | None = None,
    manual_axes: frozenset[str] = frozenset(),
    donated: Sequence[int] = (),
) -> Module:
    """With `manual_axes`, `function` sees one device's part, and is wrapped in a stand-in manual region."""
    ambient = _compat.abstract_mesh(mesh.shape) if mesh else None
    if manual_axes:
        whole = jax.sharding.PartitionSpec()
        function = jax.shard_map(
            function, in_specs=whole, out_specs=whole, axis_names=manual_axes, check_vma=False
        )
    with (
        _compat.off_the_accelerators(mesh.size if mesh else 1),
        _compat.tracing_settings(x64=x64),
        jax.sharding.use_abstract_mesh(ambient) if ambient else nullcontext(),
    ):
        traced = jax.jit(function, keep_unused=True, donate_argnums=tuple(donated)).trace(*arguments)
        lowered = traced.lower(lowering_platforms=(platform,))
    if _compat.has_host_callbacks(lowered):
        raise HlopassError("calls back into Python, as jax.debug.print does, which a module cannot carry")
    module = parse_into(context, _compat.bytecode_of(lowered), source)
    if module.attributes.get(NUM_PARTITIONS) == 1:  # JAX counts only the devices of the arguments' shardings.
        del module.attributes[NUM_PARTITIONS]
    return module


def raised_by_user(error: Exception, mesh: Mesh | None) -> HlopassError:
    notes = user_frames(error)
    if any(word in str(error).lower() for word in ("mesh", "axis name")):
        notes.append(
            f"the host's mesh is {mesh}" if mesh else "the host has no mesh; pass --mesh to give it one"
        )
    cause = summary(error).partition("\n--------------------\nFor simplicity, JAX")[0]
    return HlopassError(f"raised {cause}", notes=notes)
