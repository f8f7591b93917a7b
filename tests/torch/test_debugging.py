"""`detect_anomaly` names the first NaN inside the program, and `compare` the first module that is wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hlopass
from hlopass.dialects import stablehlo

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection")
X = torch.linspace(0.5, 2, 32).reshape(4, 8)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.root, self.head = nn.Parameter(torch.ones(8)), Root(), nn.Linear(8, 8)
        self.squash = nn.Tanh()

    def forward(self, x):
        return self.squash(self.head(self.root(x * self.scale)))


def training():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step, lambda: copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize("pipeline", ["bridge", "optimize"])
@pytest.mark.parametrize(("bad", "phase"), [(-X, "forward"), (0 * X, "backward")])
def test_the_first_nan_raises_before_any_weight_changes(pipeline, bad, phase):
    (step, checkpoint), (eager, expected) = training(), training()
    step = hlopass.torch.jit(step, pipeline=pipeline)
    with torch.autograd.detect_anomaly():
        assert_close(step(X), eager(X))
        with pytest.raises(RuntimeError, match=rf"test_debugging.py:\d+.*first NaN.*{phase}") as raised:
            step(bad)
        assert "root" in str(raised.value) or phase == "backward"
        assert_close(checkpoint(), expected())
    assert_close(step(X), eager(X))


def test_a_script_hears_of_the_nan_from_its_backward_pass():
    model = Net()
    with hlopass.torch.intercept(), torch.autograd.detect_anomaly():
        loss = model(-X).sum()
        with pytest.raises(RuntimeError, match=r"'sqrt' makes the first NaN, in root, in the forward"):
            loss.backward()
    assert model.scale.grad is None


@pytest.mark.parametrize("has_stepped", [False, True])
def test_compare_finds_rounding_alone_and_changes_nothing(has_stepped):
    (step, checkpoint), (eager, expected) = training(), training()
    step = hlopass.torch.jit(step)
    if has_stepped:
        step(X), eager(X)
    differences = step.compare(X)
    assert [difference[:2] for difference in differences[:2]] == [("root", "forward"), ("head", "forward")]
    assert {difference.phase for difference in differences} == {"forward", "backward"}
    assert all(difference.is_rounding for difference in differences)
    assert_close(checkpoint(), expected())
    assert_close([step(X), step(X)], [eager(X), eager(X)])


def test_compare_names_the_module_that_a_pass_breaks():
    @hlopass.pattern("stablehlo.tanh")
    def wrong(op):
        return stablehlo.sine(op.operands[0])

    differences = hlopass.torch.jit(Net(), pipeline=[wrong]).compare(X)
    first = next(difference for difference in differences if not difference.is_rounding)
    assert str(first).startswith("squash (forward)")
