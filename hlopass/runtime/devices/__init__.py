"""Loads an executable onto devices, places its arguments and calls it. It imports jax.

It is not part of the public API.
"""

from hlopass.runtime.devices._call_adapter import layers_of as layers_of
from hlopass.runtime.devices._cards import as_tensor_on as as_tensor_on
from hlopass.runtime.devices._cards import is_on_a_card as is_on_a_card
from hlopass.runtime.devices._host_copies import is_readable_here as is_readable_here
from hlopass.runtime.devices._host_copies import own_shards as own_shards
from hlopass.runtime.devices._host_copies import to_host as to_host
from hlopass.runtime.devices._processes import Cluster as Cluster
from hlopass.runtime.devices._processes import from_each_process as from_each_process
from hlopass.runtime.devices._processes import from_first_process as from_first_process
from hlopass.runtime.devices._processes import others_arrive as others_arrive
from hlopass.runtime.devices._processes import spans_processes as spans_processes
from hlopass.runtime.devices._processes import with_unequal_replicas as with_unequal_replicas
from hlopass.runtime.devices._runtime import Runtime as Runtime
from hlopass.runtime.devices._unread import Unread as Unread
