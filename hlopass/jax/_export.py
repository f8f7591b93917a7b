"""A JAX function as a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlopass._errors import HlopassError, unknown_name
from hlopass.annotations._normalizing import normalize
from hlopass.annotations._survey import Style
from hlopass.ir import Module
from hlopass.ir._function import NAME
from hlopass.ir._jaxlib import new_context
from hlopass.sharding._jax import mesh_from_jax
from hlopass.sharding._mesh import Mesh
from hlopass.splicing._mesh_bridge import place_kernel
from hlopass.splicing._sites import Request

Selection = int | str | Collection[int | str]


def export(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    static: Selection = (),
    donate: Selection = (),
    mesh: Any = None,
    platform: str = "tpu",
) -> Module:
    """Lower `function` for `platform`, with no device of it present.

    The arguments are arrays or `jax.ShapeDtypeStruct`s, in any pytrees. The module takes their leaves, in the
    order of the function's parameters and under their names. `static` and `donate` choose arguments by name
    or number; a static one, weights included, is baked in. `mesh` becomes the ambient mesh.
    """
    import jax

    from hlopass.jax._lowering import lower

    arguments = NamedArguments(function, args, kwargs or {})
    statics, donated = arguments.select(static), arguments.select(donate)
    if both := statics & donated:
        raise HlopassError(f"'{min(both)}' cannot be both static and donated")
    names = [name for name in arguments.values if name not in statics]
    dynamic = [arguments.values[name] for name in names]
    ambient = _mesh_of(mesh, jax.tree.leaves(dynamic))
    label = getattr(function, "__name__", "function")
    module = lower(
        lambda *values: arguments.call(function, dict(zip(names, values))),
        jax.tree.map(lambda leaf: _abstract(leaf, ambient), dynamic),
        context=new_context(),
        source=label,
        platform=platform,
        x64=bool(jax.config.jax_enable_x64),
        mesh=ambient,
        donated=[index for index, name in enumerate(names) if name in donated],
    )
    module = (
        place_kernel(module, Request((), {}, module.context, mesh=ambient), is_traced=True)
        if ambient
        else module
    )
    normalize(module, Style.SHARDY, ambient)
    module.attributes["sym_name"] = label
    paths = [
        name + jax.tree_util.keystr(path)
        for name, value in zip(names, dynamic)
        for path, _ in jax.tree.leaves_with_path(value)
    ]
    main = module.main
    with main.batch():
        for port, path in zip(main.inputs[len(main.inputs) - len(paths) :], paths):
            port.attributes[NAME] = path
    return module


def _mesh_of(mesh: Any, leaves: Iterable[Any]) -> Mesh | None:
    if mesh is None:
        mesh = next(
            (leaf.sharding.mesh for leaf in leaves if hasattr(getattr(leaf, "sharding", None), "mesh")), None
        )
    if mesh is None or isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, Mapping):
        return Mesh(mesh)
    converted = mesh_from_jax(mesh)
    return (
        Mesh(converted.axes, np.argsort(np.argsort(converted.devices)).tolist()) if converted.axes else None
    )


def _abstract(leaf: Any, mesh: Mesh | None) -> Any:
    import jax

    from hlopass.jax._compat import abstract_mesh

    if not hasattr(leaf, "shape"):
        return leaf
    sharding = getattr(leaf, "sharding", None)
    if mesh is None or not isinstance(sharding, jax.sharding.NamedSharding):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if tuple(sharding.mesh.shape.items()) != mesh.axes:
        raise HlopassError(
            f"an argument is on the mesh {mesh_from_jax(sharding.mesh)}, and the export on {mesh}"
        )
    kind = sharding.memory_kind if sharding.memory_kind == "pinned_host" else None
    placed = jax.sharding.NamedSharding(abstract_mesh(mesh.shape), sharding.spec, memory_kind=kind)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed)


class NamedArguments:
    """A call's arguments under their parameters' names, in the parameters' order."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise HlopassError(f"cannot call the function, which takes {signature}: {error}") from None
        self.values: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                self.values.update({f"{name}[{index}]": each for index, each in enumerate(value)})
            else:
                self.values.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        self._positional = len(args)

    def select(self, selection: Selection, also: Collection[str] = ()) -> set[str]:
        names, chosen = list(self.values), set()
        for each in [selection] if isinstance(selection, int | str) else selection:
            if isinstance(each, int) and not -len(names) <= each < len(names):
                raise HlopassError(f"there is no argument {each}: the function is given {len(names)}")
            if isinstance(each, str) and each not in names and each not in also:
                raise unknown_name("argument", each, [*names, *also])
            chosen.add(names[each] if isinstance(each, int) else each)
        return chosen

    def call(self, function: Callable[..., Any], replacements: Mapping[str, Any]) -> Any:
        values = list({**self.values, **replacements}.items())
        return function(
            *(value for _, value in values[: self._positional]), **dict(values[self._positional :])
        )
