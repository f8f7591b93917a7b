"""`jax.jit`, with passes that may stack the arguments of repeated layers.

JAX traces, lowers, compiles and calls the function as it always does. Only its module is exchanged.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils

from hlopass.compat import lowerings
from hlopass.compat.lowerings import JaxLowering
from hlopass.errors import HlopassError
from hlopass.formats import parse
from hlopass.ir import Module, Port
from hlopass.jax._program import Rewriter, RewrittenProgram
from hlopass.jax._rows import Row
from hlopass.sharding import Mesh, sharding_of
from hlopass.targets import Target


class JittedFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        rewriter: Rewriter,
        options: Mapping[str, Any],
        place: AutoPlacement | None,
    ) -> None:
        self._jitted = jax.jit(function, **options)
        functools.update_wrapper(self, function, updated=())
        self._rewriter, self._place = rewriter, place
        self._static_numbers, self._static_names = lowerings.static_arguments(self._jitted)
        self._programs: dict[Hashable, RewrittenProgram | None] = {}
        self._dispatch = lowerings.native_dispatcher(self._jitted, self._call)
        lowerings.clear_with_jax(self)

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if lowerings.is_transforming() or _is_debugging():
            return self._jitted(*args, **kwargs)
        return self._dispatch(*args, **kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the result, and the shortcut by which calls like this one no longer come here, if any."""
        call = _Call(args, kwargs, self._static_numbers, self._static_names)
        try:
            kind, leaves = call.kind(), call.leaves
        except (AttributeError, OverflowError, TypeError, ValueError):
            # JAX says which argument it cannot take and why, or else knows a type of the user's own.
            return self._jitted(*args, **kwargs), None
        if self._place:
            leaves = self._place(leaves, kind, lambda: call.trace(self._jitted, call.leaves).lower())
        if (key := (kind, *_placements(leaves))) not in self._programs:
            self._programs[key] = RewrittenProgram.of(call.trace(self._jitted, leaves), self._rewriter)
        if not (program := self._programs[key]):
            return self._jitted(*args, **kwargs), None
        result = program(leaves)
        return result, None if self._place else program.shortcut(leaves, result)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return _Traced(self._jitted.trace(*args, **kwargs), self._rewriter)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._programs.clear()
        self._dispatch = lowerings.native_dispatcher(self._jitted, self._call)
        self._jitted.clear_cache()

    cache_clear = clear_cache
    """This is the name that `jax.clear_caches` calls."""


class _Traced:
    """JAX's `Traced`, whose `lower` runs the passes. They keep the signature, which the caller relies on."""

    def __init__(self, traced: Any, rewriter: Rewriter) -> None:
        self._traced, self._rewriter = traced, rewriter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)

    def lower(self, **options: Any) -> Any:
        return self._rewriter.rewritten(self._traced.lower(**options), may_stack=False)[0]


class _Call:
    """The arguments of one call, as the static ones and the leaves of the others in JAX's order."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], numbers: Sequence[int], names: Sequence[str]
    ) -> None:
        positions = sorted({number + len(args) if number < 0 else number for number in numbers})
        self._static_args = {at: args[at] for at in positions if 0 <= at < len(args)}
        self._static_kwargs = {name: kwargs[name] for name in names if name in kwargs}
        self.leaves, self._tree = jax.tree.flatten(
            (
                [None if at in self._static_args else value for at, value in enumerate(args)],
                {name: value for name, value in kwargs.items() if name not in self._static_kwargs},
            )
        )

    def kind(self) -> tuple[Any, ...]:
        """Return all that decides how the function is traced. It raises if JAX would refuse an argument."""
        if any(
            issubclass(kind, jax.ShapeDtypeStruct | jax.core.Tracer) for kind in set(map(type, self.leaves))
        ):
            raise TypeError("an argument has no value")
        statics = (*self._static_args.items(), *self._static_kwargs.items())
        kind: tuple[Any, ...] = (
            self._tree,
            lowerings.settings_key(),
            *((name, type(value), value) for name, value in statics),
            *((aval.shape, aval.dtype, aval.weak_type, type(aval)) for aval in map(jax.typeof, self.leaves)),
        )
        hash(kind)
        return kind

    def trace(self, jitted: Any, leaves: Sequence[Any]) -> Any:
        args, kwargs = self._tree.unflatten(map(_unread, leaves))
        args = [self._static_args.get(at, value) for at, value in enumerate(args)]
        return jitted.trace(*args, **kwargs, **self._static_kwargs)


def _is_debugging() -> bool:
    """Whether a setting has JAX run the function op by op, always or once it has met a NaN."""
    return any(getattr(jax.config, f"jax_{name}") for name in ("disable_jit", "debug_nans", "debug_infs"))


def _unread(leaf: Any) -> Any:
    """Return a leaf to trace on. A row is only described, since JAX would copy it out of its stack."""
    if not isinstance(leaf, Row):
        return leaf
    sharding = leaf.sharding if lowerings.is_committed(leaf.stack) else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)


def _placements(leaves: Sequence[Any]) -> tuple[Hashable, Hashable]:
    """Return the devices that a call runs on, and how its leaves lie on them.

    A step's results must have the key of its arguments, or the passes would run twice. So a leaf that is
    replicated counts as one that is not committed.
    """
    homes, splits = set[Hashable](), list[Hashable]()
    for index, leaf in enumerate(leaves):
        array, stacked_dims = (leaf.stack, 1) if type(leaf) is Row else (leaf, 0)
        if lowerings.is_committed(array):
            home, split = lowerings.placement_key(array, stacked_dims)
            homes.add(home)
            if split:
                splits.append((index, split))
    return frozenset(homes), tuple(splits)


class AutoPlacement:
    """Puts the arguments that are on no mesh yet where `auto-shard` wants them.

    `choose(module, mesh=, target=)` returns the module with a sharding on each argument.
    """

    def __init__(self, mesh: Any, choose: Callable[..., Module]) -> None:
        self._mesh, self._choose = mesh, choose
        self._chosen: dict[Hashable, dict[int, Any]] = {}

    def __call__(self, leaves: Sequence[Any], key: Hashable, lower: Callable[[], Any]) -> list[Any]:
        """Return the leaves, all placed. The choice is made once a key, and results come back in place."""
        placed = list(leaves)
        if not (unplaced := [index for index, leaf in enumerate(leaves) if placement(leaf) is None]):
            return placed
        if key not in self._chosen:
            self._chosen[key] = self._shardings(lower(), self._jax_mesh(leaves), len(leaves))
        wanted = [self._chosen[key][index] for index in unplaced]
        for index, array in zip(unplaced, jax.device_put([leaves[index] for index in unplaced], wanted)):
            placed[index] = array
        return placed

    def _shardings(self, lowered: Any, mesh: Any, count: int) -> dict[int, Any]:
        """Return the sharding of each leaf. One that the function does not read is replicated."""
        target = Target.parse(mesh.devices.flat[0].platform)
        module = self._choose(parse(lowered), mesh=Mesh(dict(mesh.shape)), target=target)
        lowering = JaxLowering(lowered)
        ports = zip(lowering.kept, module.main.inputs[lowering.tokens :])
        specs = {number - len(lowering.constants): _spec(port) for number, port in ports}
        return {index: jax.NamedSharding(mesh, specs.get(index, jax.P())) for index in range(count)}

    def _jax_mesh(self, leaves: Sequence[Any]) -> Any:
        """Return the mesh with automatic axes, whatever the user's are, for XLA to shard activations."""
        mesh = self._mesh or next((placed.mesh for placed in map(placement, leaves) if placed), None)
        if mesh is None:
            raise HlopassError('shardings="auto" chooses among the axes of a mesh, so it needs a mesh too')
        if not isinstance(mesh, Mapping):
            return jax.sharding.Mesh(mesh.devices, mesh.axis_names)
        if (count := math.prod(mesh.values())) > jax.device_count():
            raise HlopassError(f"the mesh has {count} devices, and JAX has only {jax.device_count()}")
        return jax.sharding.Mesh(
            mesh_utils.create_device_mesh([*mesh.values()], jax.devices()[:count]), [*mesh]
        )


def placement(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


def _spec(port: Port) -> Any:
    """Return a port's spec without its last Nones, since a typed key has one dimension fewer."""
    sharding = sharding_of(port)
    entries = [tuple(axis.name for axis in dim.axes) or None for dim in (sharding.dims if sharding else ())]
    while entries and not entries[-1]:
        entries.pop()
    return jax.P(*entries)
