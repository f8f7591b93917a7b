from __future__ import annotations

from dataclasses import dataclass

from hlopass.analysis import Survey
from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, Port, Value, is_static, move_ops, with_shape
from hlopass.pipeline import Context, Pass, Requires
from hlopass.sharding import (
    Collective,
    ManualRegion,
    Mesh,
    Sharding,
    Style,
    declare_mesh,
    set_device_count,
    set_shardings,
)

# The groups of any other collective list every device.
_AMONG_SOME = ("stablehlo.collective_broadcast", "stablehlo.collective_permute")


@dataclass(frozen=True)
class StackRanks(Pass):
    """Turn the module of one rank, which has collectives and no shardings, into that of all the ranks.

    Each argument and result gains a first dimension with a row for each rank, and the body becomes a manual
    region. The ranks are the devices of the module's mesh, or else those that its collectives list. Compiling
    runs this pass by itself.

    Before:  func.func @main(%x: tensor<8xf32>) { all_reduce %x, replica_groups = [[0, 1]] }
    After:   func.func @main(%x: tensor<2x8xf32> {sdy.sharding = <@mesh, [{"ranks"}, {}]>}) {
               sdy.manual_computation(%x) manual_axes={"ranks"} { all_reduce (reshape %x) }
    """

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        survey, main = Survey.of(module), module.main
        if not survey.is_for_one_rank:
            return False
        for port in main.ports:
            if not is_static(port.type):
                raise port.error(f"{port} is a {port.type}, and the ranks can stack only static tensors")
        mesh = _mesh_of(survey)
        for collective in _among_all(survey):
            if (count := collective.device_count) < mesh.size:
                raise collective.op.error(
                    f"'{collective.op.name}' lists {count} devices, and the module is for {mesh.size}"
                )
        set_device_count(module, mesh.size)
        if mesh not in survey.named_meshes:
            declare_mesh(module, mesh)
        inputs = tuple(_by_rank(port, mesh) for port in main.inputs)
        outputs = tuple(_by_rank(port, mesh) for port in main.outputs)
        ManualRegion(inputs, outputs, mesh.whole_axes).write_to(_wrap_body(main, mesh.size))
        with main.batch():
            for port, sharding in zip(main.ports, (*inputs, *outputs)):
                set_shardings(port, [sharding], Style.SHARDY)
                port.attributes.discard("mhlo.layout_mode")  # It orders the dimensions of one row.
        module.attributes.discard(
            "mhlo.xla_entry_computation_parameter_layouts", "mhlo.xla_entry_computation_result_layout"
        )
        return True


def _among_all(survey: Survey) -> list[Collective]:
    return [
        collective
        for collective in survey.collectives
        if collective.names_devices and collective.op.name not in _AMONG_SOME
    ]


def _mesh_of(survey: Survey) -> Mesh:
    """Return the mesh of the ranks. Row `n` is on device `n`, whatever order the module's mesh has."""
    if survey.device_count > 1:
        return Mesh(survey.named_meshes[0].axes if survey.named_meshes else {"ranks": survey.device_count})
    counts = [collective.device_count for collective in _among_all(survey)]
    if max(counts, default=0) < 2:
        raise survey.collectives[0].op.error(
            "the module is for one rank, and nothing says how many there are",
            "state their number, as in: hlopass run IN --mesh ranks=8 -o OUT",
        )
    return Mesh({"ranks": max(counts)})


def _wrap_body(main: Function, count: int) -> Op:
    """Move the ops into a new manual region, which takes and gives a row for each of `count` ranks."""
    (*ops, end), inputs, outputs = main.ops, main.inputs, main.outputs
    stacks = [_with_rows(port, count) for port in outputs]
    region = end.insert_before("sdy.manual_computation", main.body.arguments, stacks, regions=1)
    [body] = region.regions

    def reshaped(value: Value, type: ir.Type) -> Value:
        return body.terminator.insert_before("stablehlo.reshape", [value], [type]).result

    rows = body.create_body([_with_rows(port, 1) for port in inputs])
    inside = {port.value: reshaped(row, port.type) for port, row in zip(inputs, rows)}
    move_ops(ops, body.terminator, inside)
    body.set_returned([reshaped(inside.get(port.value, port.value), _with_rows(port, 1)) for port in outputs])
    main.set_outputs(region.results, [port.attributes.raw_items() for port in outputs])
    for port in inputs:
        port.value.change_type(_with_rows(port, count))
    return region


def _with_rows(port: Port, count: int) -> ir.Type:
    shape = list(port.type.shape)
    shape.insert(_rank_dimension(port), count)
    return with_shape(port.type, shape)


def _by_rank(port: Port, mesh: Mesh) -> Sharding:
    spec = [[*mesh.shape] if dim == _rank_dimension(port) else None for dim in range(port.type.rank + 1)]
    return Sharding.from_spec(mesh, spec)


def _rank_dimension(port: Port) -> int:
    """Return where the dimension of the ranks goes: first, but after the layers of a stack."""
    return 1 if "hlopass.stacked_from" in port.attributes else 0
