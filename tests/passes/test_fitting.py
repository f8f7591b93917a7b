"""`optimize` spends the memory that it is given, on steps that are large only in their shapes."""

import jax
import jax.numpy as jnp
import pytest

import hlopass
from hlopass.analysis import Shardings
from support import automatic_mesh, cli

LAYERS, GIB = 6, 1 << 30


def training_step(width=1024, rows=1 << 16, mesh=None, dtype="bfloat16"):
    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return jnp.square(x).sum()

    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, jax.grad(loss)(weights, x))

    def array(shape, *spec):
        on = mesh and jax.NamedSharding(automatic_mesh(data=mesh[0], model=mesh[1]), jax.P(*spec))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=on)

    layer = (array((width, 4 * width), "data", "model"), array((4 * width, width), "model", "data"))
    return hlopass.jax.export(step, ([layer] * LAYERS, array((rows, width), "data")), donate=0)


def form(module):
    """Say whether the module has loops, and whether it recomputes anything."""
    return bool(module.find("stablehlo.while")), bool(module.find("stablehlo.optimization_barrier"))


@pytest.mark.parametrize(
    "settings", [{"target": "cpu"}, {"target": "h100:1", "memory": "least"}, {"target": "gpu"}]
)
def test_without_an_accelerators_memory_it_is_the_smallest_program(settings):
    module = training_step()
    assert not hlopass.diff(hlopass.run(module, "optimize"), hlopass.run(module, "optimize", **settings))


def test_a_gpu_with_room_gets_no_loop_and_no_recomputing():
    module = training_step()
    after = hlopass.run(module, "optimize", target="h100:1")
    assert form(after) == (False, False)
    assert len(after.find("stablehlo.dot_general")) == len(module.find("stablehlo.dot_general"))


def test_a_step_that_is_mostly_weights_gets_no_stacks_of_gradients():
    after = hlopass.run(training_step(rows=64), "optimize", target="h100:1", memory="least")
    assert not after.find("stablehlo.while")


def test_a_tpu_with_room_keeps_its_loop_and_repeats_no_matmul():
    module = training_step()
    least, roomy = (
        hlopass.run(module, "optimize", target="v5p:2x2x1", memory=each) for each in ("least", None)
    )
    assert form(roomy) == (True, True)
    assert len(roomy.find("stablehlo.dot_general")) < len(least.find("stablehlo.dot_general"))


def test_a_sharded_step_is_rolled_once_memory_is_short():
    module = training_step(mesh=(2, 4))
    forms = [form(hlopass.run(module, "optimize", target="h100:8", memory=each)) for each in ("1G", None)]
    assert forms == [(True, True), (False, False)]


@pytest.mark.parametrize("memory", ["least", "24K", "40K", "1G"])
def test_every_amount_keeps_the_results(memory):
    module = training_step(8, 64, (2, 4), "float32")
    assert hlopass.check(module, hlopass.run(module, "optimize", target="h100:8", memory=memory))


def test_saved_activations_are_split_over_every_axis_and_the_layers_are_not():
    after = hlopass.run(training_step(mesh=(2, 4)), "optimize")
    shardings = Shardings.of(after)
    [write] = [
        op for op in after.find("stablehlo.dynamic_update_slice") if op.result.shape[1:] == (1 << 16, 1024)
    ]
    assert str(shardings[write.result]) == "[-, data, model]"
    sums = [op.result for op in after.find("stablehlo.add") if op.result.shape == (1 << 16, 1024)]
    assert {str(shardings[each]) for each in sums} == {"[data, -]"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mesh", "target", "gibibytes"), [(None, "h100:1", (3, 8, 12)), ((2, 4), "h100:8", (1.25, 1.5, 4))]
)
def test_the_compiler_stays_within_the_limit_and_more_memory_means_fewer_flops(mesh, target, gibibytes):
    module = training_step(mesh=mesh)
    found = [
        hlopass.estimate(hlopass.run(module, "optimize", target=target, memory=f"{each}G"), target)
        for each in gibibytes
    ]
    assert all(each.peak_bytes <= limit * GIB for each, limit in zip(found, gibibytes))
    assert found[0].flops >= found[1].flops >= found[2].flops < found[0].flops


def test_the_command_says_when_the_limit_cannot_be_kept(tmp_path):
    training_step(8, 64).save(tmp_path / "in.mlir")
    command = [
        "run",
        tmp_path / "in.mlir",
        "--pipeline",
        "optimize",
        "--target",
        "cpu",
        "-o",
        tmp_path / "out.mlir",
    ]
    result = cli(*command, "--memory", "1K")
    assert result.status == 1 and "more than --memory" in result.err and not (tmp_path / "out.mlir").exists()
    assert "neither 'least' nor a size" in cli(*command, "--memory", "lots").err
