"""Traces with torch_xla, and adds modules to its live graphs. Nothing else imports torch_xla."""

from hlopass.torch.xla._modules import LiveComputation as LiveComputation
from hlopass.torch.xla._modules import as_function as as_function
from hlopass.torch.xla._modules import live_platform as live_platform
from hlopass.torch.xla._modules import live_site as live_site
from hlopass.torch.xla._modules import xla_tensor as xla_tensor
from hlopass.torch.xla._tracer import XlaTracer as XlaTracer
from hlopass.torch.xla._tracer import require_free_tpu as require_free_tpu
