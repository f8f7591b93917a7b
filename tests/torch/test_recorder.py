"""Ordinary code through the recorder gives eager PyTorch's values and dtypes, or a located refusal."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import hlopass
from hlopass.runtime import to_torch
from hlopass.torch import call_jax, export

jit = functools.partial(hlopass.torch.jit, cache=False)
X = torch.linspace(-2, 2, 32).reshape(4, 8).mul(7).sin()


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), x)


def integers(x):
    i = torch.arange(-200, 200) + x[0, 0].long()
    quotients = (
        i // 61,
        i.float() // 61,
        (i / 61).long(),
        i.float().div(61).floor(),
        i.div(-7, rounding_mode="trunc"),
    )
    return (
        *quotients,
        i % -7,
        2 ** (i % 9),
        i.to(torch.uint8) + 200,
        i >> 2,
        (i > 0).cumsum(0),
        i.int().sum(),
        (i > 0) * 1.5,
    )


def halves(x):
    h = (x * 100).half().repeat(1, 512)
    return h.mean(1), h.std(1), h.norm(dim=1), F.layer_norm(h, [4096]), F.group_norm(h, 1), h * 1e-6 * 1e5


def views(x):
    y = x.clone()
    row, column, (left, right) = y[1], y[:, 2], y.chunk(2, 1)
    y.t()[3].add_(1), row.mul_(2), y.diagonal().zero_(), right.sub_(left), y.unbind(0)[3].fill_(7)
    y.view(2, 16)[:, ::3] = 5
    y.as_strided((2, 2), (9, 1), 3).neg_(), y.view(torch.int32)[0].bitwise_and_(-256)
    return y, row, column, left


def gradient_through_changed_views(x):
    def function(w):
        y = w * 2
        column = y[:, 1]
        y[1:3, ::2].mul_(w[:2, :4])
        y.t()[0] = 0
        return y + column[:, None]

    return gradient(function, x)


def changed_shapes(x):
    y, out = x.clone().unsqueeze_(0).transpose_(0, 2).squeeze_().t_(), torch.empty(0)
    torch.add(y, 1, out=out)
    y.data = y.data[:2] + 1
    return y, out


def masks(x):
    y = torch.zeros(4, 8).add_(x)
    y[x > 0] = 0
    y[x[:, 0] > 0] = x[0]
    y[:, x[0] > 0] = 2
    return y, x[torch.tensor([True, False, True, False])]


def constants(x):
    count, [_, factor] = int(torch.arange(4).sum()), torch.tensor([1, 2]).tolist()
    return (
        x * count * factor * X.tolist()[0][1] * torch.from_numpy(np.arange(8.0)) * torch.ones(2).numpy().sum()
    )


def inference(x):
    with torch.inference_mode():
        y = x.view(8, 4).t().reshape(-1).clone()
        y.view(4, 8).flatten()[2:5].mul_(3)
        return y, F.linear(x, x)


def lists(x):
    tensors = [x.clone(), x[0].clone()]
    torch._foreach_add_(tensors, tensors, alpha=2)
    torch._foreach_div_(tensors, torch._foreach_norm(tensors)[0])
    return tensors, x[:, :1].norm(dim=-1)


def transforms(x):
    return torch.func.vmap(torch.func.grad(lambda row: row.sin() @ row))(x), torch.func.jvp(
        torch.exp, (x,), (x,)
    )


def resampling(x):
    picture, modes = x[None, None, :, :7], ("nearest", "bilinear", "bicubic", "area")
    resizers = [functools.partial(F.interpolate, scale_factor=1.7, mode=mode) for mode in modes]
    resizers += [
        lambda each: F.interpolate(each, (3, 4), mode="bicubic", antialias=True),
        nn.AdaptiveMaxPool2d(3),
    ]
    return [(each(picture), gradient(each, picture)) for each in resizers]


def losses(x):
    labels = torch.tensor([1, 2, -100, 0])
    return F.cross_entropy(x[0], labels[0]), gradient(
        lambda w: F.cross_entropy(w, labels, label_smoothing=0.1), x
    )


@pytest.mark.parametrize(
    "function",
    [
        *(integers, halves, views, gradient_through_changed_views, changed_shapes, masks, constants),
        *(inference, lists, transforms, resampling, losses),
    ],
)
def test_it_gives_eager_pytorchs_values(function):
    tolerance = 4e-3 if function is halves else 2e-5
    assert_close(jit(function)(X), expected := function(X), atol=tolerance, rtol=tolerance)
    exported = hlopass.compile(export(function, (X,)), cache=False)(X)
    assert_close(
        list(map(to_torch, map(np.asarray, exported))), tree_leaves(expected), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 4, bidirectional=True),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.Sequential(nn.ConvTranspose1d(4, 4, 3, 2), nn.InstanceNorm1d(4, track_running_stats=True)),
    ],
    ids=["lstm", "transformer", "spectral norm", "convolution"],
)
def test_a_layer_has_eager_pytorchs_gradients_and_buffers(make):
    def step(model):
        output = model(X)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()

    torch.manual_seed(0)
    eager = copy.deepcopy(model := make())
    jit(lambda: step(model), state=model)(), step(eager)
    found, expected = (([each.grad for each in own.parameters()], own.state_dict()) for own in (model, eager))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_float32_matmuls_are_as_precise_as_pytorch_is_told():
    def precision():
        return export(lambda x: x @ x.T, (X,)).find("stablehlo.dot_general")[0].attributes["precision_config"]

    assert set(precision()) == {"HIGHEST"}
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert set(precision()) == {"HIGH"}
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_call_jax_has_its_gradient():
    import jax.numpy as jnp

    assert_close(jit(lambda x: gradient(lambda w: call_jax(jnp.tanh, (w,)), x))(X), gradient(torch.tanh, X))


def test_a_constant_that_a_function_caches_outlives_the_trace():
    table = functools.cache(lambda: torch.arange(8.0).square())
    export(lambda x: x + table(), (X,))
    for function in (jit(lambda x: table() + x), lambda x: x + table()):
        assert_close(function(X), X + torch.arange(8.0).square())


def test_another_tensor_that_outlives_the_trace_says_so():
    kept = []
    export(lambda x: kept.append(x + 1) or x, (X,))
    for use in (lambda: kept[0] * 2, lambda: export(lambda x: x + kept[0], (X,))):
        with pytest.raises(hlopass.HlopassError, match="has no value outside that trace"):
            use()


@torch.library.custom_op("tests::cube_root", mutates_args=(), device_types="cpu")
def cube_root(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.cbrt(x.numpy()))


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda context, x, weight: x * weight)


OUTER = nn.Parameter(torch.ones(8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "in __bool__\n.*torch.where"),
        (lambda x: x * x.max().item(), "in item\n.*after the call"),
        (lambda x: x.tolist(), "in tolist\n.*after the call"),
        (lambda x: x[x > 0], "by a mask\n.*shape would depend"),
        (lambda x: x.unique(), "in aten::_unique2\n.*shape would depend"),
        (lambda x: torch.tensor([x.sum(), x.mean()]), "in __float__\n.*after the call"),
        (lambda x: x.mode(0)[0], "aten::mode has no lowering\n.*call_jax"),
        (lambda x: cube_root(x), "tests::cube_root has no lowering"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond has no lowering"),
        (lambda x: x @ x, "cannot record aten::mm"),
        (lambda x: x.long().add_(0.5), "cannot be stored in a tensor of torch.int64"),
        (lambda x: X.add_(x), "changes a tensor that is not among its inputs"),
        (lambda x: Scale.apply(x, OUTER), "a weight that is not an input"),
    ],
)
def test_a_refusal_has_the_op_the_line_and_the_remedy(function, message):
    with pytest.raises(hlopass.HlopassError, match=message) as raised:
        export(function, (X.clone(),))
    assert raised.value.location.file == __file__
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in str(raised.value)


GENERATOR = torch.Generator()
DRAWS = {
    "randn": (lambda n: torch.randn(n), 0, 1),
    "a generator": (lambda n: torch.rand(n, generator=GENERATOR), 0.5, 12**-0.5),
    "in place": (lambda n: torch.empty(n).uniform_(1, 3).to(torch.bfloat16), 2, 3**-0.5),
    "dropout": (lambda n: F.dropout(torch.ones(n), 0.2), 1, 0.5),
    "randint": (lambda n: torch.randint(3, 7, (n,)), 4.5, 1.25**0.5),
    "exponential": (lambda n: torch.empty(n).exponential_(2), 0.5, 0.5),
    "multinomial": (lambda n: torch.tensor([1.0, 3]).expand(n, 2).multinomial(1), 0.75, 3**0.5 / 4),
    "poisson": (lambda n: torch.poisson(torch.full((n,), 4.0), GENERATOR), 4, 2),
    "randperm": (lambda n: torch.randperm(n) / n, 0.5, 12**-0.5),
}


LARGE = 20_000  # PyTorch itself makes smaller draws.


def test_every_draw_is_fresh_and_has_its_distribution():
    step = jit(lambda: {name: [draw(LARGE) for _ in range(2)] for name, (draw, *_) in DRAWS.items()})
    torch.manual_seed(0)
    first, second = step(), step()
    for name, (_, mean, deviation) in DRAWS.items():
        samples = torch.stack([*first[name], *second[name]]).double().flatten(1)
        assert (samples.corrcoef() - torch.eye(4)).abs().max() < 0.07, name
        assert [float(samples.mean()), float(samples.std())] == pytest.approx([mean, deviation], abs=0.05), (
            name
        )


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_generator_that_is_restored_or_seeded_repeats_its_draws(is_exported):
    def draws():
        with torch.random.fork_rng(devices=[]):
            before = torch.rand(LARGE)
        after, own = torch.rand(LARGE), torch.rand(LARGE, generator=torch.Generator().manual_seed(1))
        torch.manual_seed(3)
        return before, after, own, torch.rand(LARGE)

    step = (
        hlopass.compile(export(draws), cache=False)
        if is_exported
        else jit(lambda seed: (torch.manual_seed(seed), draws())[1])
    )
    first, second = ([torch.tensor(np.asarray(each)) for each in step(seed)] for seed in (1, 2))
    assert torch.equal(first[0], first[1])
    assert [torch.equal(*pair) for pair in zip(first, second)] == [False, False, True, True]
