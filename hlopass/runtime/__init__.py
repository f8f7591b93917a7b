"""Loads an executable onto devices, places its arguments and calls it.

It imports jax, and is not part of the public API.
"""

from hlopass.runtime._agreement import from_each_process as from_each_process
from hlopass.runtime._agreement import from_first_process as from_first_process
from hlopass.runtime._agreement import others_arrive as others_arrive
from hlopass.runtime._agreement import spans_processes as spans_processes
from hlopass.runtime._agreement import with_unequal_replicas as with_unequal_replicas
from hlopass.runtime._arrays import from_torch as from_torch
from hlopass.runtime._arrays import is_integer as is_integer
from hlopass.runtime._arrays import read_inputs as read_inputs
from hlopass.runtime._arrays import to_torch as to_torch
from hlopass.runtime._arrays import write_outputs as write_outputs
from hlopass.runtime._processes import Cluster as Cluster
from hlopass.runtime._processes import is_readable_here as is_readable_here
from hlopass.runtime._processes import to_host as to_host
from hlopass.runtime._runtime import Runtime as Runtime
from hlopass.runtime._stacking import original_numbers as original_numbers
from hlopass.runtime._stacking import unstacked as unstacked
