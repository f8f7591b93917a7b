"""Exports a function: runs it once on tensors without values, and makes a module with the user's signature.

A *tracer* builds the graph: it is hlopass's own recorder, or torch_xla. This package has all that the two
share.
"""

from hlopass.torch.tracing._optimizers import TensorFactors as TensorFactors
from hlopass.torch.tracing._optimizers import outer_optimizer as outer_optimizer
from hlopass.torch.tracing._refusals import REWRITE as REWRITE
from hlopass.torch.tracing._refusals import NeedsValuesError as NeedsValuesError
from hlopass.torch.tracing._refusals import cannot_record as cannot_record
from hlopass.torch.tracing._refusals import changed_outer_tensor as changed_outer_tensor
from hlopass.torch.tracing._refusals import locating_refusals as locating_refusals
from hlopass.torch.tracing._refusals import needed_value as needed_value
from hlopass.torch.tracing._refusals import outer_weight as outer_weight
from hlopass.torch.tracing._refusals import reads_memory as reads_memory
from hlopass.torch.tracing._refusals import remedy_for as remedy_for
from hlopass.torch.tracing._rehearsal import Rehearsal as Rehearsal
from hlopass.torch.tracing._signature import arrange_signature as arrange_signature
from hlopass.torch.tracing._signature import bake_in as bake_in
from hlopass.torch.tracing._tensors import ResultTypes as ResultTypes
from hlopass.torch.tracing._tensors import numpy_dtype as numpy_dtype
from hlopass.torch.tracing._tensors import result_types as result_types
from hlopass.torch.tracing._tensors import tensors_by_path as tensors_by_path
from hlopass.torch.tracing._tensors import torch_dtype as torch_dtype
from hlopass.torch.tracing._tensors import type_of as type_of
from hlopass.torch.tracing._tensors import without_gradient as without_gradient
from hlopass.torch.tracing._trace import Call as Call
from hlopass.torch.tracing._trace import Traced as Traced
from hlopass.torch.tracing._trace import role_of_argument as role_of_argument
from hlopass.torch.tracing._trace import trace as trace
from hlopass.torch.tracing._tracer import Input as Input
from hlopass.torch.tracing._tracer import Place as Place
from hlopass.torch.tracing._tracer import SiteWriter as SiteWriter
from hlopass.torch.tracing._tracer import Tracer as Tracer
