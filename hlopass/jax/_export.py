"""A JAX function as a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlopass.compat.mlir import new_context
from hlopass.errors import HlopassError, unknown_name
from hlopass.ir import NAME, MemoryKind, Module
from hlopass.kernels import lower
from hlopass.pipeline import KernelRequest
from hlopass.sharding import Mesh, Style, mesh_from_jax
from hlopass.transforms import mark_jax_step, normalize_shardings
from hlopass.transforms.splicing import place_kernel

Selection = int | str | Collection[int | str]

_PLATFORMS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "rocm": "rocm", "tpu": "tpu"}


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

    if platform not in _PLATFORMS:
        raise unknown_name("platform", platform, _PLATFORMS)
    arguments = NamedArguments(function, args, kwargs or {})
    statics = arguments.select(static, also=inspect.signature(function).parameters)
    donated = arguments.select(donate)
    if both := statics & donated:
        raise HlopassError(f"'{min(both)}' cannot be both static and donated")
    names = [name for name in arguments.values if name not in statics]
    dynamic = [arguments.values[name] for name in names]
    leaves = [
        (name + jax.tree_util.keystr(path), leaf)
        for name, value in zip(names, dynamic)
        for path, leaf in jax.tree.leaves_with_path(value)
    ]
    mesh, ambient = _meshes(mesh, [leaf for _, leaf in leaves])
    abstract = jax.tree.structure(dynamic).unflatten(_abstract(*named, ambient) for named in leaves)
    label = getattr(function, "__name__", "function")
    try:
        module = lower(
            lambda *values: arguments.call(function, dict(zip(names, values))),
            abstract,
            context=new_context(),
            source=label,
            platform=_PLATFORMS[platform],
            x64=bool(jax.config.jax_enable_x64),
            ambient=ambient,
            donated=[index for index, name in enumerate(names) if name in donated],
        )
        if mesh:
            module = place_kernel(module, KernelRequest((), {}, module.context, mesh=mesh), is_traced=True)
    except HlopassError as error:
        error.message = f"'{label}' {error.message}"
        raise
    normalize_shardings(module, Style.SHARDY, mesh)
    module.attributes["sym_name"] = label
    main = module.main
    with main.batch():
        for port, (path, leaf) in zip(reversed(main.inputs), reversed(leaves)):  # Tokens come first.
            port.attributes[NAME] = path
            if kind := _host_memory_kind(leaf):  # jax 0.7.1 leaves it out on an abstract mesh.
                port.memory_kind = kind
    mark_jax_step(module)
    return module


def _meshes(given: Any, leaves: Iterable[Any]) -> tuple[Mesh | None, Any]:
    """The module's mesh, and the abstract one to trace under, whose axes may be explicit."""
    import jax

    from hlopass.compat.tracing import abstract_mesh

    shardings = (getattr(leaf, "sharding", None) for leaf in leaves)
    in_use = [sharding.mesh for sharding in shardings if isinstance(sharding, jax.sharding.NamedSharding)]
    in_use = [used for used in (*in_use, jax.sharding.get_abstract_mesh()) if not used.empty]
    if given is None and not in_use:
        return None, None
    if isinstance(given, Mesh):
        mesh = given
    elif isinstance(given, Mapping | str):
        mesh = Mesh.parse(given) if isinstance(given, str) else Mesh(given)
    else:
        in_use = in_use if given is None else [given]
        own = mesh_from_jax(in_use[0])
        mesh = Mesh(own.axes, np.argsort(np.argsort(own.devices)).tolist())  # A module counts devices from 0.
    alike = (used.abstract_mesh for used in in_use if tuple(used.shape.items()) == mesh.axes)
    return mesh, next(alike, abstract_mesh(mesh.shape))


def _abstract(name: str, leaf: Any, ambient: Any) -> Any:
    import jax

    if isinstance(leaf, int | float | complex):
        return leaf
    if not hasattr(leaf, "shape"):
        raise HlopassError(f"'{name}' is a {type(leaf).__name__} and not an array; make it static")
    if not all(isinstance(size, int) for size in leaf.shape):
        raise HlopassError(
            f"'{name}' has the symbolic shape {leaf.shape}",
            notes=["hlopass reads what jax.export makes of it"],
        )
    sharding = getattr(leaf, "sharding", None)
    kind = "pinned_host" if _host_memory_kind(leaf) else None
    if isinstance(sharding, jax.sharding.NamedSharding) and not sharding.mesh.empty:
        if tuple(sharding.mesh.shape.items()) != tuple(ambient.shape.items()):
            own, chosen = Mesh(sharding.mesh.shape), Mesh(ambient.shape)
            raise HlopassError(f"'{name}' is on the mesh {own}, and the export on {chosen}")
        sharding = jax.sharding.NamedSharding(ambient, sharding.spec, memory_kind=kind)
    elif kind is None:
        sharding = None
    elif ambient:
        sharding = jax.sharding.NamedSharding(ambient, jax.sharding.PartitionSpec(), memory_kind=kind)
    is_weak = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=is_weak)


def _host_memory_kind(leaf: Any) -> MemoryKind | None:
    """Return `pinned_host` for a leaf that is there. `unpinned_host` is older jax's name for a CPU's own."""
    kind = getattr(getattr(leaf, "sharding", None), "memory_kind", None)
    return MemoryKind.PINNED_HOST if kind == "pinned_host" else None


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
                self.values.update({f"{name}[{index}]": element for index, element in enumerate(value)})
            else:
                self.values.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        self._positional = len(args)

    def select(self, selection: Selection, also: Collection[str] = ()) -> set[str]:
        names, chosen = list(self.values), set()
        for choice in [selection] if isinstance(selection, int | str) else selection:
            if isinstance(choice, int) and not -len(names) <= choice < len(names):
                raise HlopassError(f"there is no argument {choice}: the function is given {len(names)}")
            if isinstance(choice, str) and choice not in names and choice not in also:
                raise unknown_name("argument", choice, [*names, *also])
            chosen.add(names[choice] if isinstance(choice, int) else choice)
        return chosen

    def call(self, function: Callable[..., Any], replacements: Mapping[str, Any]) -> Any:
        values = list({**self.values, **replacements}.items())
        return function(
            *(value for _, value in values[: self._positional]), **dict(values[self._positional :])
        )
