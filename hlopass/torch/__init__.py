"""PyTorch functions as modules and compiled steps, and JAX functions and modules inside them."""

from hlopass.torch._export import export
from hlopass.torch._jit import Jitted, counts, jit
from hlopass.torch.calls import CacheInfo, as_function, cache_clear, cache_info, call_jax, call_site
from hlopass.torch.tape import Counts

__all__ = [
    "CacheInfo",
    "Counts",
    "Jitted",
    "as_function",
    "cache_clear",
    "cache_info",
    "call_jax",
    "call_site",
    "counts",
    "export",
    "jit",
]
