"""Indices, unsigned values, optimizers and donation, where torch_xla aborts or misleads by itself."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_xla.distributed import spmd

import hlopass
from hlopass.torch import call_jax, export
from support import execute

pytestmark = pytest.mark.torch_xla
TABLE, INDEX = torch.arange(6.0).reshape(3, 2), torch.tensor([2, 0])
TAKING_AN_INDEX = {
    "embedding": lambda table, index: functional.embedding(index, table),
    "index_select": lambda table, index: table.index_select(0, index),
    "index_copy": lambda table, index: table.index_copy(0, index, table[:2] * 3),
    "index_add": lambda table, index: table.index_add(0, index, table[:2]),
    "index_fill": lambda table, index: table.index_fill(0, index, 9),
    "index_put": lambda table, index: table.index_put((index,), table[:2]),
    "subscript": lambda table, index: table[index],
    "gather": lambda table, index: table.gather(0, index[None]),
    "scatter": lambda table, index: table.scatter(0, index[None], table[1:2]),
    "take": torch.take,
    "nll_loss": lambda table, index: functional.nll_loss(table.T, index),
}


@pytest.mark.parametrize("name", TAKING_AN_INDEX)
def test_an_index_may_be_an_argument_or_a_call_jax_result(name, xla):
    def function(table, index):
        return TAKING_AN_INDEX[name](table, index)

    expected = function(TABLE, INDEX).tolist()
    assert execute(export(function, (TABLE.to(xla), INDEX)), TABLE, INDEX)[0].tolist() == expected
    assert function(TABLE.to(xla), call_jax(jnp.negative, (-INDEX.to(xla),))).tolist() == expected


@pytest.mark.parametrize(("dtype", "value"), [(torch.uint16, 65_000), (torch.uint32, 4_000_000_000)])
def test_an_unsigned_value_is_kept(dtype, value, xla):
    x = torch.tensor([value], dtype=dtype)
    twice = call_jax(lambda a: a + 1, (call_jax(lambda a: a + 1, (x.to(xla),)),))
    assert (twice.dtype, twice.cpu().tolist()) == (dtype, [value + 2])
    module = hlopass.run(
        export(lambda x: call_jax(lambda a: a + 1, (x,)).to(torch.int64), (x.to(xla),), platform="cpu")
    )
    assert [each.tolist() for each in execute(module, x)] == [[value + 1]]


def test_a_setting_that_narrows_dtypes_is_named(xla, monkeypatch):
    table = TABLE.to(xla) + 1  # torch_xla reads the setting once, and must not see it.
    monkeypatch.setenv("XLA_USE_BF16", "1")
    for use in (lambda: call_jax(lambda a: a * 19, (table,)), lambda: export(lambda x: -x, (table,))):
        with pytest.raises(hlopass.HlopassError, match="XLA_USE_BF16"):
            use()


def test_an_optimizer_must_keep_its_state():
    def step(w, x, momentum=None):
        optimizer = torch.optim.SGD([w], lr=0.5, momentum=0.9)
        if momentum is not None:
            optimizer.state[w]["momentum_buffer"] = momentum
        (w * x).sum().backward()
        optimizer.step()

    w, x = torch.zeros(2, requires_grad=True), torch.ones(2)
    with pytest.raises(hlopass.HlopassError, match="SGD would lose its 'momentum_buffer' between calls"):
        export(step, (w, x))
    module, state = export(step, (w, x, torch.zeros(2))), [np.zeros(2, np.float32)] * 2
    for _ in range(2):
        state = execute(module, state[0], x, state[1])
    np.testing.assert_allclose(state, [[-1.45] * 2, [1.9] * 2], rtol=1e-6)


@pytest.mark.parametrize("spec", [None, (None, None), ("model", None)])
@pytest.mark.parametrize(
    "step", [lambda w, g: w.sub_(g).sum(), lambda w, g: w - g], ids=["in place", "returned"]
)
def test_a_donated_tensor_comes_back_as_it_went_in(step, spec, xla, mesh):
    w, g = (torch.zeros(8, 8).to(xla) for _ in range(2))
    spmd.mark_sharding(g, mesh, ("data", "model"))
    if spec:
        spmd.mark_sharding(w, mesh, spec)
    report = hlopass.compile(hlopass.run(export(step, (w, g), donate=0))).report
    assert report.results[-1].sharding == report.arguments[0].sharding
    assert report.memory.aliased == (64 if spec and spec[0] else 256)


def test_partial_results_that_do_not_simply_add_are_refused():
    from torch.distributed.tensor._ops._math_ops import _NormPartial

    from hlopass.sharding import Mesh, Sharding, from_dtensor, to_dtensor

    device_mesh, _ = to_dtensor(Sharding.from_spec(Mesh({"x": 2}), [None]), (4,))
    assert from_dtensor(device_mesh, [_NormPartial(norm_type=1)], ()).reduction == "sum"
    with pytest.raises(hlopass.HlopassError, match="NormPartial"):
        from_dtensor(device_mesh, [_NormPartial(norm_type=2)], ())
