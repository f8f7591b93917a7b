from dataclasses import dataclass

from hlopass.annotations._normalizing import normalize
from hlopass.annotations._survey import Style
from hlopass.ir import Module
from hlopass.pipeline._pass import Pass
from hlopass.sharding._mesh import Mesh


@dataclass(frozen=True)
class NormalizeShardings(Pass):
    """Check every sharding, and write all of them in one style, in one spelling, on one mesh.

    Each device keeps its slices. Without `mesh`, the module's own is used if it expresses every sharding, and
    otherwise one is inferred; there are several only if no single mesh exists.

    Before:  %x: tensor<8x8xf32> {mhlo.sharding = "{devices=[4,1,2]0,4,1,5,2,6,3,7 last_tile_dim_replicate}"}
    After:   %x: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"model"}, {}]>}
    """

    sharding: Style = Style.SHARDY
    mesh: Mesh | None = None
    device_ids: tuple[int, ...] | None = None

    def run(self, module: Module) -> None:
        if self.device_ids and not self.mesh:
            raise module.error("device-ids gives the order of a mesh, so it needs a mesh too")
        mesh = Mesh(self.mesh.axes, self.device_ids) if self.mesh and self.device_ids else self.mesh
        normalize(module, Style(self.sharding), mesh)
