import importlib.util

import pytest


@pytest.fixture(scope="session", autouse=True)
def xla():
    """torch_xla has one mode for a whole process, so where it is installed, every test here runs under SPMD."""
    if importlib.util.find_spec("torch_xla") is None:
        return None
    import torch
    import torch_xla
    from torch_xla import runtime

    runtime.use_spmd()
    # Autograd counts the devices once, at the first backward pass, so they must be open by then.
    torch.zeros(1).to(torch_xla.device()).add(1).cpu()
    return torch_xla.device()


@pytest.fixture
def counted():
    """Gives the counts of `hlopass.torch`, from the start of the test."""
    from hlopass.torch import Counts, counts

    before = counts()
    return lambda: Counts(*(now - then for now, then in zip(counts(), before)))
