"""The modelled step against measured ones: those that others have published, and runs on this machine."""

import importlib.util
import itertools
import os
from dataclasses import replace

from benchmarks.card import has_a_card
from benchmarks.measuring import export_workload, workloads_beside

# Each is a model, its batch and length, the hardware, the memory for `optimize`, and the published seconds.
_PUBLISHED = (
    ("Llama-2-7B", 16, 4096, "h100:8", None, 0.721),
    ("Llama-3.1-8B", 24, 8192, "v6e-8", "least", 3.443),
    ("Llama-3.1-8B", 1024, 8192, "v6e-256", "least", 4.546),
    ("Llama-3.1-70B", 64, 8192, "v6e-32", "least", 17.79),
    ("Llama-3.1-70B", 1280, 8192, "v6e-256", "least", 42.66),
)


def published(corpus, scratch):
    import hlopass

    workloads = workloads_beside(corpus)
    sizes = {
        "Llama-2-7B": workloads.WORKLOADS["llama2_7b"].settings,
        "Llama-3.1-8B": workloads.LLAMA_8B,
        "Llama-3.1-70B": workloads.LLAMA_70B,
    }
    yield "Step", "Hardware", "Instructions from", "Measured", "Modelled", "Ratio"
    for name, batch, length, hardware, memory, measured in _PUBLISHED:
        target = hlopass.Target.parse(hardware)
        work = workloads.Workload(
            "llama", sizes[name], batch, length, {"x": target.device_count}, workloads.FSDP
        )
        module = _exported(workloads, work, scratch)
        if target.platform == "cuda" or importlib.util.find_spec("libtpu"):
            found = hlopass.estimate(
                hlopass.run(module, "optimize", target=hardware, memory=memory), hardware
            )
            source = "its own compiler"
        else:
            found, source = _by_way_of_gpus(module, target, memory), "the GPU compiler"
        yield f"{name}, {batch:,} x {length:,}", hardware, source, *_compared(measured, found.step_seconds)


def own_runs(corpus, scratch):
    import hlopass

    workloads, target = workloads_beside(corpus), "gpu" if has_a_card() else "cpu"
    if target == "gpu":
        del os.environ["JAX_PLATFORMS"]
        steps = {name: workloads.WORKLOADS[name] for name in ("llama_1b", "qwen3_600m")}
    else:
        steps = {
            "Llama, 4 layers of 512": workloads.Workload(
                "llama", workloads.decoder(512, 1408, 8, 8, 8192, 4), 4, 256
            ),
            "Qwen3, 2 layers of 1,024": workloads.Workload(
                "qwen3", workloads.decoder(1024, 3072, 8, 4, 4096, 2), 8, 64
            ),
            "Gemma, 6 layers of 256": workloads.Workload(
                "gemma", workloads.decoder(256, 1024, 2, 1, 16384, 6), 8, 128
            ),
        }
    yield "Step", "Hardware", "Instructions from", "Measured", "Modelled", "Ratio"
    for name, work in steps.items():
        pipeline = "optimize" if target == "gpu" else "bridge"
        found = hlopass.profile(
            hlopass.run(_exported(workloads, work, scratch), pipeline, target=target), target
        )
        compared = _compared(found.step_seconds, found.estimate.step_seconds)
        yield f"{name}, {work.batch} x {work.length:,}", found.device_kind, "its own compiler", *compared


def _compared(measured, modelled):
    return f"{measured:.3g} s", f"{modelled:.3g} s", f"{modelled / measured:.2f}"


def _exported(workloads, work, scratch):
    import hlopass

    export_workload(workloads, work, scratch / "step.mlirbc")
    return hlopass.load(scratch / "step.mlirbc")


def _by_way_of_gpus(module, target, memory):
    """Price the instructions that XLA makes for as many GPUs at the TPU's rates, and on its torus."""
    import hlopass
    from hlopass.compiling import Program, job_for
    from hlopass.estimating._estimate import ledger_for
    from hlopass.estimating._explain import Explanation

    gpus = hlopass.Target(f"b200:{target.device_count}")
    program = Program(hlopass.run(module, "optimize", target=gpus.name, memory=memory), gpus)
    ledger, _ = ledger_for(program, job_for(program, gpus, None), cache=True, verbose=False)
    places = tuple(itertools.product([0], *map(range, target.sides)))
    moved = replace(ledger, chip=replace(ledger.chip, places=places))
    return Explanation(moved, program, target, target.chip).estimate("off")
