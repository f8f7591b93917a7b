"""The facts that `hlopass inspect` shows."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from hlopass.analysis import Calls, ElidedConstantError, Survey
from hlopass.errors import HlopassError, abridged
from hlopass.hashing import canonical_graph, hash_of
from hlopass.ir import (
    OPTIMIZED,
    PALLAS_TARGET,
    TRANSFER_TARGET,
    MemoryKind,
    Module,
    Op,
    Port,
    byte_size,
    describe_types,
    find_transfers,
    is_static,
    transfer_destination,
    types_of,
    with_shape,
)
from hlopass.render._text import paragraphs, table
from hlopass.sharding import GSPMD_MARKERS, Mesh, Sharding, Style, infer_mesh, shardings_of, to_gspmd
from hlopass.transforms import normalize_shardings
from hlopass.transforms.splicing import SITE_OPS, statics_attribute


class PortRow(NamedTuple):
    label: str
    name: str
    type: str
    sharding: str
    per_device: str
    memory: str
    bytes: int
    """On each device, without padding."""


class SiteRow(NamedTuple):
    name: str
    uses: int
    signature: str
    statics: str
    kernel: str
    location: str


class Summary(NamedTuple):
    source: str
    facts: dict[str, str]
    ports: list[PortRow]
    shardings: dict[Sharding, int]
    """Each distinct sharding, and how often it is written."""
    sites: list[SiteRow]
    op_counts: list[tuple[str, int]]
    calls: dict[str, Counter[str]]
    """Callees come before their callers."""


def summary_text(summary: Summary) -> str:
    sites = (
        (site.name, f"{site.uses} x", site.signature, site.statics, f"kernel: {site.kernel}")
        for site in summary.sites
    )
    shardings = ((count, sharding_text(sharding)) for sharding, count in summary.shardings.items())
    return paragraphs(
        table(summary.source, summary.facts.items()),
        table("signature", (port[:-1] for port in summary.ports)),
        table("shardings", shardings),
        table("call sites", sites),
        table(f"ops in {len(summary.calls)} functions", ((count, name) for name, count in summary.op_counts)),
    )


def sharding_text(sharding: Sharding) -> str:
    return abridged(to_gspmd(sharding)) if sharding.mesh.axes and sharding.mesh.is_stand_in else str(sharding)


def summarize(module: Module) -> Summary:
    survey, entry = Survey(module), module.entry
    graph = Calls(module, survey.index)
    named = survey.named_meshes or _carried_meshes(survey)
    inferred = None if named else infer_mesh(survey.shardings)
    meshes = named or ([inferred] if inferred and inferred.axes else [])
    placed = {id(sharding): _on_first(sharding, meshes) for sharding in survey.shardings}
    moves = Counter(transfer_destination(op) for op in find_transfers(module))
    facts = {
        "module": f"@{module.name}" if module.name else "unnamed",
        "entry": f"@{entry.symbol}" if entry else "none",
        **({"stage": "already optimized by XLA"} if OPTIMIZED in module.attributes else {}),
        "hash": _hash(survey),
        "devices": str(survey.device_count),
        "style": " and ".join([*sorted(survey.styles), *(["carried shardy"] if survey.carriers else [])])
        or "no shardings",
        "meshes": "; ".join(map(str, meshes)) + (" (inferred)" if inferred else "") if meshes else "none",
        "transfers": ", ".join(f"{count} to {kind}" for kind, count in moves.items()) or "none",
    }
    ops = module.find()
    written = Counter(placed[id(sharding)] for _, shardings in survey.annotated for sharding in shardings)
    return Summary(
        module.source,
        facts,
        [
            _port_row(port, [placed[id(sharding)] for sharding in shardings_of(port)])
            for port in (entry.ports if entry else ())
        ],
        dict(written.most_common()),
        _site_rows(module, [op for op in ops if op.name in SITE_OPS]),
        Counter(op.name for op in ops).most_common(),
        {
            function.symbol: Counter(callee for _, callee in graph.references[function.symbol])
            for function in graph.bottom_up()
        },
    )


def _carried_meshes(survey: Survey) -> list[Mesh]:
    """Return the meshes that Shardy wrote into the attributes of a module that went through HLO."""
    if not survey.carriers:
        return []
    restored = survey.module.copy()
    try:
        normalize_shardings(restored, Style.SHARDY)
    except HlopassError:  # A module that cannot be converted can still be looked at.
        return []
    return Survey(restored).named_meshes


def _hash(survey: Survey) -> str:
    try:
        return hash_of(canonical_graph(survey))
    except ElidedConstantError:
        return "none, because constants were elided"


def _on_first(sharding: Sharding, meshes: list[Mesh]) -> Sharding:
    if not sharding.mesh.is_stand_in:
        return sharding
    return next(filter(None, map(sharding.try_on, meshes)), sharding)


def _port_row(port: Port, shardings: list[Sharding]) -> PortRow:
    has_parts = len(shardings) == 1 and is_static(port.type)
    part = shardings[0].shard_shape(port.type.shape) if has_parts else getattr(port.type, "shape", ())
    return PortRow(
        f"{'arg' if port.is_input else 'result'} {port.index}",
        port.name or "",
        str(port.type),
        ", ".join(map(sharding_text, shardings)) or "unspecified",
        "x".join(map(str, part)) if has_parts else "",
        (port.memory_kind or MemoryKind.DEVICE).value + (", donated" if port.is_donated else ""),
        byte_size(with_shape(port.type, part)) if is_static(port.type) else 0,
    )


def _site_rows(module: Module, ops: list[Op]) -> list[SiteRow]:
    nested = {view.name for view in module.nested_modules}
    groups: dict[tuple[str, str, str], list[Op]] = {}
    for op in ops:
        if op.target not in (*GSPMD_MARKERS, TRANSFER_TARGET):
            signature = f"{describe_types(types_of(op.operands))} -> {describe_types(types_of(op.results))}"
            statics = op.attributes.get(statics_attribute(op) or "") or ""
            name = op.attributes.get("kernel_name", op.target) if op.target == PALLAS_TARGET else op.target
            shown = "" if op.target == PALLAS_TARGET else abridged(str(statics), 80)
            groups.setdefault((str(name), signature, shown), []).append(op)
    rows = []
    for (name, signature, statics), sites in groups.items():
        fallback = "its decomposition" if sites[0].name == "stablehlo.composite" else "none"
        kernel = (
            "Pallas" if sites[0].target == PALLAS_TARGET else "nested module" if name in nested else fallback
        )
        rows.append(SiteRow(name, len(sites), signature, statics, kernel, str(sites[0].location)))
    return rows
