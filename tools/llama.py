"""Llama-shaped training steps, as shapes only, for benchmarks and for sizing a pod.

python tools/llama.py 8b out.mlir --mesh data=2,model=2
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.sharding import Mesh


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    length: int


SIZES = {"8b": Size(32, 4096, 32, 8, 14336, 128256, 1024), "small": Size(16, 256, 4, 4, 512, 1024, 64)}


def rmsnorm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain


def layer(x, weights, size):
    normed = rmsnorm(x, weights["attention_norm"])
    q, k, v = ((normed @ weights[name]).reshape(*x.shape[:2], -1, size.width // size.heads) for name in "qkv")
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    normed = rmsnorm(x, weights["mlp_norm"])
    x = x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights["down"]
    return jax.lax.with_sharding_constraint(x, P("data"))


def train_step(weights, moments, tokens, size):
    """Adam, without its bias correction."""

    def loss(weights):
        x = weights["embedding"][tokens]
        for each in weights["layers"]:
            x = layer(x, each, size)
        logits = jax.nn.log_softmax(rmsnorm(x, weights["norm"]) @ weights["head"])
        return -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    means = jax.tree.map(lambda mean, new: 0.9 * mean + 0.1 * new, moments[0], gradients)
    squares = jax.tree.map(lambda square, new: 0.99 * square + 0.01 * new * new, moments[1], gradients)
    steps = jax.tree.map(lambda mean, square: 1e-3 * mean * jax.lax.rsqrt(square + 1e-8), means, squares)
    return value, jax.tree.map(jnp.subtract, weights, steps), (means, squares)


def export_step(size, mesh):
    """Weights in float32, sharded over both axes, and one sequence for each data-parallel group."""
    abstract = AbstractMesh(tuple(mesh.shape.values()), tuple(mesh.shape), (AxisType.Auto,) * 2)

    def array(shape, *spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(abstract, P(*spec)))

    width, kv_width = size.width, size.width // size.heads * size.kv_heads
    columns = {"q": width, "k": kv_width, "v": kv_width, "gate": size.hidden, "up": size.hidden}
    rows = {"out": width, "down": size.hidden}
    one_layer = {
        **{name: array((width, count), "data", "model") for name, count in columns.items()},
        **{name: array((count, width), "model", "data") for name, count in rows.items()},
        **{name: array((width,)) for name in ("attention_norm", "mlp_norm")},
    }
    weights = {
        "embedding": array((size.vocabulary, width), "model", "data"),
        "layers": [one_layer] * size.layers,
        "norm": array((width,)),
        "head": array((width, size.vocabulary), "data", "model"),
    }
    tokens = array((mesh.shape["data"], size.length), "data", dtype=jnp.int32)
    return hlopass.jax.export(
        train_step,
        (weights, (weights, weights), tokens, size),
        static="size",
        donate=["weights", "moments"],
        mesh=mesh,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("output")
    parser.add_argument("--mesh", default="data=2,model=4")
    options = parser.parse_args()
    export_step(SIZES[options.size], Mesh.parse(options.mesh)).save(options.output)
