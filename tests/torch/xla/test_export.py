"""Functions that use torch_xla's tensors or its API, which torch_xla traces."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch_xla
from jax.sharding import PartitionSpec as P
from torch_xla.distributed import spmd

import hlopass
from hlopass.sharding import sharding_of
from hlopass.torch import call_jax, export
from support import run_python

pytestmark = pytest.mark.torch_xla


def results(module, *inputs, **settings):
    return [
        torch.tensor(np.asarray(each))
        for each in hlopass.compile(hlopass.run(module, **settings), cache=False)(*inputs)
    ]


def test_the_callers_tensors_are_left_as_they_were(xla):
    model = torch.nn.Linear(2, 1).to(xla)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.tolist()

    def step(x, *, updates):
        model(x).sum().backward()
        return optimizer.step() if updates else model.weight.grad

    assert results(export(step, (torch.ones(2),), {"updates": False}), torch.tensor([5.0, 7]))[
        0
    ].tolist() == [[5, 7]]
    with pytest.raises(hlopass.HlopassError, match="changes a tensor that is not among its inputs"):
        export(step, (torch.ones(2),), {"updates": True})
    with pytest.raises(hlopass.HlopassError, match="optimizer that was made outside"):
        export(lambda weight: optimizer.step(), (model.weight,))
    gc.collect()
    torch_xla.sync()
    assert (model.weight.tolist(), model.weight.grad) == (before, None)


def test_a_sharded_training_step_needs_nothing_else(xla, mesh):
    def shifted(x):
        def body(block):
            return jnp.sin(jax.lax.ppermute(block, "model", [(i, (i + 1) % 4) for i in range(4)]))

        return jax.shard_map(body, in_specs=P("data", "model"), out_specs=P("data", "model"))(x)

    def step(w, x):
        y = call_jax(shifted, (w * x,)) if w.is_xla else torch.sin((w * x).roll(2, 1))
        return y, w - 0.1 * torch.autograd.grad((y * x).sum(), w)[0]

    w, x = torch.randn(4, 8), torch.randn(4, 8)
    sharded = w.to(xla)
    spmd.mark_sharding(sharded, mesh, ("data", "model"))
    module = export(step, (sharded.requires_grad_(), x))
    recorded = sharding_of(module.main.inputs[0])
    assert (str(recorded), recorded.mesh.device_ids) == ("[data, model]", tuple(mesh.device_ids))
    assert [nested.name for nested in module.nested_modules] == ["call_jax.shifted", "call_jax.shifted_vjp"]
    torch.testing.assert_close(results(module, w, x), step(w.requires_grad_(), x))


def test_marking_an_argument_inside_the_function(mesh):
    def function(x):
        spmd.mark_sharding(x, mesh, ("model", None))
        return x + 2

    module = export(function, (torch.zeros(4, 2),))
    assert [port.name for port in module.main.inputs] == ["x"]
    assert '[{"model"}, {}]' in module.text()
    torch.testing.assert_close(results(module, torch.ones(4, 2)), [torch.full((4, 2), 3.0)])


def test_loads_the_folder_that_torch_xla_saves(tmp_path):
    run_python(
        f"""
        import numpy as np, torch, hlopass
        from torch_xla.stablehlo import exported_program_to_stablehlo

        model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.randn(2, 4)
        exported_program_to_stablehlo(torch.export.export(model, (x,))).save({str(tmp_path)!r})
        assert "0.weight" in [port.name for port in hlopass.load({str(tmp_path)!r}).main.inputs]
        [got] = hlopass.compile(hlopass.load({str(tmp_path)!r}, freeze_weights=True))(x)
        np.testing.assert_allclose(got, model(x).detach(), atol=1e-6)
        """
    )


@pytest.mark.parametrize("use", [lambda x: x.to("xla"), lambda x: x + torch.zeros(2, device="xla")])
def test_a_use_of_torch_xla_chooses_it_as_the_tracer(use):
    devices = []
    module = export(lambda x: devices.append(x.device.type) or use(x), (torch.ones(2),))
    assert devices == ["cpu", "xla"]
    assert results(module, torch.full((2,), 3.0))[0].tolist() == [3, 3]


def test_asking_whether_a_tensor_is_torch_xlas_does_not_choose_it():
    devices = []
    export(lambda x: devices.append(x.is_xla) or x + 1, (torch.ones(2),))
    assert devices == [False]


def test_its_python_runs_at_each_call_and_its_numbers_become_inputs(counted):
    def trained(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        losses = []

        def step(x):
            losses.append(model(x.to(device)).sin().sum() * (len(losses) + 2.5))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

        step, x = hlopass.torch.jit(step, state=(model, optimizer), cache=False), torch.randn(8, 4)
        for _ in range(6):
            step(x)
        return losses, model.state_dict()

    found = trained("xla")
    assert counted().programs <= 4
    torch.testing.assert_close(found, trained("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "make_optimizer", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9)]
)
def test_a_step_whose_optimizer_has_no_state_yet(make_optimizer):
    def exported(device):
        model = torch.nn.Linear(4, 4, bias=False)
        optimizer = make_optimizer(model.parameters(), 0.1)

        def step(x):
            (loss := model(x).sin().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        module = export(step, (torch.ones(8, 4, device=device),), state=(model, optimizer))
        return results(module, *(torch.full(port.value.shape, 0.5) for port in module.main.inputs))

    for by_torch_xla, by_the_recorder in zip(exported("xla"), exported("cpu"), strict=True):
        np.testing.assert_allclose(by_torch_xla, by_the_recorder, rtol=1e-5)


def test_tracing_leaves_the_tpu_alone(tmp_path):
    code = """
        import torch, torch_xla, hlopass
        print(hlopass.torch.export(lambda x: -x.to("xla"), (torch.ones(4),)).text())
    """
    assert "negate" in run_python(
        code, {"PJRT_DEVICE": "TPU", "TPU_LIBRARY_PATH": str(tmp_path / "absent.so")}
    )
