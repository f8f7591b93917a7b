"""The PyTorch front end: the recorder against torch_xla, and what `jit` costs in a loop."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measuring import HLOPASS, once

TARGET = "h100:16"
# XLA's GPU compiler may be in another environment, whose command this then names.
COMPILER = os.environ.get("HLOPASS_WITH_CUDA", HLOPASS)


def _measured(name, *arguments):
    """Run one of this file's measurements in a process of its own."""
    code = f"from benchmarks import pytorch; print(pytorch.json.dumps(pytorch.{name}(*{arguments!r})))"
    tools = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code], cwd=tools, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def export_seconds(workloads, device, path):
    """A batch on the device `xla` has torch_xla trace the step."""
    import runpy

    import torch

    import hlopass.torch

    if device == "xla":
        import torch_xla  # noqa: F401

    export, seconds = hlopass.torch.export, []

    def timed(step, args, **options):
        batch = {name: torch.zeros(each.shape, dtype=each.dtype).to(device) for name, each in args[0].items()}
        started = time.process_time()
        module = export(step, (batch,), **options)
        seconds.append(time.process_time() - started)
        return module

    hlopass.torch.export, names = timed, runpy.run_path(workloads)
    names["export"](names["WORKLOADS"]["llama_8b"], path)
    return seconds[0]


def tracers(corpus, scratch):
    """It needs torch_xla and `transformers`."""
    yield "Tracer", "Export, CPU seconds", "Ratio", "GiB a chip", "Ratio", "TFLOPs a chip", "Ratio"
    baseline = None
    for label, device in (("torch_xla", "xla"), ("The recorder", "meta")):
        exported, optimized = scratch / f"{device}.mlirbc", scratch / f"{device}.optimized.mlirbc"
        seconds = _measured("export_seconds", str(corpus.parent / "workloads.py"), device, str(exported))
        once(
            [
                COMPILER,
                "run",
                exported,
                "--pipeline",
                "optimize",
                "--target",
                TARGET,
                "--memory",
                "least",
                "-o",
                optimized,
            ]
        )
        found = json.loads(once([COMPILER, "estimate", optimized, "--target", TARGET, "--json"]).output)
        figures = (seconds, found["peak_bytes"] / 2**30, found["flops"] / 1e12)
        baseline = baseline or figures
        yield (
            label,
            *(text for own, other in zip(figures, baseline) for text in (f"{own:.2f}", f"{own / other:.2f}")),
        )


def _training(layers, width):
    import torch

    import hlopass.torch

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return lambda **options: hlopass.torch.jit(step, state=(model, optimizer), **options), torch.ones(
        2, width
    )


def call_milliseconds(layers):
    """Return the CPU time of a call whose executable does nothing, and that of JAX's real dispatch."""
    import hlopass

    jit, x = _training(layers, 8)
    step, dispatch, native, python, results = jit(), hlopass.Executable.__call__, [], [], []

    def timed(*arrays):
        started = time.thread_time()
        results[:] = dispatch(*arrays)
        native.append(time.thread_time() - started)
        return results

    hlopass.Executable.__call__ = timed
    for _ in range(50):
        float(step(x))
    hlopass.Executable.__call__ = lambda *_: results
    for _ in range(500):
        started = time.process_time()
        step(x)
        python.append(time.process_time() - started)
    return [1e3 * statistics.median(each) for each in (python, native)]


def calls(corpus, scratch):
    yield "Tensors of state", "`jit`'s own Python, ms", "JAX's native dispatch, ms", "Ratio"
    for layers in (2, 250):
        python, native = _measured("call_milliseconds", layers)
        yield 4 * layers, f"{python:.2f}", f"{native:.2f}", f"{python / native:.2f}"
    yield f"A long step's call returns after {_measured('share_waited'):.1%} of its time", "", "", ""


def share_waited():
    """Return how much of a long step's time has passed when its call returns."""
    jit, x = _training(8, 1024)
    step, x, shares = jit(), x.repeat(512, 1), []
    for _ in range(10):
        started = time.perf_counter()
        loss = step(x)
        returned = time.perf_counter()
        float(loss)
        shares.append((returned - started) / (time.perf_counter() - started))
    return statistics.median(shares)


def host_bytes(pipeline):
    """Return the most that the host held beside the devices' arrays, over the size of the weights.

    The devices are the host's own memory here, so their arrays are taken off. It stops before the step runs.
    """
    import jax

    import hlopass

    def resident(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(each.split()[1]) for each in lines if each.startswith(field))

    def stop(*_):
        raise StopIteration(resident("VmHWM") - sum(each.nbytes for each in jax.live_arrays()))

    layers, width = 16, 4096
    weights, (jit, x) = 4 * layers * width**2, _training(layers, width)
    (step := jit(pipeline=pipeline)).compile(x)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before, hlopass.Executable.__call__ = resident("VmRSS"), stop
    try:
        step(x)
    except StopIteration as stopped:
        return 1 + (stopped.value - before) / weights


def host_memory(corpus, scratch):
    yield "Pipeline", "The host's peak, in weights"
    for pipeline in ("bridge", "optimize"):
        yield f"`{pipeline}`", f"{_measured('host_bytes', pipeline):.2f}"
