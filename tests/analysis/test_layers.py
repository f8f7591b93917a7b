import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.analysis import Dataflow, Spine, Step
from hlopass.testing import assert_same_results
from support import exported

DEPTH, WIDTH, BATCH = 4, 8, 6
X = np.ones((BATCH, WIDTH), "f4")
WEIGHTS = [np.ones((WIDTH, WIDTH), "f4")] * DEPTH


def block(x, weights, width, activation=jnp.tanh):
    """Blocks of different widths are of different kinds."""
    return x + activation(x @ weights.take(WIDTH, width)) @ weights.take(width, WIDTH)


def layer(x, weights):
    return block(block(x, weights, 12), weights, 16, jnp.sin)


def row(x, weights, depth=DEPTH):
    for _ in range(depth):
        x = layer(x, weights)
    return x


def plain(weights, x, y):
    return row(x * weights.take(WIDTH), weights)


def with_a_stem_and_a_head(weights, x, y):
    x = jnp.cos(jnp.tile(x, (1, 3)) @ weights.take(3 * WIDTH, WIDTH))
    return jnp.cos(row(x, weights) @ weights.take(WIDTH, 5))


def two_towers(weights, x, y):
    return row(x * weights.take(WIDTH), weights) * row(y * weights.take(WIDTH), weights, 3)


def beside_a_longer_cheap_branch(weights, x, y):
    y = y * weights.take(WIDTH)
    for _ in range(60):
        y = jnp.cos(y)
    return plain(weights, x, y) * y


def encoder_and_decoder(weights, x, y):
    encoded, y = row(x * weights.take(WIDTH), weights), y * weights.take(WIDTH)
    for _ in range(3):
        y = block(y, weights, 12)
        y = y + (y @ weights.take(WIDTH, 20) * (encoded @ weights.take(WIDTH, 20))) @ weights.take(20, WIDTH)
        y = block(y, weights, 16, jnp.sin)
    return y


def two_streams(weights, x, y):
    x, y = x * weights.take(WIDTH), y * weights.take(WIDTH)
    for _ in range(DEPTH):
        mixed = jnp.tanh((x * y) @ weights.take(WIDTH, WIDTH))
        x, y = x + mixed, y - mixed
    return x * y


class Weights:
    """Hands out the given arrays in turn or, if there are none, makes them."""

    def __init__(self, arrays=None):
        self._given, self.made = arrays and iter(arrays), []

    def take(self, *shape):
        self.made.append(np.ones(shape, "f4"))
        return next(self._given) if self._given else self.made[-1]


def training(model):
    def loss(weights, x, y):
        hidden = model(weights, x, y)
        return ((hidden @ weights.take(hidden.shape[-1], 3)) ** 2).mean()

    loss(example := Weights(), X, X)
    step = jax.value_and_grad(lambda arrays, x, y: loss(Weights(arrays), x, y))
    return hlopass.run(exported(step, example.made, X, X), "assign-roles{data=x,y}")


def matmuls_by_layer(module):
    step = Step.of(module)
    return [sum(op.name == "stablehlo.dot_general" for op in each.ops) for each in step.layers]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (plain, [4] * DEPTH),
        (with_a_stem_and_a_head, [4] * DEPTH),
        (two_towers, [4] * (DEPTH + 3)),
        (encoder_and_decoder, [4] * DEPTH + [7] * 3),
        (beside_a_longer_cheap_branch, [4] * DEPTH),
        (two_streams, [1] * DEPTH),
    ],
)
def test_each_layer_is_found_whole_and_is_still_there_once_recomputed(model, expected):
    module = training(model)
    assert matmuls_by_layer(module) == expected
    gradients = {each.gradient for each in Step.of(module).layers}
    assert len(gradients - {None}) == len(expected)
    recomputed = hlopass.run(module, "rematerialize")
    assert len(recomputed.find("stablehlo.optimization_barrier")) == len(expected)
    assert matmuls_by_layer(recomputed) == expected
    assert_same_results(module, recomputed)


def test_a_small_conditioning_that_goes_around_the_layers_hides_none_of_them():
    def loss(weights, scales, x, time):
        x, around = x @ weights[0][:, ::-1], time @ scales[0]
        for weight, scale in zip(weights, scales):
            x = x + jnp.tanh((x * (time @ scale)[:, None]) @ weight)
        return (((x * around[:, None]) @ weights[0][:, :3]) ** 2).mean()

    tokens = np.ones((BATCH, 128, WIDTH), "f4")
    module = exported(jax.value_and_grad(loss, (0, 1)), WEIGHTS, WEIGHTS, tokens, X)
    layers = Step.of(module).layers
    assert [sum(op.name == "stablehlo.tanh" for op in each.ops) for each in layers[-DEPTH:]] == [1] * DEPTH
    assert len({each.gradient for each in layers[-DEPTH:]}) == DEPTH


def test_two_towers_that_read_the_data_itself_each_keep_their_first_layer():
    def tower(x, weights, depth):
        for _ in range(depth):
            x = jnp.tanh(x @ weights.take(WIDTH, WIDTH))
        return x

    module = training(lambda weights, x, y: tower(x, weights, DEPTH) * tower(y, weights, 3))
    assert matmuls_by_layer(module) == [1] * (DEPTH + 3)


def test_the_step_and_the_spine_cut_at_the_same_values():
    module = training(plain)
    flow = Dataflow.of(module.main)
    spine, labels = Spine(flow), [(op.name, *op.result_types) for op in flow.ops]
    ends = [flow.ops[spine.path[each]].result for each in next(spine.layer_ends(labels, 3))]
    assert ends[-DEPTH:] == [each.output for each in Step.of(module).layers]


def test_a_spine_has_a_waist_wherever_no_value_goes_around():
    flow = Dataflow.of(exported(lambda x: jnp.cos(jnp.sin(y := -x) + y), X).main)
    spine = Spine(flow)
    assert [flow.names[spine.path[each]] for each in spine.waists()] == [
        f"stablehlo.{name}" for name in ("negate", "add", "cosine")
    ]
    assert (Spine(flow, []).path, Spine(flow, []).waists()) == ([], [])
    with pytest.raises(ValueError, match="at least two"):
        next(spine.layer_ends(flow.names, 1))


def tangle(seed):
    """Return a model of repeated random blocks, with skips, branches and values that blocks share."""

    def model(weights, x, y):
        rng = random.Random(seed)
        values = [x * weights.take(WIDTH), y @ weights.take(WIDTH, WIDTH)]
        for _ in range(rng.randint(1, 3)):
            steps = [
                (rng.randrange(4), rng.choice([-1, -1, -2, -3, -7, 0, 1])) for _ in range(rng.randint(1, 4))
            ]
            for kind, source in steps * rng.randint(1, 4):
                last, other = values[-1], values[max(source, -len(values))]
                if kind < 2:
                    values.append(jnp.tanh([last, other][kind] @ weights.take(WIDTH, WIDTH)))
                else:
                    values.append(last + other if kind == 2 else jnp.sin(last * other))
        return sum(values[-1:] + rng.sample(values, rng.randint(0, 2)))

    return model


@pytest.mark.parametrize("seed", range(int(os.environ.get("HLOPASS_TEST_SEEDS", 10))))
def test_the_layers_of_any_model_are_apart_and_can_be_recomputed(seed):
    module = training(tangle(seed))
    ops = [op for each in Step.of(module).layers for op in each.ops]
    assert len(set(ops)) == len(ops)
    assert_same_results(module, hlopass.run(module, "roll-layers{min-layers=2}"))
    assert_same_results(module, hlopass.run(module, "rematerialize"))
