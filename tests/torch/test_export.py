import jax
import numpy as np
import pytest
import torch

import hlopass
from hlopass.torch import call_jax, call_site, export


def results(module, *inputs, **settings):
    return [
        torch.tensor(np.asarray(each))
        for each in hlopass.compile(hlopass.run(module, **settings), cache=False)(*inputs)
    ]


def names(ports):
    return [port.name for port in ports]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x, scale=2.5):
        y = self.linear(x) * scale
        return call_jax(jax.nn.silu, (y,)) if torch.compiler.is_compiling() else torch.nn.functional.silu(y)


def test_arguments_have_the_users_order_and_names():
    def function(a, unused, nested, step):
        return {"total": nested["y"] * 3.5 - a * step, "same": a}

    a, y, step = torch.ones(2), torch.arange(2.0), torch.tensor(1.0)
    module = export(function, (a, a, {"y": y}), {"step": step}, donate=["nested", 0])
    assert names(module.main.inputs) == ["a", "unused", "nested['y']", "step"]
    assert names(module.main.outputs) == ["result['total']", "result['same']"]
    assert [port.is_donated for port in module.main.inputs] == [True, False, True, False]
    torch.testing.assert_close(results(module, a, a, y, step * 4), [y * 3.5 - 4, a])


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_are_arguments_or_constants(freeze):
    model, x = Model(), torch.randn(2, 4)
    module = export(model, (x,), freeze_weights=freeze)
    assert names(module.main.inputs) == (["x"] if freeze else ["x", "linear.weight", "linear.bias"])
    assert [nested.name for nested in module.nested_modules] == ["call_jax.silu"]
    reread = hlopass.parse(module.text())
    torch.testing.assert_close(results(reread, x, *([] if freeze else model.parameters())), [model(x)])
    assert not model.linear.weight.is_xla


def test_changes_in_place_become_results():
    model, x = torch.nn.BatchNorm1d(3), torch.randn(4, 3)
    module = export(model, (x,))
    assert names(module.main.outputs) == ["result", "running_mean", "running_var", "num_batches_tracked"]
    got = results(module, x, *model.parameters(), *model.buffers())
    torch.testing.assert_close(got[:2], [model(x), model.running_mean], atol=1e-4, rtol=1e-4)
    with pytest.raises(hlopass.HlopassError, match="cannot freeze 'running_mean'"):
        export(model, (x,), freeze_weights=True)


def test_a_buffer_that_is_assigned_to_becomes_a_result():
    class Average(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = 0.5 * self.mean + x
            return x * 3

    module = export(Average(), (torch.ones(2),))
    assert names(module.main.outputs) == ["result", "mean"]
    assert results(module, torch.ones(2), torch.full((2,), 4.0))[1].tolist() == [3, 3]


def test_the_random_seed_is_an_argument():
    module = export(lambda x: torch.nn.functional.dropout(x, 0.5), (torch.ones(64),))
    assert names(module.main.inputs) == ["x", "rng_seed"]
    [first], [second] = (results(module, torch.ones(64), seed) for seed in (1, 2))
    assert not torch.equal(first, second)


def test_a_named_site_is_bound_later():
    def function(x):
        low, high = call_site("my.split", [x], [x[:2], x[2:]], {"at": 2})
        return low.sum() - high.sum()

    module = export(function, (torch.empty(5, device="meta"),))
    bind = {"my.split": lambda x, at: (x[:at], x[at:])}
    assert results(module, torch.arange(5.0), bind=bind)[0].item() == 1 - 9


def test_reading_a_value_while_tracing_is_refused():
    with pytest.raises(hlopass.HlopassError, match="computes a value while it is traced"):
        export(lambda x: x * x.sum().item(), (torch.ones(2),))


def test_unknown_names_and_results_are_refused():
    with pytest.raises(hlopass.HlopassError, match="did you mean 'linear.weight'"):
        export(Model(), (torch.ones(2, 4),), donate="linear.wieght")
    with pytest.raises(hlopass.HlopassError, match=r"result\[1\] is a str"):
        export(lambda x: (x, "text"), (torch.ones(2),))
