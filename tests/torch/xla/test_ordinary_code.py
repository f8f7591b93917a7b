"""PyTorch's and torch_xla's own features inside an export, and `call_jax` inside those."""

import jax.numpy as jnp
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch_xla.experimental.quantized  # noqa: F401
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_xla.core import xla_builder
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.experimental.scan import scan
from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

import hlopass
from hlopass.torch import call_jax, export, jit

pytestmark = pytest.mark.torch_xla
X = torch.linspace(-2, 2, 32).reshape(4, 8)


@pytest.mark.parametrize(
    "checkpointed",
    [
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: checkpoint(f, x, use_reentrant=True),
        xla_checkpoint,
    ],
    ids=["torch", "reentrant", "torch_xla"],
)
def test_a_checkpoint_recomputes_the_same_draws(checkpointed):
    def function(x):
        y = checkpointed(lambda a: functional.dropout(a, 0.5).square(), functional.dropout(x.to("xla"), 0.25))
        y.sum().backward()
        return y.detach(), x.grad, torch.rand_like(y)

    x = torch.ones(64, requires_grad=True)
    module = export(function, (x,))
    assert module.find("stablehlo.optimization_barrier")
    assert [port.name for port in module.main.inputs] == ["x", "rng_seed"]
    assert hlopass.canonical_hash(export(function, (x,))) == hlopass.canonical_hash(module)
    y, gradient, _ = jit(function, cache=False)(x)
    assert 0 < y.count_nonzero() < 48
    assert_close(gradient, 2 * y)


def quantized(x):
    ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    scales, zeros = x.abs().amax(1) / 50, torch.zeros(4, dtype=torch.int64)
    whole = ops.quantize_per_tensor(x, 0.25, 3, *limits)
    by_row = ops.quantize_per_channel(x, scales, zeros, 0, *limits)
    return (
        whole,
        ops.dequantize_per_tensor(whole, 0.25, 3, *limits),
        ops.dequantize_per_channel(by_row, scales, zeros, 0, *limits),
    )


@pytest.mark.parametrize(
    "function",
    [
        quantized,
        lambda x: (x[-9:], x[None, ..., -9:-2], x[1, :-9], x[x.sort(0).indices[:, 0]]),
        lambda x: (x.histc(5, -1, 1), x.histc(3), torch.ones_like(x).histc(3)),
        lambda x: (
            x.heaviside(x),
            x.sinc(),
            x.logaddexp(x),
            x.nansum(0),
            torch.addmm(x[0], x.T, x, beta=0.5, alpha=3),
        ),
        lambda x: torch._grouped_mm(
            x.bfloat16(), x.repeat(4, 1).view(2, 8, 8).bfloat16(), torch.tensor([1, 4], dtype=torch.int32)
        ),
        lambda x: (
            (i := (x * 0).long() + 61) // 61,
            -i // 7,
            torch.div(-i, 7, rounding_mode="trunc"),
            122 // i,
        ),
        lambda x: (x > 0).cumsum(1),
        lambda x: (functional.layer_norm((x * 200).half(), [8]), functional.group_norm((x * 200).half(), 1)),
        lambda x: functional.cross_entropy(x[0], x[0].argmax()),
    ],
    ids=[
        "quantized",
        "indices",
        "histc",
        "decomposed",
        "grouped",
        "quotients",
        "cumsum",
        "halves",
        "unbatched",
    ],
)
def test_an_op_that_torch_xla_lacks_or_gets_wrong_gives_pytorchs_result(function):
    assert_close(jit(lambda x: function(x.to("xla")), cache=False)(X), function(X))


@pytest.mark.parametrize(
    ("function", "op", "remedy"),
    [
        (lambda x: x if x.sum() > 0 else -x, "__bool__", "torch.where"),
        (lambda x: x * x.max().item(), "item", "after the call"),
        (lambda x: torch.zeros(4, 8).add_(x), "add_", "create it with the device"),
        (lambda x: x[x > 0], "__getitem__", "shape would depend"),
        (lambda x: x.kthvalue(1)[0].mode(0)[0], "aten::mode", "call_jax"),
    ],
)
def test_a_refusal_has_the_op_the_line_and_the_remedy(function, op, remedy, xla):
    with pytest.raises(hlopass.HlopassError, match=f"in {op}\n.*{remedy}") as raised:
        export(function, (X.to(xla),))
    assert raised.value.location[:2] == (__file__, function.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: functional.interpolate(x[None], scale_factor=1.7), "fractional scale_factor"),
        (lambda x: x + torch.rand(8), "random draw on the CPU"),
    ],
)
def test_what_torch_xla_would_get_wrong_is_refused(function, message, xla):
    with pytest.raises(hlopass.HlopassError, match=message):
        export(function, (X.to(xla),))


def test_a_float32_matmul_keeps_its_precision(xla):
    [product] = export(lambda x: x @ x.T, (X.to(xla),)).find("stablehlo.dot_general")
    assert set(product.attributes["precision_config"]) == {"HIGHEST"}


def test_a_gradient_across_the_call_is_refused():
    weight = torch.ones(8, requires_grad=True)
    result = jit(lambda x: x.to("xla") * 2, cache=False)(weight)
    with pytest.raises(hlopass.HlopassError, match="has no gradient"):
        (result * weight).sum().backward()


def test_an_attribute_that_carries_a_value_between_calls_is_refused(xla):
    class Counter(torch.nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    model = Counter()
    model.total = torch.zeros(8)
    with pytest.raises(hlopass.HlopassError, match="register it as a buffer"):
        export(model, (X.to(xla),))
    assert model.total.is_cpu


@pytest.mark.libtpu
def test_torch_xlas_own_pallas_kernel_compiles_with_its_gradient():
    def function(q):
        return torch.autograd.grad(flash_attention(q, q, q, causal=True).sum(), q)

    module = export(function, (torch.ones(1, 1, 128, 128, requires_grad=True),))
    assert len(module.find(target="tpu_custom_call")) == 3
    assert hlopass.compile(module, "v5e:1x1").report.device_kind == "TPU v5 lite"


def scaled_sine(x, y):
    return {"value": jnp.sin(x) * y, "index": jnp.argmax(x)}


@pytest.mark.parametrize("save_residuals", [False, True])
@pytest.mark.parametrize("around", ["nothing", "compile", "scan", "checkpoint"])
def test_call_jax_has_its_gradient_inside(around, save_residuals, xla, monkeypatch):
    monkeypatch.setattr(xla_builder, "call_jax", call_jax)  # The backward pass of scan would need torchax.

    def layer(carry, row):
        carry = call_jax(scaled_sine, (carry, row), save_residuals=save_residuals)["value"] + 1
        return carry, carry

    def gradient(layer, rows):
        carry = rows[0]
        for row in rows if around != "scan" or rows.is_cpu else ():
            carry, _ = layer(carry, row)
        carry = scan(layer, carry, rows)[0] if around == "scan" and rows.is_xla else carry
        carry.sum().backward()
        return rows.grad.cpu()

    wrapped = {
        "compile": torch.compile(layer, backend="openxla"),
        "checkpoint": lambda *operands: xla_checkpoint(layer, *operands),
    }.get(around, layer)
    expected = gradient(lambda carry, row: (carry.sin() * row + 1, None), X.clone().requires_grad_())
    assert_close(gradient(wrapped, X.to(xla).requires_grad_()), expected)


def test_saved_residuals_spare_the_second_forward_pass():
    def exponentials(save_residuals):
        def function(x):
            y = call_jax(lambda a: jnp.exp(a) * 2, (x,), save_residuals=save_residuals)
            return y, torch.autograd.grad(y.sum(), x)

        module = hlopass.run(export(function, (X.clone().requires_grad_(),)), "bridge,inline")
        return len(module.find("stablehlo.exponential"))

    assert (exponentials(False), exponentials(True)) == (2, 1)


def test_a_scan_with_call_jax_exports():
    def function(rows):
        return scan(lambda carry, row: (call_jax(jnp.add, (carry, row)),) * 2, rows[0], rows)[0]

    assert_close(jit(function, cache=False)(X), X[0] + X.sum(0))
