"""The passes and the hash, as whole processes."""

import sys

from benchmarks.measuring import HLOPASS, bridge_command, means, once, peer

_CONSTANTS = """
import sys, ml_dtypes, numpy as np, hlopass
module = hlopass.parse("func.func @main() { return }")
for seed in range(8):
    values = np.random.default_rng(seed).random(125_000_000 // np.dtype(sys.argv[2]).itemsize, np.float32)
    module.main.add_output(module.main.terminator.insert_constant(values.astype(sys.argv[2])))
module.save(sys.argv[1])
"""


def against_the_floor(corpus, scratch):
    case = corpus / "big/llama_train_80"
    source = case / "in.mlir"
    floor, with_jax, bridge, digest, usage = means(
        peer("floor", source),
        peer("floor", source, "--with-jax"),
        bridge_command(case),
        [HLOPASS, "hash", source],
        [HLOPASS, "--help"],
        rounds=21,
    )
    model, text = corpus / "models/llama3_8b_train/in.mlirbc", scratch / "llama3_8b_train.mlir"
    once([HLOPASS, "run", model, "--passes", "", "-o", text])
    model_floor, optimize = means(
        peer("floor", text, "--with-jax"), [HLOPASS, "run", model, "--pipeline", "optimize"], rounds=9
    )
    yield "Command", "Seconds", "Peak MB", "Baseline", "Seconds", "Ratio"
    for name, cost, base_name, base in (
        ("`run --pipeline bridge`", bridge, "floor with jax", with_jax),
        ("`hash`", digest, "floor", floor),
        ("`--help`", usage, "floor", floor),
        ("`run --pipeline optimize` on Llama-3-8B", optimize, "its floor with jax", model_floor),
    ):
        yield (
            name,
            f"{cost.seconds:.2f}",
            f"{cost.megabytes:.0f}",
            base_name,
            f"{base.seconds:.2f}",
            f"{cost.seconds / base.seconds:.2f}",
        )


def large_constants(corpus, scratch):
    yield "1 GB of", "Command", "Seconds", "Peak memory / file"
    path = scratch / "in.mlirbc"
    for dtype in ("float32", "bfloat16"):
        once([sys.executable, "-c", _CONSTANTS, path, dtype])
        for command in (["run", "--pipeline", "bridge", "-o", scratch / "out.mlirbc"], ["hash"]):
            cost = once([HLOPASS, *command, path])
            yield (
                dtype,
                f"`{command[0]}`",
                f"{cost.seconds:.1f}",
                f"{cost.megabytes * 2**20 / path.stat().st_size:.2f}",
            )
