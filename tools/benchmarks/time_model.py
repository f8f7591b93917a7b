"""The modelled step against measured ones: those that others have published, and runs on this machine."""

import importlib.util
import itertools
import os
from dataclasses import replace

from benchmarks.card import has_a_card
from benchmarks.workloads import FSDP, LLAMA2_7B, LLAMA_8B, LLAMA_70B, WORKLOADS, Size, Workload

# Each is a model, its batch and length, the hardware, the memory for `optimize`, and the published seconds.
_PUBLISHED = (
    ("Llama-2-7B", 16, 4096, "h100:8", None, 0.721),
    ("Llama-3.1-8B", 24, 8192, "v6e-8", "least", 3.443),
    ("Llama-3.1-8B", 1024, 8192, "v6e-256", "least", 4.546),
    ("Llama-3.1-70B", 64, 8192, "v6e-32", "least", 17.79),
    ("Llama-3.1-70B", 1280, 8192, "v6e-256", "least", 42.66),
)


def published(scratch):
    import hlopass

    sizes = {"Llama-2-7B": LLAMA2_7B, "Llama-3.1-8B": LLAMA_8B, "Llama-3.1-70B": LLAMA_70B}
    yield "Step", "Hardware", "Instructions from", "Measured", "Modelled", "Ratio"
    for name, batch, length, hardware, memory, measured in _PUBLISHED:
        target = hlopass.Target.parse(hardware)
        module = Workload("llama", sizes[name], batch, length, {"x": target.device_count}, FSDP).export()
        if target.platform == "cuda" or importlib.util.find_spec("libtpu"):
            found = hlopass.estimate(
                hlopass.run(module, "optimize", target=hardware, memory=memory), hardware
            )
            source = "its own compiler"
        else:
            found, source = _by_way_of_gpus(module, target, memory), "the GPU compiler"
        yield f"{name}, {batch:,} x {length:,}", hardware, source, *_compared(measured, found.step_seconds)


def own_runs(scratch):
    import hlopass

    target = "gpu" if has_a_card() else "cpu"
    if target == "gpu":
        del os.environ["JAX_PLATFORMS"]
        steps = {name: WORKLOADS[name] for name in ("llama_1b", "qwen3_600m")}
    else:
        steps = {
            "Llama, 4 layers of 512": Workload("llama", Size(4, 512, 1408, 8, 8, 8192), 4, 256),
            "Qwen3, 2 layers of 1,024": Workload("qwen3", Size(2, 1024, 3072, 8, 4, 4096), 8, 64),
            "Gemma, 6 layers of 256": Workload(
                "gemma", Size(6, 256, 1024, 2, 1, 16384, is_tied=True), 8, 128
            ),
        }
    yield "Step", "Hardware", "Instructions from", "Measured", "Modelled", "Ratio"
    for name, work in steps.items():
        found = hlopass.profile(hlopass.run(work.export(), "optimize", target=target), target)
        compared = _compared(found.step_seconds, found.estimate.step_seconds)
        yield f"{name}, {work.batch} x {work.length:,}", found.device_kind, "its own compiler", *compared


def _compared(measured, modelled):
    return f"{measured:.3g} s", f"{modelled:.3g} s", f"{modelled / measured:.2f}"


def _by_way_of_gpus(module, target, memory):
    """Price the instructions that XLA makes for as many GPUs at the TPU's rates, and on its torus."""
    import hlopass
    from hlopass.compiling import Program, job_for
    from hlopass.estimating._estimate import Explanation, ledger_for

    gpus = hlopass.Target(f"b200:{target.device_count}")
    program = Program(hlopass.run(module, "optimize", target=gpus.name, memory=memory), gpus)
    ledger, _ = ledger_for(program, job_for(program), cache=True, verbose=False)
    places = tuple(itertools.product([0], *map(range, target.sides)))
    moved = replace(ledger, chip=replace(ledger.chip, places=places))
    return Explanation(moved, program, target, target.chip).estimate("off")
