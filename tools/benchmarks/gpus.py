"""GPUs: what XLA's compiler says with no card, and the race on a real one."""

import importlib.util
import json
import os
import sys

from benchmarks.measuring import HLOPASS, once

TARGET = "h100:16"
# These are six FLOPs for each token and each weight of a matmul, and those of causal attention.
_USEFUL_FLOPS = 6 * 4 * 8192 * (7_504_658_432 + 32 * 4096 * 8192)
_CONTENDERS = ("jax", "jax-scan", "torch-compile", "torch-eager", "hlopass")
_LOSS_TOLERANCE = 2e-2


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


def has_a_card():
    return importlib.util.find_spec("jax_plugins") is not None and os.access("/dev/nvidiactl", os.R_OK)


def race(corpus, scratch):
    """Without a card, this is a rehearsal at tiny sizes on the CPU, which shows only that the losses agree."""
    flags = [] if has_a_card() else ["--tiny"]
    if not flags:
        del os.environ["JAX_PLATFORMS"]
    results = {
        name: json.loads(
            once([sys.executable, corpus.parent / "race.py", name, *flags]).output.splitlines()[-1]
        )
        for name in _CONTENDERS
    }
    ours = results["hlopass"]
    yield (
        "Contender" + " (rehearsed on a CPU)" * bool(flags),
        "Step",
        "Ours / its",
        "First step",
        "Ours / its",
        "GiB",
        "Losses",
    )
    for name, each in results.items():
        yield (
            name,
            f"{each['step_ms']} ms",
            f"{ours['step_ms'] / each['step_ms']:.2f}",
            f"{each['first_seconds']} s",
            f"{ours['first_seconds'] / max(0.1, each['first_seconds']):.2f}",
            each["peak_gib"],
            each["losses"],
        )
    if any(
        abs(own - other) > _LOSS_TOLERANCE
        for own, other in zip(ours["losses"], results["torch-eager"]["losses"])
    ):
        sys.exit("the losses differ from eager PyTorch's")
