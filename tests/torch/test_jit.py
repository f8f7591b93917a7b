"""Training loops through `jit`, against the same loops run eagerly."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import hlopass
from hlopass.sharding import sharding_of
from hlopass.torch import export
from support import run_python

jit = partial(hlopass.torch.jit, cache=False)
X = torch.linspace(-2, 2, 32).reshape(4, 8).sin()
SHARDED = {"mesh": {"fsdp": 2, "tp": 4}, "shardings": {"x": ("fsdp",), "*.weight": ("tp", "fsdp")}}


class Loop:
    def __init__(self, optimizer=optim.AdamW, scheduler=None, layers=2):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(8, 8), nn.Tanh())))
        self.weights = list(self.model.parameters())
        self.optimizer = optimizer(self.weights)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.state, self.traces = (self.model, self.optimizer), 0

    def __call__(self, x):
        self.traces += 1
        self.optimizer.zero_grad()
        loss = (self.model(x) - torch.arange(8) / 8).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.weights, 0.1)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return {"loss": loss.detach(), "norm": norm}

    def checkpoint(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


def trained(steps=3, settings=SHARDED, **choices):
    loop, eager = Loop(**choices), Loop(**choices)
    step = jit(loop, state=loop.state, **settings)
    for _ in range(steps):
        assert_close(step(X), eager(X), atol=1e-5, rtol=1e-4)
    step.sync()
    assert_close(loop.checkpoint(), eager.checkpoint(), atol=1e-5, rtol=1e-4)
    return step, loop, eager


@pytest.mark.parametrize(
    "name",
    ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
def test_an_optimizer_with_its_defaults(name):
    assert trained(settings={}, optimizer=getattr(optim, name), layers=1)[1].traces == 1


def test_a_warm_up_from_zero_does_not_compile_again():
    _, loop, eager = trained(scheduler=partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: step * 9))
    assert (loop.traces, loop.scheduler.get_last_lr()) == (1, eager.scheduler.get_last_lr())


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.SGD])
def test_another_number_that_varies_becomes_an_argument(optimizer):
    cycle = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)
    assert trained(5, {}, optimizer=optimizer, scheduler=cycle, layers=1)[1].traces == 2


def test_stacked_state_follows_shapes_checkpoints_and_other_functions():
    step, loop, eager = trained(settings=dict(SHARDED, pipeline="optimize"), layers=6)
    assert any(each.stacked_from for each in step.compile(X).report.arguments)
    saved, evaluate = copy.deepcopy((loop.model.state_dict(), loop.optimizer.state_dict())), jit(loop.model)
    for x in (X, X[:2], X):
        assert_close(step(x), eager(x), atol=1e-5, rtol=1e-4)
    assert_close(evaluate(X), eager.model(X), atol=1e-4, rtol=1e-4)
    step(X)
    for each in (loop, eager):
        each.model.load_state_dict(saved[0])
        each.optimizer.load_state_dict(copy.deepcopy(saved[1]))
    for _ in range(2):
        assert_close(step(X), eager(X), atol=1e-5, rtol=1e-4)
    assert loop.traces == 2


def test_an_export_of_meta_tensors_shards_and_donates_what_is_trained():
    with torch.device("meta"):
        loop = Loop()
    loop.model[0].requires_grad_(False)
    module = export(loop, (X.to("meta"),), state=loop.state, **SHARDED)
    ports = {port.name: (str(sharding_of(port)), port.is_donated) for port in module.main.inputs}
    assert ports["0.weight"] == ("[tp, fsdp]", False)
    assert ports["2.weight"] == ports["2.weight.exp_avg"] == ("[tp, fsdp]", True)
    assert "optimizer.param_groups[0].lr" in ports
    assert "0.weight.exp_avg" not in ports
    assert not loop.optimizer.state
    assert all(each.is_meta and each.grad is None for each in loop.model.parameters())


def test_buffers_arguments_and_modes_change_as_they_do_eagerly():
    model, eager, total = nn.BatchNorm1d(8), nn.BatchNorm1d(8), torch.zeros(8)
    step = jit(lambda x, total: total.add_(model(x).detach()[0]).sum(), state=model)
    expected = sum(eager.train(mode)(X).detach()[0] for mode in (True, True, False))
    for mode in (True, True, False):
        model.train(mode)
        step(X, total)
    step.sync()
    assert_close((total, model.state_dict()), (expected, eager.state_dict()), atol=1e-4, rtol=1e-4)


def test_each_call_draws_afresh_from_pytorchs_seed():
    step, draws = jit(lambda x: nn.functional.dropout(x, 0.5)), []
    for seed in (1, None, 1):
        _ = seed and torch.manual_seed(seed)
        draws.append(step(X).tolist())
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda loop: loop.optimizer.step(), "have no gradient"),
        (lambda loop: loop.optimizer.param_groups[0].update(lr=0.5), r"sets optimizer.param_groups\[0\].lr"),
        (lambda loop: loop.scheduler.step() or loop(X), "scheduler before its optimizer"),
    ],
)
def test_what_would_be_lost_between_calls_is_refused(body, message):
    loop = Loop(scheduler=optim.lr_scheduler.ConstantLR)
    with pytest.raises(hlopass.HlopassError, match=message):
        jit(lambda: body(loop), state=loop.state)()


def test_state_that_is_left_out_or_cannot_be_foreseen_is_refused():
    loop, damped = Loop(), Loop(partial(optim.SGD, momentum=0.9, dampening=0.5))
    with pytest.raises(hlopass.HlopassError, match=r"state=\(model, optimizer\)"):
        jit(loop, state=loop.model)(X)
    with pytest.raises(hlopass.HlopassError, match="a weight that is not an input"):
        jit(lambda x: loop.model(x))(X)
    with pytest.raises(hlopass.HlopassError, match="take one step eagerly"):
        jit(damped, state=damped.state)(X)


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        ({"*.wieght": ("tp",)}, "the nearest name is '0.weight'"),
        ({"x": ("pt",)}, "unknown mesh axis 'pt'"),
        ({"0.*": ("tp", None)}, "matches '0.bias', which has 1"),
    ],
)
def test_a_wrong_glob_is_named(shardings, message):
    loop = Loop()
    with pytest.raises(hlopass.HlopassError, match=message):
        export(loop, (X,), state=loop.state, mesh={"tp": 4}, shardings=shardings)


def test_nothing_needs_setting_up():
    run_python(
        """
        import os, sys
        for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES"):
            del os.environ[name]
        import torch, hlopass

        model, x = torch.nn.Linear(4, 8), torch.ones(2, 4)
        model(x).sum().backward()
        step = hlopass.torch.jit(lambda x: torch.autograd.grad(model(x).sum(), model.bias), state=model, mesh={"tp": 4}, shardings={"weight": ("tp",)})
        assert step(x)[0].tolist() == [2] * 8 and step.compile(x).report.num_devices == 4
        assert "torch_xla" not in sys.modules
        """
    )
