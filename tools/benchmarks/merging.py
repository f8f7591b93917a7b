"""What `optimize` could gain by merging sibling matmuls into one, or an update's three loops into one.

Phi-3 is a Llama that stores its siblings' weights joined, so it shows the most that a pass could gain.
"""

import numpy as np

from benchmarks.measuring import least_cpu_seconds
from benchmarks.race_cpu import training
from benchmarks.workloads import export_training_step

TARGET = "h100:1"
_SETTINGS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def against_apart(_scratch):
    """Each figure is that of the merged form over that of the plain one, in bfloat16, after `optimize`."""
    yield "Merged", "CPU time", "H100's memory", "H100's traffic"
    for name, ratios in {
        "Sibling matmuls: Phi-3 over Llama": np.divide(_decoder("phi3"), _decoder("llama")),
        "AdamW's three results as one array": np.divide(_update(is_merged=True), _update(is_merged=False)),
    }.items():
        yield name, *(f"{ratio:.2f}x" for ratio in ratios)


def _decoder(architecture):
    """Return the costs of a training step of two layers. The vocabulary is small, so that they dominate."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def model_and_batch(sizes, shape):
        settings = dict(zip(_SETTINGS, sizes), num_hidden_layers=2, vocab_size=1024, use_cache=False)
        config = AutoConfig.for_model(architecture, **settings, pad_token_id=0, eos_token_id=1)
        batch = {name: torch.randint(1024, shape) for name in ("input_ids", "labels")}
        return AutoModelForCausalLM.from_config(config).to(torch.bfloat16), batch

    step = training(*model_and_batch((576, 1536, 9, 3), (2, 512)), "optimize")
    with torch.device("meta"):
        large = model_and_batch((4096, 14336, 32, 8), (2, 4096))
    return least_cpu_seconds(step, rounds=20), *_on_a_gpu(export_training_step(*large, platform="cuda"))


def _update(*, is_merged):
    """Return the costs of one weight's update. On a CPU, only parts of one array share a loop."""
    import jax
    import jax.numpy as jnp

    import hlopass.jax

    def update(weight, mean, square, gradient):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        results = 0.999 * weight - 1e-3 * mean / (jnp.sqrt(square) + 1e-8), mean, square
        return tuple(jax.lax.optimization_barrier(jnp.stack(results))) if is_merged else results

    arrays = [jnp.full((4096, 4096), 0.01, jnp.bfloat16) for _ in range(4)]
    module = hlopass.jax.export(update, arrays, donate=(0, 1, 2), platform="cuda")
    step = hlopass.jax.jit(update, pipeline="optimize", donate_argnums=(0, 1, 2))

    def call():
        arrays[:3] = jax.block_until_ready(step(*arrays))

    return least_cpu_seconds(call, rounds=20), *_on_a_gpu(module)


def _on_a_gpu(module):
    import hlopass

    estimate = hlopass.estimate(hlopass.run(module, "optimize", target=TARGET), TARGET)
    return estimate.peak_bytes, estimate.time.traffic_bytes
