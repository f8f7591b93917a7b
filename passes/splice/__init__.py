"""Puts kernels in the place of call sites.

The *host* is the module that has the sites. A *site* is a custom call or a composite that names a kernel. A
*static* is an argument that the site gives as an attribute, and that is baked into the kernel. An *instance*
is a kernel made for one combination of operand types, statics and mesh.
"""

from hlopass.passes.splice._mesh_bridge import place_kernel, require_callable
from hlopass.passes.splice._module_kernel import ModuleKernel
from hlopass.passes.splice._pass import Splice, splice
from hlopass.passes.splice._sites import SITE_OPS, statics_attribute
from hlopass.passes.splice._splicer import Splicer, make_internal

__all__ = [
    "SITE_OPS",
    "ModuleKernel",
    "Splice",
    "Splicer",
    "make_internal",
    "place_kernel",
    "require_callable",
    "splice",
    "statics_attribute",
]
