"""Calls executables: their arguments on the host, stacked or not. Importing it does not import jax.

It is not part of the public API.
"""

from hlopass.runtime._arrays import from_torch as from_torch
from hlopass.runtime._arrays import to_torch as to_torch
from hlopass.runtime._arrays import write_outputs as write_outputs
from hlopass.runtime._executable import Executable as Executable
from hlopass.runtime._stacking import numbers_before_stacking as numbers_before_stacking
from hlopass.runtime._stacking import original_numbers as original_numbers
