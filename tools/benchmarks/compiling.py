"""The TPU compile: what the cache and roll-layers save."""

import json

from benchmarks.measuring import HLOPASS, bridge_command, means, once, peer


def _compile(path, target="v5e:2x4"):
    return [HLOPASS, "compile", path, "--target", target, "--json"]


def cache_hits(corpus, scratch):
    yield "Module", "Plain libtpu", "`compile`", "Hit on a renamed copy", "Ratio", "JAX's cache on that copy"
    for name in ("llama_train_8", "llama_train_80"):
        original, renamed, jax_cache = scratch / "original.mlir", scratch / "renamed.mlir", scratch / name
        once([*bridge_command(corpus / "big" / name), "-o", original])
        renamed.write_text(
            original.read_text().replace("@IrToHlo", "@other").replace("@kernel_", "@renamed_")
        )
        plain, cold = once(peer("libtpu", original)), once(_compile(original))
        [hit] = means(_compile(renamed), rounds=5)
        assert [json.loads(each.output)["cache"] for each in (cold, hit)] == ["miss", "hit"]
        first, second = (once(peer("libtpu", path, jax_cache)) for path in (original, renamed))
        verdict = "hit" if int(second.output) == int(first.output) > 0 else "miss"
        times = (f"{each.seconds:.2f} s" for each in (plain, cold, hit))
        yield name, *times, f"{cold.seconds / hit.seconds:.0f}", f"{verdict}, {second.seconds:.1f} s"


def rolling(corpus, scratch):
    yield "llama_train_80", "Pass", "Compile", "Speed-up", "Code", "Temporaries", "Total", "`check`"
    unrolled = scratch / "unrolled.mlir"
    once([*bridge_command(corpus / "big/llama_train_80"), "-o", unrolled])
    baseline = None
    for passes in ("", "roll-layers", "roll-layers{stack-arguments}"):
        path = scratch / "rolled.mlir" if passes else unrolled
        rolled = once([HLOPASS, "run", unrolled, "--passes", passes, "-o", path]).seconds if passes else 0
        cost = once(_compile(path))
        baseline, memory = baseline or cost.seconds, json.loads(cost.output)["memory"]
        if passes:
            once([HLOPASS, "check", unrolled, path])
        sizes = (f"{memory[part] / 2**20:.1f} MiB" for part in ("code", "temporaries", "total"))
        times = (f"{rolled:.1f} s", f"{cost.seconds:.1f} s", f"{baseline / (rolled + cost.seconds):.1f}")
        yield f"`{passes}`" if passes else "unrolled", *times, *sizes, "agrees" if passes else ""
