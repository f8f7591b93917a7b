"""A stock Llama-3-8B: what `optimize` makes of it, against the same step written by hand in JAX."""

import json
import sys

from benchmarks.measuring import HLOPASS, once

TARGET = "v5e:4x4"


def _estimate(path, *flags):
    cost = once([HLOPASS, "estimate", path, "--target", TARGET, "--json", *flags], expected_status=None)
    return json.loads(cost.output), cost.seconds


def _peak(corpus, path, *flags):
    """Ask the TPU compiler through jaxlib alone, so that hlopass does not judge itself."""
    cost = once([sys.executable, corpus.parent / "peak.py", path, TARGET, *flags])
    return json.loads(cost.output), cost.seconds


def _by_hand(corpus, scratch):
    once([sys.executable, corpus.parent / "by_hand.py", scratch / "by_hand.mlir"])
    return scratch / "by_hand.mlir"


def _after(pipeline, corpus, name, scratch):
    path, source = scratch / f"{name}.mlirbc", corpus / "models" / name / "in.mlirbc"
    return path, once([HLOPASS, "run", source, "--pipeline", pipeline, "-o", path]).seconds


def optimize(corpus, scratch):
    yield (
        "Program",
        "GiB a chip",
        "Ratio",
        "Passes",
        "Compile",
        "Ratio of their sum",
        "Modelled step",
        "Ratio",
    )
    baseline = None
    for label, (path, passes) in (
        ("By hand in JAX", (_by_hand(corpus, scratch), 0)),
        ("Stock PyTorch after `optimize`", _after("optimize", corpus, "llama3_8b_train", scratch)),
    ):
        peak, step = _peak(corpus, path, "--whole")[0], _estimate(path)[0]["step_seconds"]
        if not peak["compiles"]:
            sys.exit(f"{path} does not compile")
        figures = (peak["peak_gib"], passes + peak["compile_seconds"], step)
        baseline = baseline or figures
        memory, waiting, time = (f"{own / other:.2f}" for own, other in zip(figures, baseline))
        yield (
            label,
            figures[0],
            memory,
            f"{passes:.0f} s",
            f"{peak['compile_seconds']:.0f} s",
            waiting,
            f"{step:.2f} s",
            time,
        )
    stock = _peak(corpus, _after("bridge", corpus, "llama3_8b_train", scratch)[0])[0]["peak_gib"]
    yield (
        "Stock PyTorch as exported",
        f"{stock:,.0f}",
        f"{stock / baseline[0]:.0f}",
        "",
        "does not fit",
        "",
        "",
        "",
    )
    path, passes = _after("optimize", corpus, "llama3_8b_prefill", scratch)
    peak, step = _peak(corpus, path)[0]["peak_gib"], _estimate(path)[0]["step_seconds"]
    yield (
        "Its prefill of 4 x 32,768 padded tokens, after `optimize`",
        peak,
        "",
        f"{passes:.0f} s",
        "",
        "",
        f"{step:.2f} s",
        "",
    )


def plan(corpus, scratch):
    by_hand, source = _by_hand(corpus, scratch), corpus / "models/llama3_8b_train/in.mlirbc"
    baseline, step = (
        _peak(corpus, by_hand, "--whole")[0]["compile_seconds"],
        _estimate(by_hand)[0]["step_seconds"],
    )
    cost = once([HLOPASS, "plan", source, "--target", "v5e:2x2", "--target", TARGET, "--json"])
    yield "Pod", "Mesh", "Memory", "GiB a chip", "Modelled step", "Against the step by hand"
    for each in json.loads(cost.output)["candidates"]:
        mesh = ",".join(f"{name}={size}" for name, size in each["mesh"].items())
        budget = each["pipeline"].partition("memory=")[2].partition("}")[0]
        time = (
            (f"{each['step_seconds']:.2f} s", f"{each['step_seconds'] / step:.2f}")
            if each["fits"]
            else ("does not fit", "")
        )
        yield each["target"], mesh, budget, f"{each['peak_bytes'] / 2**30:.2f}", *time
    yield (
        f"The plan took {cost.seconds:.0f} s",
        f"{cost.seconds / baseline:.2f} compiles of the step by hand",
        "",
        "",
        "",
        "",
    )


def estimate(corpus, scratch):
    yield "Program", "`estimate`", "jaxlib alone", "Ratio", "From the cache", "GiB a chip", "By jaxlib alone"
    for label, path in (
        ("By hand in JAX", _by_hand(corpus, scratch)),
        ("Stock PyTorch, 2 layers", _after("bridge", corpus, "llama3_8b_2layers_train", scratch)[0]),
    ):
        (found, seconds), (peak, floor), (_, hit) = _estimate(path), _peak(corpus, path), _estimate(path)
        times = (f"{seconds:.1f} s", f"{floor:.1f} s", f"{seconds / floor:.2f}", f"{hit:.1f} s")
        yield label, *times, f"{found['peak_bytes'] / 2**30:.2f}", peak["peak_gib"]
