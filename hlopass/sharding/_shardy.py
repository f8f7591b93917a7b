"""Shardy's notation, as in `#sdy.sharding<@mesh, [{"data"}, {"model", ?}]>`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from hlopass.errors import HlopassError, unknown_name
from hlopass.sharding._mesh import Axis, Mesh
from hlopass.sharding._model import Dim, Sharding
from hlopass.sharding._scanner import Scanner, quoted

REDUCTIONS = ("sum", "max", "min")
_PRIORITY = re.compile(r"p([0-9]{1,18})")


def parse_shardy(text: str, meshes: Mapping[str, Mesh]) -> Sharding | tuple[Sharding, ...]:
    """Read a sharding in Shardy's notation. `#sdy.sharding_per_value` gives a tuple."""
    scanner = Scanner(text)
    result: Sharding | tuple[Sharding, ...]
    if scanner.accept("#sdy.sharding_per_value"):
        scanner.expect("<")
        result = tuple(scanner.items("[", lambda: _sharding(scanner, meshes), "]"))
        scanner.expect(">")
    else:
        scanner.accept("#sdy.sharding")
        result = _sharding(scanner, meshes)
    scanner.expect_end()
    return result


def parse_mesh(text: str) -> Mesh:
    scanner = Scanner(text)
    scanner.expect("#sdy.mesh")
    return _mesh(scanner)


def parse_manual_axes(text: str) -> tuple[Axis, ...]:
    scanner = Scanner(text)
    scanner.expect("#sdy", "<", "manual_axes")
    return tuple(map(Axis, scanner.items("{", scanner.string, "}")))


def _mesh(scanner: Scanner) -> Mesh:
    scanner.expect("<")
    axes, device_ids = scan_mesh_axes(scanner), None
    if scanner.accept(","):
        scanner.expect("device_ids", "=")
        device_ids = scanner.items("[", scanner.integer, "]")
    scanner.expect(">")
    return Mesh(axes, device_ids or None)


def scan_mesh_axes(scanner: Scanner) -> list[tuple[str, int]]:
    def axis() -> tuple[str, int]:
        name = scanner.string()
        scanner.expect("=")
        return name, scanner.integer()

    return scanner.items("[", axis, "]")


def mesh_by_symbol(scanner: Scanner, meshes: Mapping[str, Mesh]) -> Mesh:
    scanner.expect("@")
    symbol = scanner.string() if scanner.peek().startswith('"') else scanner.take()
    if symbol not in meshes:
        raise unknown_name("mesh", symbol, meshes)
    return meshes[symbol]


def _sharding(scanner: Scanner, meshes: Mapping[str, Mesh]) -> Sharding:
    scanner.expect("<")
    mesh = _mesh(scanner) if scanner.accept("mesh") else mesh_by_symbol(scanner, meshes)
    scanner.expect(",")
    dims = scanner.items("[", lambda: scan_dim(scanner), "]")
    sets: dict[str, tuple[Axis, ...]] = {"replicated": (), "unreduced": ()}
    reduction = "sum"
    while scanner.accept(","):
        which = scanner.choice(list(sets))
        scanner.expect("=")
        if which == "unreduced" and scanner.peek() in REDUCTIONS:
            reduction = scanner.take()
        sets[which] = tuple(scanner.items("{", lambda: scan_axis(scanner), "}"))
    scanner.expect(">")
    return Sharding(mesh, tuple(dims), sets["replicated"], sets["unreduced"], reduction)


def scan_dim(scanner: Scanner) -> Dim:
    entries = scanner.items("{", lambda: None if scanner.accept("?") else scan_axis(scanner), "}")
    if None in entries[:-1]:
        raise HlopassError("'?' must come last in a dimension")
    if priority := _PRIORITY.fullmatch(scanner.peek()):
        scanner.take()
    return Dim(tuple(filter(None, entries)), None in entries, int(priority[1]) if priority else None)


def scan_axis(scanner: Scanner) -> Axis:
    name = scanner.string()
    return sub_axis(scanner, name) if scanner.accept(":") else Axis(name)


def sub_axis(scanner: Scanner, name: str) -> Axis:
    scanner.expect("(")
    pre_size = scanner.integer()
    scanner.expect(")")
    return Axis(name, pre_size, scanner.integer())


def to_shardy(sharding: Sharding, mesh_symbol: str | None = None) -> str:
    """Shardy's notation. It refers to `@mesh_symbol`, or else spells the mesh out."""
    return f"#sdy.sharding{sharding_body(sharding, mesh_symbol)}"


def sharding_body(sharding: Sharding, mesh_symbol: str | None) -> str:
    if sharding.fully_manual or sharding.manual:
        raise HlopassError("Shardy writes manual axes on an sdy.manual_computation, not in a sharding")
    if sharding.fully_unreduced:
        raise HlopassError("Shardy names the axes that are unreduced; put the sharding on a mesh with on()")
    if sharding.unknown:
        raise HlopassError("Shardy needs the rank of an unknown sharding; call with_rank first")
    mesh = f"@{quoted(mesh_symbol)}" if mesh_symbol else f"mesh{mesh_body(sharding.mesh)}"
    if mesh_symbol and mesh_symbol.isascii() and mesh_symbol.isidentifier():
        mesh = f"@{mesh_symbol}"
    parts = [mesh, f"[{', '.join(map(_dim_text, sharding.dims))}]"]
    if sharding.replicated:
        parts.append(f"replicated={_axes_text(sharding.replicated)}")
    if sharding.unreduced:
        reduction = "" if sharding.reduction == "sum" else sharding.reduction
        parts.append(f"unreduced={reduction}{_axes_text(sharding.unreduced)}")
    return f"<{', '.join(parts)}>"


def mesh_body(mesh: Mesh) -> str:
    axes = ", ".join(f"{quoted(name)}={size}" for name, size in mesh.axes)
    return f"<[{axes}], device_ids={list(mesh.device_ids)}>" if mesh.device_ids else f"<[{axes}]>"


def manual_axes_text(axes: Iterable[Axis]) -> str:
    return f"#sdy<manual_axes{_axes_text(axes)}>"


def _dim_text(dim: Dim) -> str:
    priority = "" if dim.priority is None else f"p{dim.priority}"
    return (_axes_text(dim.axes, "?") if dim.is_open else _axes_text(dim.axes)) + priority


def _axes_text(axes: Iterable[Axis], *more: str) -> str:
    names = (str(axis._replace(name=quoted(axis.name))) for axis in axes)
    return f"{{{', '.join([*names, *more])}}}"
