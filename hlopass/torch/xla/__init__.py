"""Traces with torch_xla, and adds JAX functions and modules to its graphs."""

from hlopass.torch.xla._cache import CacheInfo as CacheInfo
from hlopass.torch.xla._call_jax import cache_clear as cache_clear
from hlopass.torch.xla._call_jax import cache_info as cache_info
from hlopass.torch.xla._call_jax import call_jax as call_jax
from hlopass.torch.xla._call_jax import mesh_or_global as mesh_or_global
from hlopass.torch.xla._live import protecting_live_tensors as protecting_live_tensors
from hlopass.torch.xla._modules import as_function as as_function
from hlopass.torch.xla._places import Places as Places
from hlopass.torch.xla._signature import arrange_signature as arrange_signature
from hlopass.torch.xla._sites import Recording as Recording
from hlopass.torch.xla._sites import call_site as call_site
from hlopass.torch.xla._stand_ins import Input as Input
from hlopass.torch.xla._tracing import Call as Call
from hlopass.torch.xla._tracing import Outcome as Outcome
from hlopass.torch.xla._tracing import trace as trace
