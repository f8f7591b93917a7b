"""A small torch_xla transformer whose attention is JAX's Pallas flash attention, compiled for v5e.

    PJRT_DEVICE=CPU CPU_NUM_DEVICES=8 python examples/flash_attention.py transformer.hlox

It needs the torch and tpu extras, and no TPU.
"""

import sys

import jax
import torch
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from jax.sharding import PartitionSpec as P
from torch import nn
from torch_xla import runtime
from torch_xla.distributed import spmd

import hlopass
from hlopass.torch import call_jax, export

BATCH, LENGTH, HEADS, HEAD_SIZE = 4, 256, 4, 128
WIDTH = HEADS * HEAD_SIZE


def attention(q, k, v, *, causal):
    """The compiler cannot partition a Pallas kernel, so shard_map gives each device its batch and heads."""

    def on_device(q, k, v):
        return flash_attention(q, k, v, causal=causal, sm_scale=HEAD_SIZE**-0.5)

    spec = P("data", "model")
    return jax.shard_map(on_device, in_specs=spec, out_specs=spec, check_vma=False)(q, k, v)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        normed = self.norms[0](x)
        heads = [
            f(normed).view(BATCH, LENGTH, HEADS, HEAD_SIZE).transpose(1, 2) for f in (self.q, self.k, self.v)
        ]
        mixed = call_jax(attention, heads, {"causal": True})
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(torch.relu(self.up(self.norms[1](x))))


def main(output):
    runtime.use_spmd()
    mesh = spmd.Mesh(list(range(8)), (2, 4), ("data", "model"))
    model = nn.Sequential(Block(), Block()).to("xla")
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            spmd.mark_sharding(
                weight, mesh, (None, "model") if "out" in name or "down" in name else ("model", None)
            )
    x = torch.zeros(BATCH, LENGTH, WIDTH).to("xla")
    spmd.mark_sharding(x, mesh, ("data", None, None))

    bridged = hlopass.run(export(model, (x,), mesh=mesh), "bridge")
    executable = hlopass.compile(bridged, target="v5e:2x4")
    executable.save(output)
    report = executable.report
    kernels = bridged.find("stablehlo.custom_call", target="tpu_custom_call")
    print(f"{len(kernels)} Pallas kernel, {report.memory.total:,} bytes on each {report.device_kind}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "transformer.hlox")
