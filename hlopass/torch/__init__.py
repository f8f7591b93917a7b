"""PyTorch functions as modules and compiled steps, and JAX functions and modules inside them."""

from hlopass.torch._export import export
from hlopass.torch._jit import Jitted, jit
from hlopass.torch.calls import CacheInfo, as_function, cache_clear, cache_info, call_jax, call_site

__all__ = [
    "CacheInfo",
    "Jitted",
    "as_function",
    "cache_clear",
    "cache_info",
    "call_jax",
    "call_site",
    "export",
    "jit",
]
