"""XLA takes subnormal numbers for zero, and an epsilon that is one must still give eager's results."""

import pytest
import torch
from torch.testing import assert_close

import hlopass

CHANCES = torch.tensor([0.0, 0.25, 0.75, 0.0])


def with_gradient(loss_of):
    def step(chances):
        chances = chances.clone().requires_grad_()
        (loss := loss_of(chances * 1)).backward()
        return loss.detach(), chances.grad

    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda p: (p * torch.log(p + 1e-40)).sum(),
        lambda p: p.clamp(min=1e-39).view(2, 2).T.log().sum(),
        lambda p: (p / (p.abs().add_(torch.tensor(1e-40)) * 2)).sum(),
    ],
    ids=["entropy", "clamp", "in place"],
)
def test_a_subnormal_epsilon_gives_eagers_results(loss_of, dtype):
    step = with_gradient(loss_of)
    jitted = hlopass.torch.jit(step, cache=False)
    for chances in (CHANCES, CHANCES.flip(0) / 2, CHANCES + 1):
        assert_close(jitted(chances.to(dtype)), step(chances.to(dtype)), equal_nan=True)


def test_an_epsilon_that_becomes_subnormal():
    jitted = hlopass.torch.jit(lambda p, epsilon: (p + epsilon).log(), cache=False)
    for epsilon in (1e-8, 1e-40, 1e-8):
        assert_close(jitted(CHANCES, epsilon), (CHANCES + epsilon).log())


def test_only_an_export_for_a_gpu_takes_one():
    def logarithm(p):
        return (p + 1e-40).log()

    assert hlopass.torch.export(logarithm, (CHANCES,), platform="cuda").find("stablehlo.log")
    with pytest.raises(hlopass.HlopassError, match=r"test_subnormals.py.*subnormal number 1e-40"):
        hlopass.torch.export(logarithm, (CHANCES,), platform="cpu")
