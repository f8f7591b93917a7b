"""Small JAX programs on this CPU: `hlopass.jax.jit` with `optimize`, against `jax.jit`."""

import time

import numpy as np

_ROUNDS, _SECONDS_OF_A_ROUND = 9, 0.02


def against_jit(_scratch):
    yield "Program", "`jax.jit`", "`optimize` over it"
    for name, (function, *arguments) in _programs().items():
        theirs, ours = _seconds(function, arguments)
        yield name, f"{theirs * 1e3:.3f} ms", f"{ours / theirs:.2f}"


def _seconds(function, arguments):
    """Return the least time of a call under each `jit`. They take turns, and must agree."""
    import jax

    import hlopass.jax

    contenders = jax.jit(function), hlopass.jax.jit(function, pipeline="optimize")
    results = (jax.tree.leaves(contender(*arguments)) for contender in contenders)
    for theirs, ours in zip(*results, strict=True):
        theirs, ours = np.asarray(theirs, float), np.asarray(ours, float)
        np.testing.assert_allclose(ours, theirs, atol=0.02 * abs(theirs).max())

    def one_round(contender):
        started, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _SECONDS_OF_A_ROUND:
            jax.block_until_ready(contender(*arguments))
            calls += 1
        return seconds / calls

    return np.min([list(map(one_round, contenders)) for _ in range(_ROUNDS)], 0)


def _programs():
    import jax
    import jax.numpy as jnp
    from jax import lax, nn

    random = np.random.default_rng(0)

    def normal(*shapes, dtype=jnp.float32):
        return [jnp.array(0.05 * random.standard_normal(shape), dtype) for shape in shapes]

    def trained(loss):
        def step(weights, x):
            value, gradients = jax.value_and_grad(loss)(weights, x)
            return [weight - 1e-3 * gradient for weight, gradient in zip(weights, gradients)], value

        return step

    @trained
    def perceptron(weights, x):
        for weight in weights:
            x = nn.gelu(x @ weight)
        return nn.logsumexp(x, 1).mean()

    @trained
    def convolutional(kernels, x):
        for kernel in kernels:
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = nn.relu(nn.standardize(x, (0, 1, 2)))
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.square(x).mean()

    @trained
    def recurrent(weights, xs):
        def cell(state, x):
            hidden, memory = state
            *gates, new = jnp.split(jnp.concatenate([x, hidden], 1) @ weights[0], 4, 1)
            write, keep, read = map(nn.sigmoid, gates)
            memory = keep * memory + write * jnp.tanh(new)
            return (read * jnp.tanh(memory), memory), memory

        return jnp.square(lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)[1]).mean()

    @trained
    def transformer(stacks, x):
        def layer(x, weights):
            projections, output, up, down = weights
            heads = jnp.einsum("btd,dchk->cbthk", nn.standardize(x), projections)
            x += jnp.einsum("bthk,hkd->btd", nn.dot_product_attention(*heads, is_causal=True), output)
            return x + nn.gelu(x @ up) @ down, None

        return jnp.square(lax.scan(layer, x, stacks)[0].astype(jnp.float32)).mean()

    def transformer_in(dtype):
        stacks = normal((2, 256, 3, 4, 64), (2, 4, 64, 256), (2, 256, 1024), (2, 1024, 256), dtype=dtype)
        return transformer, stacks, *normal((4, 256, 256), dtype=dtype)

    def gravity(places):
        gaps = places[:, None] - places
        return (gaps * (jnp.square(gaps).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)

    def k_means(points, centres):
        members = nn.one_hot(jnp.square(points[:, None] - centres).sum(-1).argmin(1), len(centres))
        return members.T @ points / (members.sum(0)[:, None] + 1)

    def power_iteration(matrix, start):
        return lax.fori_loop(0, 50, lambda _, x: (y := x @ matrix @ matrix.T) / jnp.linalg.norm(y), start)

    def diffusion(grid):
        def step(_, grid):
            return sum(jnp.roll(grid, shift, axis) for shift in (-1, 1) for axis in (0, 1)) / 4

        return lax.fori_loop(0, 20, step, grid)

    def regression(weights, features):
        return jax.grad(lambda weights: nn.softplus(features @ weights).mean())(weights)

    return {
        "Tiny perceptron": (perceptron, normal(*[(32, 32)] * 3), *normal((16, 32))),
        "Perceptron": (perceptron, normal(*[(512, 512)] * 3), *normal((256, 512))),
        "Convolutional net": (convolutional, normal((3, 3, 3, 32), (3, 3, 32, 64)), *normal((32, 32, 32, 3))),
        "LSTM": (recurrent, normal((256, 512)), *normal((64, 16, 128))),
        "Scanned transformer": transformer_in(jnp.float32),
        "The same in bfloat16": transformer_in(jnp.bfloat16),
        "N bodies": (gravity, *normal((1024, 3))),
        "k-means": (k_means, *normal((8192, 32), (16, 32))),
        "Power iteration": (power_iteration, *normal((512, 512), (512,))),
        "Diffusion on a grid": (diffusion, *normal((512, 512))),
        "Logistic regression": (regression, *normal((50,), (40000, 50))),
        "Softmax of 40": (nn.softmax, *normal((50000, 40))),
        "Norms of 32": (lambda x: jnp.linalg.norm(x, axis=1), *normal((65536, 32))),
        "Sums of columns": (lambda x: (x.sum(0), x.max(0), x.sum()), *normal((4099, 1000))),
        "Means of channels": (lambda x: x.mean((0, 1, 2)), *normal((32, 64, 64, 3))),
        "Batched 4x4 products": (jnp.matmul, *normal((20000, 4, 4), (20000, 4, 4))),
        "Gram matrix": (lambda x: x.T @ x, *normal((200000, 4))),
    }
