"""`jax.jit`, with passes that may stack the arguments of repeated layers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from hlopass.compat.tracing import has_callbacks, tracing_context, tracing_settings
from hlopass.compiling import advised_options
from hlopass.errors import HlopassError
from hlopass.formats import parse
from hlopass.ir import STACKED_FROM, Module, Port
from hlopass.jax._call import as_function
from hlopass.jax._export import NamedArguments
from hlopass.jax._placing import Placing, placement
from hlopass.jax._rows import Row, plain, rows_of, stack_of
from hlopass.kernels import static_key
from hlopass.runtime import numbers_before_stacking
from hlopass.targets import Target


class Jitted:
    def __init__(
        self,
        function: Callable[..., Any],
        rewrite: Callable[..., Module],
        options: Mapping[str, Any],
        place: Placing | None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._rewrite, self._place = function, rewrite, place
        self._compiler_options = dict(options.get("compiler_options") or {})
        self._statics = [
            options[name] for name in ("static_argnums", "static_argnames") if options.get(name) is not None
        ]
        self._jitted = jax.jit(function, **{**options, "keep_unused": True})
        self._programs: dict[Hashable, _Program] = {}

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, parameters = (
            NamedArguments(self._function, args, kwargs),
            inspect.signature(self._function).parameters,
        )
        statics = {name for each in self._statics for name in arguments.select(each, also=parameters)}
        positional = list(arguments.values)[: len(args)]
        # This is the order in which JAX passes the leaves.
        names = [name for name in (*positional, *sorted(kwargs)) if name not in statics]
        leaves, tree = jax.tree.flatten([arguments.values[name] for name in names])
        if any(isinstance(each, jax.core.Tracer) for each in leaves):
            return self._jitted(*args, **kwargs)
        fixed = {name: each for name, each in arguments.values.items() if name in statics}
        call = (tree, *names, static_key(fixed), jax.sharding.get_abstract_mesh(), tracing_context())

        def lower() -> Any:
            return self._lower(arguments, dict(zip(names, tree.unflatten(map(_abstract, leaves)))))

        if self._place:
            leaves = self._place(leaves, (*call, *map(_type, leaves)), lambda: parse(lower()))
        if (key := (*call, *map(_kind, leaves))) not in self._programs:
            lowered, target = lower(), Target.parse(_target_of(leaves))
            options = {**advised_options(target), **self._compiler_options}
            self._programs[key] = _Program(
                self._rewrite(parse(lowered), target=target.name), lowered.out_info, options
            )
        return self._programs[key](leaves)

    def _lower(self, arguments: NamedArguments, abstract: Mapping[str, Any]) -> Any:
        with tracing_settings(x64=jax.config.jax_enable_x64):
            lowered = arguments.call(self._jitted.trace, abstract).lower()
        if has_callbacks(lowered):
            raise HlopassError(
                "the function calls back into Python, which a module cannot carry",
                notes=["hlopass.jax.intercept keeps callbacks"],
            )
        return lowered


class _Program:
    """The rewritten function for one kind of call."""

    def __init__(self, module: Module, results: Any, compiler_options: Mapping[str, Any]) -> None:
        self._results, self._tree = jax.tree.flatten(results)
        inputs, outputs = module.main.inputs, module.main.outputs
        self._inputs, self._outputs = (
            list(zip(map(_layers_of, ports), numbers_before_stacking(list(map(_layers_of, ports)))))
            for ports in (inputs, outputs)
        )
        self._donated = [port.index for port in inputs if port.is_donated]
        call = as_function(module)

        def flat(*arrays: Any) -> list[Any]:
            given = call(*arrays)
            return list(given) if isinstance(given, tuple) else [given]

        self._call = jax.jit(
            flat, donate_argnums=self._donated, compiler_options=dict(compiler_options) or None
        )

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arrays = [
            stack_of([leaves[each] for each in numbers]) if layers else plain(leaves[numbers[0]])
            for layers, numbers in self._inputs
        ]
        # A donated layer that was copied into a new stack is given up, as it would have been to JAX.
        for layers, _ in map(self._inputs.__getitem__, self._donated):
            for leaf in map(leaves.__getitem__, layers or ()):
                if isinstance(leaf, jax.Array) and not isinstance(leaf, Row):
                    leaf.delete()
        found: dict[int, Any] = {}
        for (layers, numbers), array in zip(self._outputs, self._call(*arrays)):
            found.update(zip(numbers, rows_of(array) if layers else [array]))
        return self._tree.unflatten(_as(wanted, found[index]) for index, wanted in enumerate(self._results))


def _layers_of(port: Port) -> tuple[int, ...] | None:
    return tuple(port.attributes.get(STACKED_FROM, ())) or None


def _as(wanted: Any, array: Any) -> Any:
    """A module gives a typed key as its data."""
    if not jax.dtypes.issubdtype(wanted.dtype, jax.dtypes.prng_key):
        return array
    return jax.random.wrap_key_data(plain(array), impl=jax.random.key_impl(jax.numpy.zeros((), wanted.dtype)))


def _type(leaf: Any) -> Hashable:
    aval = jax.typeof(leaf)
    return aval.shape, aval.dtype, aval.weak_type


def _kind(leaf: Any) -> Hashable:
    """A result's spec may be spelled with or without its last Nones, and that must not compile again."""
    sharding = placement(leaf)
    spec = sharding and {dim: axes for dim, axes in enumerate(sharding.spec) if axes}
    return _type(leaf), *((sharding.mesh, *spec.items()) if spec else ())


def _abstract(leaf: Any) -> Any:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=placement(leaf), weak_type=aval.weak_type)


def _target_of(leaves: Sequence[Any]) -> str:
    placed = (each.sharding for each in leaves if isinstance(each, jax.Array))
    return str(
        next((device.platform for each in placed for device in each.device_set), jax.default_backend())
    )
