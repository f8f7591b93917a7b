from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from hlopass.analysis import Role
from hlopass.ir import Module
from hlopass.passes.auto_shard._outline import Kind, Outline
from hlopass.passes.auto_shard._pricing import Pricing
from hlopass.passes.auto_shard._strategy import SPLITTING, Strategy, Use
from hlopass.pipeline import Context, Pass, Requires
from hlopass.sharding import (
    Mesh,
    Sharding,
    Style,
    declare_mesh,
    meshes_of,
    set_device_count,
    set_shardings,
    sharding_of,
)
from hlopass.targets import CHIPS


@dataclass(frozen=True)
class AutoShard(Pass):
    """Choose a sharding on the mesh for each argument that has none, and for the new value of each.

    Each axis of the mesh gets one use: data parallelism, FSDP, the sequence, or tensor parallelism. A rough
    model of the target, or else of a v5e, picks the fastest choice whose state fits. `--verbose` says which.
    It writes only shardings, and `optimize` then has the activations follow. A `strategy` makes the choice
    yourself: it is a mesh whose axes are named `data`, `fsdp`, `sequence`, `tensor` or `idle`.

    Before:  func.func @main(%ids: tensor<8x512xi32>, %w: tensor<64x256xf32>)
    After:   func.func @main(%ids {sdy.sharding = [{"x"}, {}]}, %w {sdy.sharding = [{"x"}, {"y"}]})
    """

    requires = Requires.SHARDY | Requires.STATIC_SHAPES

    strategy: Mesh | None = None

    def apply(self, module: Module, context: Context) -> bool:
        if not (mesh := self.strategy or context.mesh):
            raise module.error("auto-shard needs a mesh, such as --mesh x=4,y=4")
        outline = Outline(module)
        written = {port.index: sharding for port in module.main.inputs if (sharding := sharding_of(port))}
        if not self.strategy:
            strategy = _cheapest(mesh, outline, written, context)
        elif context.mesh and context.mesh.axes and context.mesh != mesh and written:
            raise module.error(f"the module has shardings on the mesh {context.mesh}, and not on {mesh}")
        elif not (strategy := Strategy.named_by(mesh)).suits(outline):
            raise module.error(f"the sizes of {mesh} do not divide the dimensions that they are to split")
        _write(module, strategy, outline, written)
        return True


def _cheapest(mesh: Mesh, outline: Outline, written: dict[int, Sharding], context: Context) -> Strategy:
    chip, main = context.chip if context.chip and context.chip.memory else CHIPS["v5e"], context.module.main
    possible = (
        each for each in Strategy.all_on(mesh, _allowed(mesh, outline, written)) if each.suits(outline)
    )
    strategy = min(possible, key=Pricing(outline, chip, context.memory or chip.memory))
    context.remark(main, f"chose that {strategy}")
    for axis in strategy.axes([Use.IDLE]):
        context.warn(
            main, f"the axis '{axis}' only replicates, since its size divides nothing that could be split"
        )
    return strategy


def _allowed(mesh: Mesh, outline: Outline, written: dict[int, Sharding]) -> dict[str, set[Use]]:
    """Where the data has a sharding, an axis splits the batch or the tokens exactly if it does so there."""
    allowed = {name: set(Use) if size > 1 else {Use.IDLE} for name, size in mesh.axes}
    decided = (
        (set(SPLITTING[kind]), {axis.name for axis in dim.axes})
        for index, sharding in written.items()
        if (argument := outline.arguments.get(index)) and argument.role is Role.DATA
        for (kind, _), dim in zip(argument.dims, sharding.dims)
        if kind in (Kind.BATCH, Kind.TOKENS) and not dim.is_open
    )
    for uses, axes in decided:
        for name, before in allowed.items():
            allowed[name] = (before & uses if name in axes else before - uses) or before
    return allowed


def _write(module: Module, strategy: Strategy, outline: Outline, written: dict[int, Sharding]) -> None:
    mesh, main, (of_inputs, of_outputs) = strategy.mesh, module.main, outline.classes
    if mesh not in meshes_of(module).values():
        declare_mesh(module, mesh)
    set_device_count(module, mesh.size)
    state = {index for index, each in outline.arguments.items() if each.role is not Role.DATA}
    by_class: dict[Hashable, Sharding] = {
        of_inputs[index]: written[index] for index in written.keys() & state
    }
    with main.batch():
        inputs, outputs = main.inputs, main.outputs
        for index, argument in outline.arguments.items():
            own = Sharding.from_spec(mesh, strategy.spec(argument))
            sharding = written.get(index) or (
                by_class.setdefault(of_inputs[index], own) if index in state else own
            )
            updated = [] if (result := inputs[index].donated_to) is None else [outputs[result]]
            for port in (inputs[index], *updated):
                if not sharding_of(port):
                    set_shardings(port, [sharding], Style.SHARDY)
        for index, key in of_outputs.items():
            if key in by_class and not sharding_of(outputs[index]):
                set_shardings(outputs[index], [by_class[key]], Style.SHARDY)
