from collections.abc import Mapping
from dataclasses import dataclass

from hlopass.analysis import Survey
from hlopass.errors import suggestion
from hlopass.ir import Module
from hlopass.passes.normalize_shardings import normalize
from hlopass.passes.splice._splicer import Splicer
from hlopass.pipeline import Context, Kernel, Pass, Requires
from hlopass.sharding import Mesh, Style


@dataclass(frozen=True)
class Splice(Pass):
    """Replace each bound call site with a call to its kernel, with the static arguments baked in.

    Kernels come from `--bind` and from nested modules. Each distinct combination of kernel, operand types and
    statics is traced once. A site with no binding is left alone.

    Before:  %y = stablehlo.custom_call @jax.scale(%x) {backend_config = "{\\22k\\22: 2.0}"}
    After:   %y = call @kernel_scale(%x)
    """

    mesh: Mesh | None = None

    # It converts to Shardy by itself, and only if there is a kernel, so that it can leave a module untouched.
    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        # Those sites do not exist until `raise-attention` has run, so `lower-attention` binds them.
        kernels = {
            name: each for name, each in context.kernels.items() if not name.startswith("hlopass.attention")
        }
        return bool(kernels or module.nested_modules) and splice(
            module, kernels, self.mesh or context.requested_mesh
        )


def splice(module: Module, kernels: Mapping[str, Kernel], mesh: Mesh | None) -> bool:
    """Splice these kernels and the nested ones in. A kernel that matches no site is an error."""
    survey = Survey.of(module)
    style = survey.style
    if style is Style.GSPMD or survey.is_mixed or mesh not in (None, *survey.named_meshes[:1]):
        normalize(module, Style.SHARDY, mesh)
    splicer = Splicer(module, next(iter(Survey.of(module).named_meshes), None), kernels)
    splicer.run()
    for name in kernels:
        if name not in splicer.targets_seen:
            raise module.error(f"no call site is named '{name}'{suggestion(name, splicer.targets_seen)}")
    if style is Style.GSPMD:
        normalize(module, style, mesh)
    return True
