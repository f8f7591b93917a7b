"""Llama's training step as an expert would write it in JAX: with fused attention and a chunked loss."""

import functools

import jax
import jax.numpy as jnp


def _initial_weights(size, *, scans):
    head = size.width // size.heads
    matrices = {
        "query": (size.width, size.heads, head),
        "key": (size.width, size.key_heads, head),
        "value": (size.width, size.key_heads, head),
        "out": (size.heads, head, size.width),
        "gate": (size.width, size.hidden),
        "up": (size.width, size.hidden),
        "down": (size.hidden, size.width),
    }

    def normal(key, shape):
        return 0.02 * jax.random.normal(key, shape, jnp.bfloat16)

    def layer(key):
        drawn = dict(zip(matrices, map(normal, jax.random.split(key, len(matrices)), matrices.values())))
        return drawn | {name: jnp.ones(size.width, jnp.bfloat16) for name in ("first_gain", "second_gain")}

    keys = jax.random.split(jax.random.key(0), size.layers + 1)
    return {
        "table": normal(keys[0], (size.vocabulary, size.width)),
        "layers": jax.vmap(layer)(keys[1:]) if scans else list(map(layer, keys[1:])),
        "gain": jnp.ones(size.width, jnp.bfloat16),
    }


def _normalized(x, gain):
    squares = jnp.square(x.astype("float32")).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-6)).astype(x.dtype) * gain


def _rotated(x):
    """Apply the rotary embedding to `[batch, tokens, heads, features]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** (-jnp.arange(half) / half))
    cosine, sine = (jnp.tile(wave(angles), 2)[:, None].astype(x.dtype) for wave in (jnp.cos, jnp.sin))
    return x * cosine + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sine


def _layer(x, weights, attention):
    normal = _normalized(x, weights["first_gain"])
    q, k, v = (jnp.einsum("btd,dhf->bthf", normal, weights[name]) for name in ("query", "key", "value"))
    heads = jax.nn.dot_product_attention(
        _rotated(q), _rotated(k), v, is_causal=True, implementation=attention
    )
    x += jnp.einsum("bthf,hfd->btd", heads, weights["out"])
    normal = _normalized(x, weights["second_gain"])
    return x + (jax.nn.silu(normal @ weights["gate"]) * (normal @ weights["up"])) @ weights["down"]


def _hidden(weights, ids, *, scans, attention):
    x, layer = weights["table"][ids], functools.partial(_layer, attention=attention)
    if scans:
        x, _ = jax.lax.scan(lambda x, own: (jax.checkpoint(layer)(x, own), None), x, weights["layers"])
    else:
        x = functools.reduce(layer, weights["layers"], x)
    return _normalized(x, weights["gain"])


def _head(table, hidden, labels):
    """Return the mean loss and its gradients. The logits are computed once, for one example at a time."""

    def share_of_the_loss(table, x, wanted):
        scores = jax.nn.log_softmax((x @ table.T).astype("float32"))
        return -jnp.take_along_axis(scores, wanted[:, None], -1).sum() / labels.size

    def add_example(totals, example):
        loss, (of_table, of_hidden) = jax.value_and_grad(share_of_the_loss, (0, 1))(table, *example)
        return (totals[0] + loss, totals[1] + of_table), of_hidden

    (loss, of_table), of_hidden = jax.lax.scan(add_example, (0.0, jnp.zeros_like(table)), (hidden, labels))
    return loss, of_table, of_hidden


def _step(weights, means, squares, count, ids, *, rate, **options):
    hidden, pull_back = jax.vjp(lambda weights: _hidden(weights, ids, **options), weights)
    loss, of_table, of_hidden = _head(weights["table"], hidden, jnp.roll(ids, -1, 1))
    [gradients] = pull_back(of_hidden)
    gradients["table"] += of_table
    norm = jnp.sqrt(sum(jnp.square(each.astype("float32")).sum() for each in jax.tree.leaves(gradients)))
    count += 1

    def adamw(weight, mean, square, gradient):
        gradient = gradient / jnp.maximum(1, norm)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8) + 0.01 * weight
        return tuple(each.astype(weight.dtype) for each in (weight - rate * change, mean, square))

    updated = jax.tree.map(adamw, weights, means, squares, gradients)
    return loss, *jax.tree.transpose(jax.tree.structure(weights), None, updated), count


def trainer(size, rate, *, scans, attention):
    """Return a function that takes one step and gives its loss. `scans` rolls and recomputes the layers."""
    weights = _initial_weights(size, scans=scans)
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(())]
    ids = jax.random.randint(jax.random.key(1), (size.batch, size.length), 0, size.vocabulary)
    jitted = jax.jit(
        functools.partial(_step, rate=rate, scans=scans, attention=attention), donate_argnums=(0, 1, 2)
    )

    def step():
        loss, *state[:] = jitted(*state, ids)
        return loss

    return step
