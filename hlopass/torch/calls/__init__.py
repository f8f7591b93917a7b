"""Calls JAX functions and modules from PyTorch: as sites in a trace, or in a live torch_xla graph."""

from hlopass.torch.calls._call_jax import cache_clear as cache_clear
from hlopass.torch.calls._call_jax import cache_info as cache_info
from hlopass.torch.calls._call_jax import call_jax as call_jax
from hlopass.torch.calls._call_jax import mesh_or_global as mesh_or_global
from hlopass.torch.calls._live_graphs import CacheInfo as CacheInfo
from hlopass.torch.calls._live_graphs import as_function as as_function
from hlopass.torch.calls._sites import Recording as Recording
from hlopass.torch.calls._sites import call_site as call_site
