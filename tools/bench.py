"""Prints the tables of docs/performance.md. Every figure is a ratio of two things measured in this run.

    python tools/bench.py --corpus FOLDER [SECTION...]
    python tools/bench.py card

FOLDER holds big/llama_train_8, big/llama_train_80, models, pairs, jax and torch. Beside it are by_hand.py,
which writes the hand-tuned step; peak.py, which asks a compiler for a module's memory; and workloads.py,
which exports stock steps. `card` needs none of that. It runs on a real GPU, or else rehearses on the CPU.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    calls,
    card,
    compiling,
    corpus,
    gpus,
    models,
    passes,
    planning,
    pytorch,
    scaling,
    second_run,
    stock,
    time_model,
)
from benchmarks.measuring import print_table

SECTIONS = {
    "optimize": models.optimize,
    "optimize-gpu": gpus.optimize,
    "stock-steps": stock.never_worse,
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
    "torch-second-run": second_run.first_step,
    "torch-host": pytorch.host_memory,
    "pairs": corpus.pairs,
    "collectives": corpus.collectives,
}


def print_section(name, corpus_folder):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HLOPASS_CACHE_DIR"] = scratch
        print(f"\n## {name}\n")
        print_table(SECTIONS[name](corpus_folder, Path(scratch)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--corpus", type=Path)
    of_card = parser.add_argument_group("for card")
    of_card.add_argument("--out", type=Path, default="card-results", help="the folder for results and logs")
    of_card.add_argument("--only", default="", help="a regular expression for jobs, such as 'race hlopass'")
    of_card.add_argument("--rehearse", action="store_true", help="stay on the CPU even if there is a GPU")
    options = parser.parse_args()
    if options.sections == ["card"]:
        sys.exit(card.main(options.out.resolve(), is_rehearsal=options.rehearse, only=options.only))
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"'{unknown[0]}' is no section of the corpus")
    if not options.corpus:
        parser.error("all but card need --corpus")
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
