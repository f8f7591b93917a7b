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
from support import ROLLED, run_python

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
        self.state = self.model, self.optimizer

    def __call__(self, x):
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
def test_an_optimizer_with_its_defaults(name, counted):
    trained(settings={}, optimizer=getattr(optim, name), layers=1)
    assert counted().programs == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.AdamW, fused=True, amsgrad=True),
        partial(optim.Adam, fused=True, weight_decay=0.1, maximize=True, lr=torch.tensor(0.01)),
        partial(optim.AdamW, foreach=True),
        partial(optim.SGD, fused=True, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.SGD, momentum=0.9, dampening=0.5),
        optim.Adafactor,
    ],
    ids=["fused", "fused with a tensor rate", "foreach", "fused SGD", "dampened", "Adafactor"],
)
def test_an_optimizer_with_options(optimizer, counted, caplog):
    trained(4, {}, optimizer=optimizer, layers=1)
    assert counted().programs <= 3
    assert "warning: " not in caplog.text


def test_an_optimizer_may_call_a_closure_many_times():
    def fitted(wrap):
        loop = Loop(partial(optim.LBFGS, max_iter=3), layers=1)

        def closure():
            loop.optimizer.zero_grad()
            (loss := (loop.model(X) - 0.5).square().mean()).backward()
            return loss

        wrap(lambda: loop.optimizer.step(closure))()
        return loop.model.state_dict()

    assert_close(fitted(jit), fitted(lambda step: step), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_gradient_scaler_skips_the_steps_that_overflow(is_fused):
    def scaled(wrap):
        loop = Loop(partial(optim.AdamW, fused=is_fused), layers=1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        @wrap
        def step(x):
            scaler.scale(loop.model(x).square().mean()).backward()
            scaler.step(loop.optimizer), scaler.update(), loop.optimizer.zero_grad()

        scales = [step(x) or scaler.get_scale() for x in (X, X * torch.nan, X, X, X)]
        return scales, loop.checkpoint()

    assert_close(scaled(jit), scaled(lambda step: step))


def test_a_warm_up_from_zero_does_not_compile_again(counted):
    _, loop, eager = trained(scheduler=partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: step * 9))
    assert (counted().programs, loop.scheduler.get_last_lr()) == (1, eager.scheduler.get_last_lr())


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.SGD])
def test_another_number_that_varies_becomes_an_argument(optimizer, counted):
    cycle = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)
    trained(5, {}, optimizer=optimizer, scheduler=cycle, layers=1)
    assert counted().programs == (2 if optimizer is optim.SGD else 1)  # Its first step copies the gradient.


def test_stacked_state_follows_shapes_checkpoints_and_other_functions(counted):
    step, loop, eager = trained(settings=dict(SHARDED, pipeline=ROLLED), layers=6)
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
    assert counted().programs == 3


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
    ],
)
def test_an_export_refuses_what_would_be_lost_between_calls(body, message):
    loop = Loop(scheduler=optim.lr_scheduler.ConstantLR)
    with pytest.raises(hlopass.HlopassError, match=message):
        export(lambda: body(loop), state=loop.state)


def test_an_export_refuses_state_that_is_left_out_or_cannot_be_foreseen():
    loop, damped = Loop(), Loop(partial(optim.SGD, momentum=0.9, dampening=0.5))
    with pytest.raises(hlopass.HlopassError, match=r"state=\(model, optimizer\)"):
        export(loop, (X,), state=loop.model)
    with pytest.raises(hlopass.HlopassError, match="a weight that is not an input"):
        export(lambda x: loop.model(x), (X,))
    with pytest.raises(hlopass.HlopassError, match="take one step eagerly"):
        export(damped, (X,), state=damped.state)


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


def test_globs_name_the_weights_of_a_model_that_is_not_in_the_state():
    loop = Loop()
    step = jit(loop, **SHARDED)
    step(X)
    shardings = {
        each.name: str(step.compile(X).report.sharding_of(each)) for each in step.compile(X).report.arguments
    }
    assert shardings["0.weight"] == shardings["0.weight.exp_avg"] == "[tp, fsdp]"


def test_compiling_ahead_changes_nothing_and_spares_the_first_call(counted):
    loop, eager = (Loop(scheduler=partial(optim.lr_scheduler.StepLR, step_size=1)) for _ in range(2))
    (step := jit(loop, state=loop.state)).compile(X)
    assert not loop.optimizer.state
    assert all(each.grad is None for each in loop.weights)
    for _ in range(2):
        assert_close(step(X), eager(X))
    assert_close(loop.checkpoint(), eager.checkpoint())
    assert counted().programs == 1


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


def test_a_call_in_a_forked_child_raises_and_does_not_hang():
    script = """
        import os, signal, torch, hlopass.torch
        double, x = hlopass.torch.jit(lambda x: x * 2), torch.ones(1 << 20)
        double(x).sum().item()
        if os.fork() == 0:
            signal.alarm(30)
            try:
                double(x)
            except hlopass.HlopassError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "forked after JAX started" in run_python(script)
