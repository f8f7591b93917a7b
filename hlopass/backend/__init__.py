"""Drives XLA in this process: finds the devices, compiles, and reads the result.

It imports jax, and is not part of the public API.
"""

from hlopass.backend._devices import describe_pod as describe_pod
from hlopass.backend._devices import devices_of as devices_of
from hlopass.backend._devices import in_partition_order as in_partition_order
from hlopass.backend._devices import pod_shape as pod_shape
from hlopass.backend._native import run_job as run_job
from hlopass.backend._profiling import profile_job as profile_job
