import pytest

PERMUTED = [3, 6, 1, 4, 7, 0, 5, 2]


@pytest.fixture(scope="session", autouse=True)
def xla():
    """torch_xla has one mode for a whole process, so every test here runs under SPMD."""
    import torch
    import torch_xla
    from torch_xla import runtime

    runtime.use_spmd()
    # Autograd counts the devices once, at the first backward pass, so they must be open by then.
    torch.zeros(1).to(torch_xla.device()).add(1).cpu()
    return torch_xla.device()


@pytest.fixture
def mesh(monkeypatch):
    from torch_xla.distributed import spmd

    mesh = spmd.Mesh(PERMUTED, (2, 4), ("data", "model"))
    monkeypatch.setattr(spmd.xla_sharding, "_GLOBAL_MESH", mesh)
    return mesh
