"""Attention and the experts' matmuls on this CPU, each with its gradients, against eager PyTorch."""

import functools

import numpy as np

from benchmarks.measuring import least_cpu_seconds

# Each has its batch, heads, heads of keys and length, and what else `scaled_dot_product_attention` is given.
ATTENTIONS = {
    "Causal, 512 tokens, grouped heads": (2, 9, 3, 512, {"is_causal": True}),
    "Padded, 128 tokens": (8, 12, 12, 128, {"padded": True}),
    "Full, 197 tokens": (8, 6, 6, 197, {}),
    "Causal, 4,096 tokens": (1, 4, 2, 4096, {"is_causal": True}),
    "Causal with dropout, 512 tokens": (2, 6, 6, 512, {"is_causal": True, "dropout_p": 0.1}),
}
# Each has its rows, experts, and the sides of their matrices.
EXPERTS = {"8 experts, 2,048 rows": (2048, 8, 512, 1024), "64 experts, 4,096 rows": (4096, 64, 512, 256)}
DTYPES = ("float32", "bfloat16")


def against_pytorch(_scratch):
    """Each figure is the time under `optimize` over that of eager PyTorch."""
    import torch

    yield "With its gradients", *DTYPES
    for make, cases in ((_attention, ATTENTIONS), (_experts, EXPERTS)):
        for name, sizes in cases.items():
            yield name, *(f"{_ratio(*make(getattr(torch, dtype), *sizes)):.2f}x" for dtype in DTYPES)


def _attention(dtype, batch, heads, key_heads, length, options):
    """Return the function for PyTorch, the one for hlopass, and the tensors."""
    import torch

    options = dict(options)
    lengths = torch.linspace(length // 2, length, batch).long()[:, None, None, None]
    is_padded = options.pop("padded", False)

    def attend(q, k, v, lengths):
        mask = torch.arange(length) < lengths if is_padded else None
        by_head = (tensor.transpose(1, 2) for tensor in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True, **options)
        return output.transpose(1, 2)

    tensors = [torch.randn(batch, length, count, 64, dtype=dtype) for count in (heads, key_heads, key_heads)]
    return attend, attend, [*tensors, lengths]


def _experts(dtype, count, experts, depth, width):
    """The routing is uneven. PyTorch loops over the experts, as `transformers` does on a CPU."""
    import torch

    random = np.random.default_rng(0)
    sizes = random.multinomial(count, random.dirichlet([4] * experts)).tolist()

    def in_a_loop(rows, matrices, _ends):
        return torch.cat([own @ matrix.T for own, matrix in zip(rows.split(sizes), matrices.unbind())])

    def grouped(rows, matrices, ends):
        return torch._grouped_mm(rows, matrices.mT, ends)

    tensors = torch.randn(count, depth, dtype=dtype), torch.randn(experts, width, depth, dtype=dtype)
    return in_a_loop, grouped, [*tensors, torch.tensor(sizes).cumsum(0).int()]


def _with_gradients(function, *tensors):
    import torch

    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
    output = function(*leaves, tensors[-1])
    return output.detach(), *torch.autograd.grad(output, leaves, output.detach())


def _ratio(eager, ours, tensors):
    import jax

    import hlopass
    import hlopass.torch

    module = hlopass.torch.export(functools.partial(_with_gradients, ours), tuple(tensors))
    executable = hlopass.compile(hlopass.run(module, "optimize", target="cpu"), "cpu")
    seeds = [port.value for port in module.main.inputs[len(tensors) :]]
    with jax.enable_x64():
        arrays = [*map(jax.dlpack.from_dlpack, tensors), *(jax.numpy.zeros(s.shape, s.dtype) for s in seeds)]
    compiled = least_cpu_seconds(lambda: jax.block_until_ready(executable(*arrays)))
    return compiled / least_cpu_seconds(lambda: _with_gradients(eager, *tensors))
