"""Shardings that are given as globs over the names of arguments and weights."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from hlopass.errors import HlopassError, unknown_name
from hlopass.ir import Module
from hlopass.sharding import SHARDY, Mesh, Sharding, Style, declare_mesh, meshes_of, set_shardings
from hlopass.support import matches_glob
from hlopass.torch.tracing import Input

_LOG = logging.getLogger("hlopass.torch")
Spec = Sequence[str | Sequence[str] | None]
Globs = Mapping[str, Spec] | Literal["auto"]


def shard_inputs(
    module: Module,
    inputs: Sequence[Input],
    globs: Mapping[str, Spec],
    mesh: Mesh | None,
    *,
    is_complete: bool,
) -> None:
    """Write the globs' shardings. An optimizer's state takes that of its weight, if it has its shape."""
    if isinstance(globs, str):
        raise HlopassError(f"shardings must map globs to axes, or be 'auto', and is '{globs}'")
    chosen = _shardings_by_glob(globs, inputs, mesh, is_complete=is_complete)
    if mesh and chosen and mesh not in meshes_of(module).values():
        declare_mesh(module, mesh)
    numbers = {id(input.tensor): index for index, input in enumerate(inputs)}
    with module.scope(), module.main.batch():
        ports = module.main.inputs
        for index, (port, input) in enumerate(zip(ports, inputs)):
            if input.leader is not input.tensor:
                index = numbers[id(input.leader)]
            if index in chosen:
                set_shardings(port, [chosen[index]], Style.SHARDY)
            elif index < len(ports) and SHARDY in ports[index].attributes:  # torch_xla has marked it.
                port.attributes[SHARDY] = ports[index].attributes.raw(SHARDY)


def _shardings_by_glob(
    globs: Mapping[str, Spec], inputs: Sequence[Input], mesh: Mesh | None, *, is_complete: bool
) -> dict[int, Sharding]:
    """Return the shardings by the number of the input. The first glob that matches an input decides."""
    chosen: dict[int, Sharding] = {}
    for glob, spec in globs.items():
        if mesh is None:
            raise HlopassError("shardings name the axes of a mesh, so they need a mesh too")
        matched = [index for index, input in enumerate(inputs) if _matches(glob, _names_of([input]))]
        if is_complete and not matched:
            raise HlopassError(f"'{glob}' matches no argument or weight{_nearest(glob, _names_of(inputs))}")
        chosen |= {
            index: _sharding(glob, spec, inputs[index], mesh) for index in matched if index not in chosen
        }
    return chosen


class GlobWatch:
    """Warns of the globs that match nothing in a script. No single program of it has all the names."""

    def __init__(self, globs: Globs) -> None:
        self._unmatched = [] if isinstance(globs, str) else list(globs)
        self._names: set[str] = set()

    def note(self, inputs: Sequence[Input]) -> None:
        self._names.update(_names_of(inputs))

    def warn(self) -> None:
        """Name each glob that has matched nothing so far, once."""
        while self._names and self._unmatched:
            if not _matches(glob := self._unmatched.pop(0), self._names):
                hint = _nearest(glob, sorted(self._names))
                _LOG.warning("warning: '%s' has matched no argument or weight so far%s", glob, hint)


def _names_of(inputs: Sequence[Input]) -> list[str]:
    """Return the names that a glob may match. An optimizer's state has none, since it follows its weight."""
    return [name for input in inputs if input.weight is None for name in input.names]


def _matches(glob: str, names: Iterable[str]) -> bool:
    return any(matches_glob(name, glob) for name in names)


def _nearest(glob: str, names: Sequence[str]) -> str:
    """Suggest the name that is most like a glob. A glob is mostly a name's end, so ends are compared too."""
    from difflib import SequenceMatcher

    text = glob.replace("*", "")

    def likeness(name: str) -> float:
        return max(SequenceMatcher(None, text, part).ratio() for part in (name, name[-len(text) :]))

    return f"; the nearest name is '{max(names, key=likeness)}'" if names else ""


def _sharding(glob: str, spec: Spec, input: Input, mesh: Mesh) -> Sharding:
    entries, rank = [spec] if isinstance(spec, str) else list(spec), input.tensor.ndim
    for entry in filter(None, entries):
        for axis in [entry] if isinstance(entry, str) else entry:
            if axis not in mesh.shape:
                raise unknown_name("mesh axis", axis, mesh.shape)
    if len(entries) > rank:
        raise HlopassError(
            f"'{glob}' shards {len(entries)} dimensions, and matches '{input.name}', which has {rank}"
        )
    return Sharding.from_spec(mesh, [*entries, *[None] * (rank - len(entries))])
