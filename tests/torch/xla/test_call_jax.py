import collections
import dataclasses
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch_xla
from jax.sharding import PartitionSpec as P
from torch_xla.distributed import spmd

import hlopass
from hlopass.torch import as_function, cache_clear, cache_info, call_jax
from support import run_python

pytestmark = pytest.mark.torch_xla
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(autouse=True)
def fresh_cache():
    cache_clear()


def assert_close(got, expected, **tolerances):
    torch.testing.assert_close(got.cpu(), torch.as_tensor(expected), **tolerances)


def test_takes_and_returns_pytrees(xla):
    x, y = torch.arange(4.0), torch.ones(4)

    def function(pair, *, extra):
        return {"sum": pair.left + pair.right, "rest": [extra["z"] * 2, None]}

    got = call_jax(function, (Pair(x.to(xla), y.to(xla)),), {"extra": {"z": x.to(xla)}})
    assert_close(got["sum"], x + y)
    assert_close(got["rest"][0], x * 2)
    assert got["rest"][1] is None


def test_statics_differ_by_type_and_bits(xla):
    x, seen = torch.ones(2, device=xla), []

    def function(x, k):
        seen.append(k)
        return x / k

    results = [call_jax(function, (x, k)) for k in (1, 1.0, True, 0.0, -0.0, 1, -0.0)]
    assert list(map(repr, seen)) == ["1", "1.0", "True", "0.0", "-0.0"]
    assert [each[0].item() for each in results[3:5]] == [float("inf"), float("-inf")]
    assert cache_info()[:2] == call_jax.cache_info()[:2] == (2, 5)


def test_the_result_tree_follows_the_statics(xla):
    def function(x, as_dict):
        return {"x": x + 1} if as_dict else (x + 1,)

    x = torch.ones(2, device=xla)
    assert [type(call_jax(function, (x, flag))) for flag in (True, False, True)] == [dict, tuple, dict]
    assert cache_info().computations == 1


def test_mutable_statics_are_read_at_each_call(xla):
    @dataclasses.dataclass
    class Config:
        scale: float

    def function(x, config, table, names, dtype):
        return (x * config.scale + table + len(names)).astype(dtype)

    x, config, table, names = torch.ones(2, device=xla), Config(2.0), np.zeros(2, np.float32), {"a"}
    totals = []
    for change in (
        lambda: None,
        lambda: setattr(config, "scale", 3.0),
        lambda: table.fill(10),
        lambda: names.add("b"),
    ):
        change()
        result = call_jax(function, (x, config, table, names, torch.bfloat16))
        totals.append(result[0].item())
    assert (totals, result.dtype) == ([3, 4, 14, 15], torch.bfloat16)


def test_a_tensor_hidden_in_a_static_is_refused(xla):
    holder = dataclasses.make_dataclass("Holder", ["weight"])(torch.ones(2, device=xla))
    with pytest.raises(hlopass.HlopassError, match="tensor cannot be part of a static"):
        call_jax(lambda holder: holder.weight, (holder,))


def test_a_cpu_tensor_is_refused():
    with pytest.raises(hlopass.HlopassError, match="is on cpu"):
        call_jax(jnp.sin, (torch.ones(2),))


def test_fresh_keys_do_not_trace_again(xla):
    def noise(x, key):
        return x + jax.random.normal(key, x.shape)

    for seed in range(3):
        got = call_jax(noise, (torch.zeros(4, device=xla), jax.random.key(seed)))
        assert_close(got, np.array(jax.random.normal(jax.random.key(seed), (4,))))
    assert cache_info().misses == 1


def test_no_operands_and_wide_types(xla):
    assert_close(call_jax(lambda n: jnp.arange(n, dtype=jnp.float32), (3,)), [0.0, 1.0, 2.0])
    assert_close(call_jax(lambda x: x * 2, (torch.tensor([2**40], device=xla),)), [2**41])
    assert not jax.config.jax_enable_x64


def test_gradients_of_first_and_second_order(xla):
    def gradients(device, function):
        x, w = (torch.linspace(0, 1, 4).to(device).requires_grad_() for _ in range(2))
        [first] = torch.autograd.grad(function(x, w).sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.sum(), (x, w))

    def with_jax(x, w):
        return call_jax(lambda x, w: (jnp.sin(x * w), jnp.argmax(x), x + 1), (x, w))[0]

    for got, expected in zip(gradients(xla, with_jax), gradients("cpu", lambda x, w: torch.sin(x * w))):
        assert_close(got, expected)


def test_custom_vjp_is_used(xla):
    @jax.custom_vjp
    def clipped(x):
        return x * 100

    clipped.defvjp(lambda x: (x * 100, None), lambda _, g: (g * 7,))
    x = torch.ones(3, device=xla, requires_grad=True)
    call_jax(clipped, (x,)).sum().backward()
    assert_close(x.grad, [7.0] * 3)


def test_collectives_follow_a_permuted_global_mesh(xla, mesh):
    def ring(x):
        def body(block):
            moved = jax.lax.ppermute(block, "model", [(i, (i + 1) % 4) for i in range(4)])
            return moved + 100 * jax.lax.axis_index("data")

        return jax.shard_map(body, in_specs=P("data", "model"), out_specs=P("data", "model"))(x)

    x = torch.arange(32.0).reshape(4, 8)
    sharded = spmd.mark_sharding(x.to(xla), mesh, ("data", "model"))
    offset = torch.tensor([[0], [0], [200], [200]])
    assert_close(call_jax(ring, (call_jax(ring, (sharded,)),)), x.roll(4, 1) + offset)
    assert_close(call_jax(ring, (x.to(xla),)), x.roll(2, 1) + offset / 2)


def test_a_passed_mesh_wins(xla, mesh):
    def size(x):
        return x * jax.sharding.get_abstract_mesh().shape["model"]

    other = spmd.Mesh(list(range(8)), (4, 2), ("data", "model"))
    x = torch.ones(1, device=xla)
    assert [call_jax(size, (x,), mesh=each).item() for each in (None, other)] == [4, 2]


def test_trains_a_sharded_model_as_eager_pytorch_does(xla, mesh):
    def jax_block(x, w):
        hidden = jax.lax.with_sharding_constraint(x @ w, P("data", "model"))
        return hidden * jax.lax.rsqrt(jnp.mean(hidden**2, -1, keepdims=True) + 1e-5)

    def torch_block(x, w):
        return torch.nn.functional.rms_norm(x @ w, (16,), eps=1e-5)

    def losses(device, block):
        torch.manual_seed(0)
        x, y, w1, w2 = (torch.randn(*shape).to(device) for shape in ((8, 4), (8, 2), (4, 16), (16, 2)))
        if device != "cpu":
            for tensor, spec in ((x, ("data", None)), (w1, (None, "model")), (w2, ("model", None))):
                spmd.mark_sharding(tensor, mesh, spec)
        optimizer, history = torch.optim.SGD([w1.requires_grad_(), w2.requires_grad_()], lr=0.05), []
        for _ in range(5):
            optimizer.zero_grad()
            loss = ((block(x, w1) @ w2 - y) ** 2).mean()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            history.append(loss.item())
        return history

    expected = losses("cpu", torch_block)
    assert losses(xla, lambda *args: call_jax(jax_block, args)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] / 2
    assert cache_info().misses == 2


def test_keeps_no_closure_alive_and_shares_equal_computations(xla):
    def make():
        table = np.ones(3, np.float32)
        return (lambda x: x + table), weakref.ref(table)

    x, references = torch.ones(3, device=xla), []
    for _ in range(3):
        function, table = make()
        assert_close(call_jax(function, (x,)), [2.0] * 3)
        references += [weakref.ref(function), table]
    del function
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
    assert (cache_info().misses, cache_info().computations) == (3, 1)


def test_equal_partials_hit(xla):
    for _ in range(2):
        call_jax(functools.partial(jnp.sum, axis=0), (torch.ones(2, 2, device=xla),))
    assert cache_info()[:2] == (1, 1)


def test_the_cache_is_bounded(xla, monkeypatch):
    monkeypatch.setattr(hlopass.torch.calls._call_jax.CACHE, "_maxsize", 2)
    for k in range(4):
        call_jax(jnp.add, (torch.ones(2, device=xla), k))
    assert (cache_info().currsize, cache_info().computations) == (2, 2)


def test_threads_trace_once(xla):
    x = torch.ones(2, device=xla)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: call_jax(jnp.cos, (x,)), range(16)))
    assert cache_info()[:2] == (15, 1)
    assert_close(results[-1], torch.ones(2).cos())


def test_the_users_exception_comes_through(xla):
    with pytest.raises(ZeroDivisionError):
        call_jax(lambda x: 1 // 0, (torch.ones(2, device=xla),))


def test_leaves_jax_unopened_and_as_configured():
    run_python(
        """
        import jax, torch, torch_xla
        from jax._src import xla_bridge
        from hlopass.torch import call_jax

        jax.config.update("jax_platforms", None)
        before = dict(jax.config.values)
        result = call_jax(lambda x: x + jax.numpy.arange(2), (torch.tensor([1, 1]).to(torch_xla.device()),))
        assert result.tolist() == [1, 2]
        assert dict(jax.config.values) == before
        assert not xla_bridge.backends_are_initialized()
        """
    )


def test_a_module_joins_a_live_graph(xla, mesh):
    def function(x):
        return jax.lax.with_sharding_constraint(x * 2, P("data")), x.sum()

    call = as_function(hlopass.jax.export(function, [np.zeros(8, np.float32)], mesh={"data": 8}))
    x = torch.arange(8.0).to(xla).requires_grad_()
    doubled, total = call(x + 1)
    assert_close(doubled + total, torch.arange(1.0, 9.0) * 2 + 36)
    with pytest.raises(hlopass.HlopassError, match="has no gradient"):
        total.backward()
    with pytest.raises(hlopass.HlopassError, match=r"\(x\) must be float32\[8\], not float32\[4\]"):
        call(x[:4])
