"""Writes a module's shardings as the globs that `hlopass.torch` takes."""

from __future__ import annotations

import re

from hlopass.analysis import Role, Roles
from hlopass.ir import Module
from hlopass.sharding import Sharding, sharding_of
from hlopass.support import matches_glob

Spec = tuple[str | tuple[str, ...] | None, ...]


def globs_of(module: Module) -> dict[str, Spec]:
    """One glob serves all layers if they agree. An optimizer's state needs none, as it follows its weight."""
    roles = Roles.of(module)
    with module.main.batch():
        specs = {
            port.name or f"arg{port.index}": _spec(sharding_of(port))
            for port in module.main.inputs
            if roles[port] is not Role.OPTIMIZER_STATE
        }
    by_glob = dict[str, list[str]]()
    for name in filter(specs.__getitem__, specs):
        by_glob.setdefault(re.sub(r"\d+(?![^\W_])", "*", name), []).append(name)
    globs: dict[str, Spec] = {}
    for glob, names in by_glob.items():
        agree = len({spec for name, spec in specs.items() if matches_glob(name, glob)}) == 1
        globs |= {glob: specs[names[0]]} if agree and names[1:] else {name: specs[name] for name in names}
    return globs


def _spec(sharding: Sharding | None) -> Spec:
    names = [tuple(axis.name for axis in dim.axes) for dim in (sharding.dims if sharding else ())]
    return tuple(each if each[1:] else each[0] if each else None for each in names) if any(names) else ()
