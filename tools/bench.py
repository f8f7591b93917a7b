"""Prints the tables of docs/performance.md. Every figure is a ratio of two things measured in this run.

    python tools/bench.py --corpus FOLDER [SECTION...]

FOLDER holds big/llama_train_8, big/llama_train_80, models, pairs, jax and torch. Beside it are by_hand.py,
which writes the hand-tuned step; peak.py, which asks a compiler for a module's memory; workloads.py, which
exports stock steps; and race.py, which times one contender on a GPU.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    calls,
    compiling,
    corpus,
    gpus,
    models,
    passes,
    planning,
    pytorch,
    scaling,
    stock,
    time_model,
)

SECTIONS = {
    "optimize": models.optimize,
    "optimize-gpu": gpus.optimize,
    "stock-steps": stock.never_worse,
    "race": gpus.race,
    "published-steps": time_model.published,
    "own-steps": time_model.own_runs,
    "estimate": models.estimate,
    "plan": models.plan,
    "plan-unsharded": planning.unsharded,
    "auto-shard": planning.auto_shard,
    "passes": passes.against_the_floor,
    "scaling": scaling.scaling,
    "scaling-compiles": scaling.scaling_of_compiles,
    "constants": passes.large_constants,
    "cache": compiling.cache_hits,
    "rolling": compiling.rolling,
    "steps": calls.step_time,
    "dispatch": calls.dispatch,
    "intercept": calls.intercept,
    "call_jax": calls.call_jax,
    "tracers": pytorch.tracers,
    "torch-calls": pytorch.calls,
    "torch-host": pytorch.host_memory,
    "pairs": corpus.pairs,
    "collectives": corpus.collectives,
}


def print_section(name, corpus_folder):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HLOPASS_CACHE_DIR"] = scratch
        print(f"\n## {name}\n")
        for index, row in enumerate(SECTIONS[name](corpus_folder, Path(scratch))):
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
            if index == 0:
                print("|---" * len(row) + "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--corpus", type=Path, required=True)
    options = parser.parse_args()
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
    for name in options.sections or SECTIONS:
        # A process starts with its parent's peak memory, so no section may leave its imports to the next.
        section = multiprocessing.get_context("spawn").Process(
            target=print_section, args=(name, options.corpus.resolve())
        )
        section.start()
        section.join()
        if section.exitcode:
            sys.exit(f"the section {name} failed")


if __name__ == "__main__":
    main()
