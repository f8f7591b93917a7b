"""The converters for torch_xla and DTensor. PyTorch's own arithmetic is the oracle for DTensor."""

import numpy as np
import pytest
import torch
import torch_xla
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DeviceMesh, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch_xla.distributed import spmd

from hlopass import HlopassError
from hlopass.sharding import (
    Mesh,
    Sharding,
    from_dtensor,
    from_dtensor_spec,
    from_torch_xla,
    from_xla_tensor,
    parse,
    to_dtensor,
    to_dtensor_spec,
    to_torch_xla,
)
from layouts import EIGHT_DEVICES, OTHER_COUNTS, layouts

MESH = Mesh({"data": 2, "model": 4}, [3, 6, 1, 4, 7, 0, 5, 2])


def device_mesh(mesh=MESH, **names):
    ranks = torch.tensor(list(mesh.devices)).reshape(list(mesh.shape.values()))
    return DeviceMesh("xla", ranks, **names)


def assert_same_parts(sharding, mesh, placements, shape):
    """Cut a tensor as `distribute_tensor` does: one mesh dimension after another."""
    whole = torch.arange(int(np.prod(shape))).reshape(shape)
    slices = sharding.device_slices(shape)
    for coordinate in np.ndindex(*mesh.mesh.shape):
        part = whole
        for placement, count, at in zip(placements, mesh.mesh.shape, coordinate):
            if placement.is_shard():
                part = placement._split_tensor(part, count, with_padding=False)[0][at]
        assert part.flatten().tolist() == whole[slices[int(mesh.mesh[coordinate])]].flatten().tolist()


@given(layouts(EIGHT_DEVICES + OTHER_COUNTS[:5]))
def test_dtensor_gives_each_rank_the_same_part(layout):
    mesh, spec, shape = layout
    sharding = Sharding.from_spec(mesh, spec)
    converted = to_dtensor_spec(sharding, shape, torch.float32)
    assert_same_parts(sharding, converted.mesh, converted.placements, shape)
    back = from_dtensor_spec(converted)
    assert (back, back.mesh) == (sharding, mesh)


@given(
    st.lists(st.sampled_from([Shard(0), Shard(1), Shard(-1), Replicate()]), min_size=2, max_size=2),
    st.tuples(st.integers(1, 17), st.integers(1, 17)),
)
def test_uneven_placements_keep_each_part_or_are_refused(placements, shape):
    try:
        sharding = from_dtensor(device_mesh(), placements, shape)
    except HlopassError as error:
        assert "differently" in error.message
        assert placements[0].dim % 2 == placements[1].dim % 2
    else:
        assert_same_parts(
            sharding, device_mesh(), [Shard(1) if each == Shard(-1) else each for each in placements], shape
        )


def test_two_axes_on_one_dimension_keep_their_order():
    def placements(*axes):
        return to_dtensor(Sharding.from_spec(MESH, [axes]), [8])[1]

    assert placements("data", "model") == (Shard(0), Shard(0))
    assert placements("model", "data") == (_StridedShard(0, split_factor=4), Shard(0))


def test_a_mesh_of_another_device_type_needs_a_process_group():
    with pytest.raises(HlopassError, match="init_process_group"):
        to_dtensor(Sharding.from_spec(MESH, ["data"]), [8], "cpu")


def test_partial_results_are_unreduced_axes():
    placements = (Partial("max"), Shard(0))
    sharding = from_dtensor(device_mesh(mesh_dim_names=("data", "model")), placements, [8])
    assert (str(sharding), sharding.reduction) == ("[model] unreduced=data", "max")
    assert to_dtensor(sharding, [8])[1] == placements


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([Shard(0)], "1 placements are given for a mesh of 2"),
        ([Shard(1), Replicate()], "out of range for rank 1"),
        ([Partial("avg"), Replicate()], "combine by avg"),
        ([_StridedShard(0, split_factor=2), Replicate()], "several slices"),
    ],
)
def test_what_xla_cannot_express_is_refused(placements, message):
    with pytest.raises(HlopassError, match=message):
        from_dtensor(device_mesh(), placements, [8])


@pytest.mark.parametrize(
    "convert", [lambda each: to_dtensor(each, [8]), to_torch_xla], ids=["dtensor", "torch_xla"]
)
@pytest.mark.parametrize(
    "sharding",
    [
        *map(parse, ["{replicated}", "{manual}", "{maximal device=1}", '<mesh<["a"=8]>, [{"a", ?}]>']),
        Sharding.from_spec(MESH, ["data"], "pinned_host"),
    ],
    ids=str,
)
def test_what_torch_cannot_express_is_refused(convert, sharding):
    with pytest.raises(HlopassError, match="cannot express"):
        convert(sharding)


@given(layouts())
def test_torch_xla_puts_the_same_slice_on_each_device(layout):
    mesh, spec, shape = layout
    sharding = Sharding.from_spec(mesh, spec)
    torch_mesh, torch_spec = to_torch_xla(sharding)
    assert from_torch_xla(torch_mesh, torch_spec) == sharding
    whole = torch.arange(float(np.prod(shape))).reshape(shape)
    tensor = spmd.mark_sharding(whole.to(torch_xla.device()), torch_mesh, torch_spec)
    assert from_xla_tensor(tensor, torch_mesh) == sharding
    slices = sharding.device_slices(shape)
    for shard in tensor.local_shards:
        assert torch.equal(shard.data, whole[slices[int(shard.shard_device.partition(":")[2])]])


def test_a_mesh_without_names_is_indexed_by_number():
    sharding = from_torch_xla(spmd.Mesh(list(MESH.devices), (2, 4)), (None, (1, 0)))
    assert sharding == Sharding.from_spec(MESH, [None, ("model", "data")])


def test_a_live_tensor_is_never_stale(xla, mesh):
    tensor = torch.ones(8, 8).to(xla)
    assert from_xla_tensor(tensor).is_replicated
    spmd.mark_sharding(tensor, mesh, ("model", None))
    assert str(from_xla_tensor(tensor)) == "[model, -]"
    assert str(from_xla_tensor(tensor.t() * 2)) == "[-, model]"
    tensor.add_(1)
    assert str(from_xla_tensor(tensor)) == "[model, -]"
    torch_xla.sync()
    spmd.clear_sharding(tensor)
    assert str(from_xla_tensor(tensor)) == "[model, -]"  # That moves no data.
    assert from_xla_tensor(tensor.sum()).is_replicated
    assert tensor.cpu().tolist() == [[2] * 8] * 8


def test_a_tensor_without_a_mesh_is_an_error(xla, monkeypatch):
    monkeypatch.setattr(spmd.xla_sharding, "_GLOBAL_MESH", None)
    with pytest.raises(HlopassError, match="has no mesh"):
        from_xla_tensor(torch.ones(8).to(xla))
    with pytest.raises(HlopassError, match="is on cpu"):
        from_xla_tensor(torch.ones(8), MESH)
