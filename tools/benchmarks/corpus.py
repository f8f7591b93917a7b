"""Scores over the whole corpus."""

import json
from collections import Counter

from benchmarks.measuring import HLOPASS, bridge_command, once


def pairs(corpus, scratch):
    import jax
    import numpy as np
    from jax._src import cache_key, compiler
    from jax._src.interpreters import mlir

    import hlopass

    def jax_key(path):
        with mlir.make_ir_context():
            module = hlopass.dialects.ir.Module.parse(path.read_bytes())
            devices = np.array(jax.devices()[:1])
            return cache_key.get(module, devices, compiler.get_compile_options(1, 1), devices[0].client)

    def our_key(path):
        return hlopass.canonical_hash(hlopass.load(path))

    found = {
        kind: [sorted(each.glob("[ab].*")) for each in (corpus / "pairs" / kind).iterdir()]
        for kind in ("same", "different")
    }
    yield (
        "Key",
        f"Equal pairs merged, of {len(found['same'])}",
        f"Different pairs confused, of {len(found['different'])}",
    )
    for name, key in (("hlopass", our_key), ("JAX's cache key", jax_key)):
        yield name, *(sum(key(a) == key(b) for a, b in each) for each in found.values())


def collectives(corpus, scratch):
    """On the sharded cases that compile as they are: those without call sites or flags."""

    def of(path):
        report = json.loads(once([HLOPASS, "compile", path, "--target", "v5e:2x4", "--json"]).output)
        return (
            ", ".join(f"{each['count']} {each['kind']} ({each['bytes']} B)" for each in report["collectives"])
            or "none"
        )

    yield "Case", "Style", "Before", "After"
    unchanged = Counter()
    for case in sorted(
        path.parent for folder in ("jax", "torch") for path in (corpus / folder).glob("*/case.json")
    ):
        settings = json.loads((case / "case.json").read_text())
        if settings["devices"] > 1 and not (
            settings["bind"] or settings.get("flags") or settings.get("cpu_only")
        ):
            before = of(next(case.glob("in.*")))
            for style in ("shardy", "gspmd"):
                once([*bridge_command(case), "--sharding", style, "-o", scratch / "out.mlir"])
                if (after := of(scratch / "out.mlir")) == before:
                    unchanged[style] += 1
                else:
                    yield case.name, style, before, after
    for style, count in unchanged.items():
        yield f"{count} others", style, "", "the same"
