"""A kernel for the call site in rmsnorm.mlir: --bind jax.rmsnorm=examples/kernels.py:rmsnorm"""

import jax
import jax.numpy as jnp


def rmsnorm(x, gain, *, eps):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain
