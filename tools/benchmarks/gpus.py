"""GPUs: what XLA's compiler says with no card."""

import json
import sys

from benchmarks.measuring import HLOPASS, once

TARGET = "h100:16"
# These are six FLOPs for each token and each weight of a matmul, and those of causal attention.
_USEFUL_FLOPS = 6 * 4 * 8192 * (7_504_658_432 + 32 * 4096 * 8192)


def optimize(corpus, scratch):
    import hlopass

    yield "Program", "GiB a chip", "Ratio", "FLOPs / useful", "Passes", "Modelled step", "Ratio"
    once([sys.executable, corpus.parent / "by_hand.py", scratch / "by_hand.mlir", "--gpu"])
    programs, baseline = [("By hand in JAX", scratch / "by_hand.mlir", 0)], None
    for memory, label in (
        ("least", "`--memory least`"),
        ("12G", "`--memory 12G`"),
        ("79G", "all its memory"),
    ):
        path, passes = scratch / f"{memory}.mlirbc", f"set-target{{target={TARGET} memory={memory}}},optimize"
        cost = once(
            [HLOPASS, "run", corpus / "models/llama3_8b_train/in.mlirbc", "--passes", passes, "-o", path]
        )
        programs.append((f"Stock PyTorch after `optimize`, with {label}", path, cost.seconds))
    for label, path, seconds in programs:
        peak = json.loads(once([sys.executable, corpus.parent / "peak.py", path, TARGET]).output)["peak_gib"]
        found = hlopass.estimate(hlopass.load(path), TARGET)
        baseline = baseline or (peak, found.step_seconds)
        yield (
            label,
            peak,
            f"{peak / baseline[0]:.2f}",
            f"{found.flops * found.num_devices / _USEFUL_FLOPS:.2f}",
            f"{seconds:.0f} s",
            f"{found.step_seconds * 1e3:.0f} ms",
            f"{found.step_seconds / baseline[1]:.2f}",
        )
