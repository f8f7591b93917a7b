"""Which jaxlibs have faulty reductions in YNNPACK, the library of XLA's CPU backend.

Compiling keeps XLA from using them, so there the planner gives every program the forms that replace them.
"""

import jaxlib.version

FAULTY_SINCE, FIXED_IN = (0, 10, 2), (0, 11, 2)
HAS_FAULTY_REDUCTIONS = FAULTY_SINCE <= jaxlib.version.__version_info__ < FIXED_IN
