"""A program for a GPU means what it means on CUDA, with no card."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import hlopass
from hlopass.torch import export

CALLS = {
    "matmul": lambda x, h: x @ x.T,
    "softmax": lambda x, h: h.softmax(-1),
    "softmax with a dtype": lambda x, h: h.softmax(-1, torch.float16),
    "sum": lambda x, h: h.sum(-1),
    "mean": lambda x, h: h.mean(-1),
    "norm": lambda x, h: F.layer_norm(h, [8]),
    "exp": lambda x, h: h.exp(),
    "pow": lambda x, h: h**2,
    "loss": lambda x, h: F.cross_entropy(h, h.argmax(1)),
    "promoted": lambda x, h: torch.addcmul(h, h, x),
    "not promoted": lambda x, h: torch.addcmul(h, h, h),
    "padding, which the CPU widens": lambda x, h: F.pad(h[None], (1, 1), "reflect"),
    "convolution": lambda x, h: F.conv1d(x[None], x[None]),
    "switched off": lambda x, h: torch.autocast(x.device.type, enabled=False)(torch.matmul)(x, x.T),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_autocast_gives_the_dtypes_that_a_card_would(dtype, monkeypatch):
    def function(x):
        with torch.autocast("cuda", dtype):
            h = x @ x.new_ones(8, 8)
            return [call(x, h) for call in CALLS.values()]

    module = export(function, (torch.empty(4, 8, device="meta"),), platform="cuda")
    if not torch.backends.cuda.is_built() or torch.__version__ < "2.11":
        pytest.skip("with no card, fake CUDA tensors need a recent build of PyTorch for CUDA")
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    with FakeTensorMode():
        expected = [
            str(each.dtype).removeprefix("torch.") for each in function(torch.empty(4, 8, device="cuda"))
        ]
    assert dict(zip(CALLS, (str(port.value.dtype) for port in module.main.outputs))) == dict(
        zip(CALLS, expected)
    )


def test_each_convolution_follows_cudnns_flag_as_it_was_then():
    def function(x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = F.conv1d(x, x)
        return exact, F.conv1d(x, x), x @ x.mT

    def precisions(platform):
        module = export(function, (torch.empty(2, 2, 4),), platform=platform)
        ops = [*module.find("stablehlo.convolution"), *module.find("stablehlo.dot_general")]
        return [op.attributes["precision_config"][0] for op in ops]

    assert (precisions("cuda"), precisions("tpu")) == (["HIGHEST", "HIGH", "HIGHEST"], ["HIGHEST"] * 3)


@pytest.mark.parametrize(
    "backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)
def test_any_fused_backend_gives_the_composite(backend):
    def attend(q, dropout=0.0):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, q, q, dropout_p=dropout, is_causal=True)

    q = torch.linspace(-1, 1, 2 * 128 * 8).reshape(1, 2, 128, 8).sin()
    module = export(attend, (q,), platform="cuda")
    assert len(module.main.find("stablehlo.composite")) == (backend is not SDPBackend.MATH)
    found = torch.tensor(hlopass.compile(module, cache=False)(q)[0].tolist())
    assert_close(found, F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert export(attend, (q, 0.1), platform="cuda").main.inputs[-1].name == "rng_seed"


@pytest.mark.parametrize("option", ["capturable", "foreach", "fused"])
def test_an_optimizers_option_for_a_card_changes_no_module(option):
    def exported(**options):
        model = nn.Linear(8, 8)
        optimizer = torch.optim.AdamW(model.parameters(), **options)

        def step(x):
            model(x).sum().backward(), optimizer.step(), optimizer.zero_grad()

        return hlopass.canonical_hash(
            export(step, (torch.ones(8),), state=(model, optimizer), platform="cuda")
        )

    assert exported(**{option: True}) == exported()
