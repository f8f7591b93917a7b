"""Finds the pods, meshes and amounts of recomputation with which a module fits, and ranks them.

A *layout* is a size for each axis of the module's mesh. A *candidate* is a layout on one pod, with one budget
for saved activations. This package is not part of the public API.
"""

from hlopass.planning._search import Layout as Layout
from hlopass.planning._search import Search as Search
