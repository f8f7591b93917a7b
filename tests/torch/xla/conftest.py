import pytest

PERMUTED = [3, 6, 1, 4, 7, 0, 5, 2]


@pytest.fixture
def mesh(monkeypatch):
    from torch_xla.distributed import spmd

    mesh = spmd.Mesh(PERMUTED, (2, 4), ("data", "model"))
    monkeypatch.setattr(spmd.xla_sharding, "_GLOBAL_MESH", mesh)
    return mesh
