"""`micro-batch` on JAX's steps. The stock PyTorch models are in `tests/torch`."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.analysis import Step

BATCH, TOKENS, WIDTH, WORDS, LAYERS = 8, 6, 16, 24, 4


def block(x, weights):
    first, second = weights
    scores = jnp.where(jnp.tri(TOKENS, dtype=bool), jnp.einsum("bqd,bkd->bqk", x @ first, x) / 4, -jnp.inf)
    return x + jnp.tanh(jax.nn.softmax(scores) @ x) @ second


def hidden(weights, ids, layer=block):
    x = weights["table"][ids]
    if isinstance(weights["layers"], tuple):
        return jax.lax.scan(lambda x, each: (layer(x, each), None), x, weights["layers"])[0]
    for each in weights["layers"]:
        x = layer(x, each)
    return x


def mean_over_labels(weights, ids, labels, layer=block):
    """The table is tied, and a negative label is ignored."""
    scores = jax.nn.log_softmax(hidden(weights, ids, layer) @ weights["table"].T)
    chosen = jnp.take_along_axis(scores, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    return -jnp.where(labels >= 0, chosen, 0).sum() / (labels >= 0).sum()


def updated(weights, momenta, gradients):
    norm = jnp.sqrt(sum(jnp.square(each).sum() for each in jax.tree.leaves(gradients)))
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g / jnp.maximum(1, norm), momenta, gradients)
    return jax.tree.map(lambda w, m: w - 0.1 * m, weights, momenta), momenta


def step_of(loss):
    def step(weights, momenta, ids, labels):
        value, gradients = jax.value_and_grad(loss)(weights, ids, labels)
        return value, *updated(weights, momenta, gradients)

    return step


def exported(step, *, scans=False, mesh=None):
    """Return the module and its inputs. The examples have from none to five labels."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(0, 0.2, shape).astype("f4")

    def weights():
        layers = [[normal(WIDTH, WIDTH) for _ in range(2)] for _ in range(LAYERS)]
        return {
            "table": normal(WORDS, WIDTH),
            "layers": tuple(map(np.stack, zip(*layers))) if scans else layers,
        }

    ids = random.integers(0, WORDS, (BATCH, TOKENS), dtype="i4")
    arguments = [weights(), weights(), ids, np.where(np.tri(BATCH, TOKENS, -3), ids[::-1], -1).astype("i4")]
    module = hlopass.jax.export(step, arguments, donate=(0, 1), platform="cpu")
    return hlopass.run(module, f"auto-shard{{strategy={mesh}}}") if mesh else module, jax.tree.leaves(
        arguments
    )


def loop_of(module):
    [loop] = [
        op for op in module.main.ops if op.name == "stablehlo.while" and op.find("stablehlo.dot_general")
    ]
    return loop


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("form", ["plain", "scans", "checkpoints"])
def test_a_mean_over_unequal_numbers_of_labels_is_that_of_the_whole_batch(form, count):
    layer = jax.checkpoint(block) if form == "checkpoints" else block
    before, arrays = exported(step_of(lambda *each: mean_over_labels(*each, layer)), scans=form == "scans")
    after = hlopass.run(before, f"micro-batch{{count={count}}}")
    assert all(op.is_inside(loop_of(after)) for op in after.find("stablehlo.dot_general"))
    assert f"tensor<{BATCH}x{TOKENS}x{WIDTH}x" not in after.text()
    assert hlopass.check(before, after, arrays)


def test_a_tied_weight_has_one_total():
    after = hlopass.run(exported(step_of(mean_over_labels))[0], "micro-batch{count=2}")
    assert [each.shape for each in loop_of(after).results if WORDS in each.shape] in (
        [(WORDS, WIDTH)],
        [(WIDTH, WORDS)],
    )


def test_an_example_may_index_its_own_row():
    def loss(weights, ids, labels):
        return jnp.square(hidden(weights, ids)[jnp.arange(BATCH), (labels >= 0).sum(1)]).mean()

    before, arrays = exported(step_of(loss))
    assert hlopass.check(before, hlopass.run(before, "micro-batch{count=4}"), arrays)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_dropout_draws_what_it_did_for_the_whole_batch(generator):
    def dropping(x, weights):
        return block(x, weights) * jax.random.bernoulli(jax.random.key(1, impl=generator), 0.5, x.shape)

    before, arrays = exported(step_of(lambda *each: mean_over_labels(*each, dropping)))
    assert hlopass.check(before, hlopass.run(before, "micro-batch{count=4}"), arrays)


def test_results_for_each_example_keep_their_order_and_may_be_combined_afterwards():
    def infer(weights, _, ids, labels):
        x = hidden(weights, ids)
        return x, x.max(), x - x.mean(0)

    before, arrays = exported(infer)
    after = hlopass.run(before, "micro-batch{count=4}")
    assert all(op.is_inside(loop_of(after)) for op in after.find("stablehlo.dot_general"))
    assert hlopass.check(before, after, arrays)


def batch_norm(weights, ids, labels):
    return mean_over_labels(weights, ids, labels, lambda x, each: block(x - x.mean(0), each))


def contrastive(weights, ids, labels):
    first, second = (hidden(weights, each).mean(1) for each in (ids, abs(labels)))
    return -jnp.trace(jax.nn.log_softmax(first @ second.T))


def root_of_the_mean(*arguments):
    return jnp.sqrt(mean_over_labels(*arguments))


def neighbours(weights, ids, labels):
    return mean_over_labels(weights, ids, labels, lambda x, each: block(jnp.roll(x, 1, 0), each))


def other_rows(weights, ids, labels):
    return jnp.square(hidden(weights, ids)[jnp.arange(BATCH) ^ 1, (labels >= 0).sum(1)]).mean()


def written_rows(weights, ids, labels):
    return mean_over_labels(weights, ids, labels, lambda x, each: block(x.at[ids[0, :2] % 4, 1].set(1), each))


def first_rows(weights, ids, labels):
    def layer(x, each):
        return block(jax.lax.dynamic_update_slice(x, jnp.ones((2, TOKENS, WIDTH)), (0, 0, 0)), each)

    return mean_over_labels(weights, ids, labels, layer)


@pytest.mark.parametrize(
    "loss", [batch_norm, contrastive, root_of_the_mean, neighbours, other_rows, written_rows, first_rows]
)
def test_examples_that_interact_are_refused_at_their_line(loss):
    with pytest.raises(hlopass.HlopassError, match="the examples (may )?interact") as raised:
        hlopass.run(exported(step_of(loss))[0], "micro-batch{count=2}")
    assert "test_micro_batch.py" in str(raised.value)


def test_a_composite_gives_way_to_its_decomposition_unless_a_kernel_is_bound_to_it():
    def infer(weights, _, ids, labels):
        return hidden(weights, ids, lambda x, each: block(jax.lax.composite(jnp.sin, "my.wave")(x), each))

    before, arrays = exported(infer)
    assert hlopass.check(before, hlopass.run(before, "micro-batch{count=2}"), arrays)
    with pytest.raises(hlopass.HlopassError, match="the composite 'my.wave' cannot be cut"):
        hlopass.run(before, "micro-batch{count=2},optimize", bind={"my.wave": jnp.sin})


def test_after_early_updates_the_refusal_names_their_barrier_and_the_order_that_works():
    before, arrays = exported(step_of(mean_over_labels))
    with pytest.raises(hlopass.HlopassError, match="this barrier makes the examples wait") as raised:
        hlopass.run(before, "update-early,micro-batch{count=2}")
    assert "put micro-batch before that" in str(raised.value)
    assert hlopass.check(before, hlopass.run(before, "micro-batch{count=2},update-early"), arrays)


def test_a_program_without_weights_is_refused_plainly():
    module = hlopass.jax.export(jnp.sin, [np.ones((BATCH, WIDTH), "f4")])
    with pytest.raises(hlopass.HlopassError, match="found no op of a weight that could run on a part"):
        hlopass.run(module, "micro-batch{count=2}")


def test_the_count_must_divide_the_batch():
    module = exported(step_of(mean_over_labels))[0]
    with pytest.raises(hlopass.HlopassError, match="a batch of 8 cannot be cut into 3 equal parts"):
        hlopass.run(module, "micro-batch{count=3}")
    assert hlopass.run(module, "micro-batch{count=1}").text() == module.text()


def test_each_device_keeps_its_own_examples(caplog):
    before, arrays = exported(step_of(mean_over_labels), mesh="data=4")
    after = hlopass.run(before, "micro-batch{count=2},shard-activations")
    moved = {each.kind for each in hlopass.compile(after, "cpu", cache=False).report.collectives}
    assert moved.isdisjoint({"all-to-all", "collective-permute"})
    assert hlopass.check(before, after, arrays)
    with caplog.at_level(logging.WARNING, "hlopass.passes"):
        hlopass.run(before, "micro-batch{count=4}")
    assert "4 devices cannot share a part of 2 equally" in caplog.text


@pytest.mark.parametrize("mesh", [None, "fsdp=2,tensor=4"])
def test_optimize_works_inside_the_loop_and_stacks_the_arguments(mesh):
    before, arrays = exported(step_of(mean_over_labels), mesh=mesh)
    after = hlopass.run(before, "micro-batch{count=2},optimize{chunk-loss.count=2}")
    inner = [op for op in loop_of(after).regions[1].ops if op.name == "stablehlo.while"]
    assert len(inner) == 3  # They are the two passes and the loss.
    assert loop_of(after).find("stablehlo.optimization_barrier")
    assert (
        sorted(port.type.shape[0] for port in after.main.inputs) == [LAYERS] * 4 + [BATCH] * 2 + [WORDS] * 2
    )
    assert hlopass.check(before, after, arrays)


def test_a_users_pass_may_ask_for_the_loops_body():
    seen = []

    class _Look(hlopass.Pass):
        scope = hlopass.Scope.LOOP_BODY

        def apply(self, module, context):
            step = Step.of(module)
            seen.append((step.is_training, step.batch.size, bool(module.find("stablehlo.while"))))
            return False

    before, arrays = exported(step_of(mean_over_labels))
    after = hlopass.run(before, ["inline", _Look, "micro-batch{count=2}", _Look])
    assert seen == [(True, BATCH, False), (True, BATCH // 2, False)]
    assert hlopass.check(before, after, arrays)


def test_optimize_works_inside_a_loop_that_the_user_wrote():
    def step(weights, momenta, ids, labels):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.grad(mean_over_labels)(weights, *part)), None

        parts = [each.reshape(2, -1, TOKENS) for each in (ids, abs(labels))]
        return updated(weights, momenta, jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), parts)[0])

    before, arrays = exported(step)
    for pipeline in ("optimize", "optimize{roll-layers.stack-arguments=false}"):
        after = hlopass.run(before, pipeline)
        assert loop_of(after).find("stablehlo.optimization_barrier")
        assert hlopass.check(before, after, arrays)


def test_a_reduction_whose_body_reads_an_outer_constant_is_cut():
    """torch_xla writes `all` so."""

    def loss(weights, ids, labels):
        x = hidden(weights, ids)
        return (jnp.square(x).sum(-1) * (x > -9).all(-1)).mean()

    before, arrays = exported(step_of(loss))
    before = hlopass.run(before, "inline")
    for conjunction in before.find("stablehlo.and"):
        if conjunction.parent.name == "stablehlo.reduce":
            conjunction.set_operand(0, conjunction.parent.insert_constant(np.True_))
    assert any(op.captures for op in before.find("stablehlo.reduce"))
    assert hlopass.check(before, hlopass.run(before, "micro-batch{count=4}"), arrays)
