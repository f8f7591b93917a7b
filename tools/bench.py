"""Prints the tables of docs/performance.md. Every figure is a ratio of two things measured in this run.

    python tools/bench.py SECTION...
    python tools/bench.py card

A section makes its own inputs, and needs no accelerator. Those that name a GPU need the `cuda` extra, and
those with a stock model need PyTorch and `transformers`. `card` runs on a real GPU, or rehearses on the CPU.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    calls,
    card,
    cpu_kernels,
    hashing,
    merging,
    offloading,
    optimizing,
    passes,
    planning,
    pytorch,
    race_cpu,
    race_jax,
    scaling,
    second_run,
    stock,
    time_model,
)
from benchmarks.measuring import print_table

SECTIONS = {
    "optimize-gpu": functools.partial(optimizing.against_the_rewrite, target="h100:16"),
    "optimize-tpu": functools.partial(optimizing.against_the_rewrite, target="v5e:4x4"),
    "offloading": offloading.on_one_card,
    "stock-steps": stock.never_worse,
    "published-steps": time_model.published,
    "own-steps": time_model.own_runs,
    "estimate": optimizing.estimate,
    "plan-unsharded": planning.unsharded,
    "auto-shard": planning.auto_shard,
    "passes": passes.against_the_floor,
    "scaling": scaling.scaling,
    "constants": passes.large_constants,
    "cache": hashing.cache_hits,
    "dispatch": calls.dispatch,
    "intercept": calls.intercept,
    "tracers": pytorch.tracers,
    "torch-calls": pytorch.calls,
    "torch-second-run": second_run.first_step,
    "torch-host": pytorch.host_memory,
    "race-cpu": race_cpu.against_pytorch,
    "race-cpu-others": functools.partial(race_cpu.against_pytorch, names=race_cpu.OTHERS),
    "race-jax": race_jax.against_jit,
    "cpu-kernels": cpu_kernels.against_pytorch,
    "merging": merging.against_apart,
    "pairs": hashing.pairs,
}


def print_section(name):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HLOPASS_CACHE_DIR"] = scratch
        print(f"\n## {name}\n")
        print_table(SECTIONS[name](Path(scratch)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sections", nargs="+", choices=[*SECTIONS, "card"], metavar="SECTION", help="%(choices)s"
    )
    of_card = parser.add_argument_group("for card")
    of_card.add_argument("--out", type=Path, default="card-results", help="the folder for results and logs")
    of_card.add_argument("--only", default="", help="a regular expression for jobs, such as 'race hlopass'")
    of_card.add_argument("--rehearse", action="store_true", help="stay on the CPU even if there is a GPU")
    options = parser.parse_args()
    if options.sections == ["card"]:
        sys.exit(card.main(options.out.resolve(), is_rehearsal=options.rehearse, only=options.only))
    if "card" in options.sections:
        parser.error("card runs by itself")
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="8",
        PJRT_DEVICE="CPU",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-8",
        TPU_WORKER_HOSTNAMES="localhost",
        TF_CPP_MIN_LOG_LEVEL="3",
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    for name in options.sections:
        # A process starts with its parent's peak memory, so no section may leave its imports to the next.
        section = multiprocessing.get_context("spawn").Process(target=print_section, args=(name,))
        section.start()
        section.join()
        if section.exitcode:
            sys.exit(f"the section {name} failed")


if __name__ == "__main__":
    main()
