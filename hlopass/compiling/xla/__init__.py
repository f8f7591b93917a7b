"""Drives XLA in this process: finds the devices, compiles, and reads the result. It imports jax.

It is not part of the public API.
"""

from hlopass.compiling.xla._devices import capacity_of as capacity_of
from hlopass.compiling.xla._devices import describe_pod as describe_pod
from hlopass.compiling.xla._devices import devices_for as devices_for
from hlopass.compiling.xla._devices import devices_of as devices_of
from hlopass.compiling.xla._devices import in_partition_order as in_partition_order
from hlopass.compiling.xla._devices import pod_shape as pod_shape
from hlopass.compiling.xla._native import run_job as run_job
from hlopass.compiling.xla._stand_ins import needs_stand_ins as needs_stand_ins
from hlopass.compiling.xla._stand_ins import with_stand_ins as with_stand_ins
