from collections.abc import Mapping
from dataclasses import dataclass, field

from hlopass._errors import suggestion
from hlopass.annotations._normalizing import normalize
from hlopass.annotations._survey import Style, Survey
from hlopass.ir import Module
from hlopass.pipeline._pass import Pass
from hlopass.sharding._mesh import Mesh
from hlopass.splicing._sites import Kernel
from hlopass.splicing._splicer import Splicer


@dataclass(frozen=True)
class Splice(Pass):
    """Replace each bound call site with a call to its kernel, with the static arguments baked in.

    Kernels come from `--bind` and from nested modules. Each distinct combination of kernel, operand types and
    statics is traced once. A site with no binding is left alone.

    Before:  %y = stablehlo.custom_call @jax.scale(%x) {backend_config = "{\\22k\\22: 2.0}"}
    After:   %y = call @kernel_scale(%x)
    """

    mesh: Mesh | None = None
    kernels: Mapping[str, Kernel] = field(default_factory=dict, repr=False)

    def run(self, module: Module) -> None:
        if not self.kernels and not module.nested_modules:
            return
        survey = Survey(module)
        style = Style.GSPMD if survey.styles == {Style.GSPMD} else Style.SHARDY
        is_ready = (
            style is Style.SHARDY and not survey.is_mixed and self.mesh in (None, *survey.named_meshes[:1])
        )
        if not is_ready:
            normalize(module, Style.SHARDY, self.mesh)
            survey = Survey(module)
        splicer = Splicer(module, next(iter(survey.named_meshes), None), self.kernels)
        splicer.run()
        for name in self.kernels:
            if name not in splicer.targets_seen:
                raise module.error(f"no call site is named '{name}'{suggestion(name, splicer.targets_seen)}")
        if style is Style.GSPMD:
            normalize(module, style, self.mesh)
