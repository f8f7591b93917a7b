"""`optimize` spends the memory that it is given, on steps that are large only in their shapes."""

import logging
import re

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
    ties = [op for op in module.find("stablehlo.optimization_barrier") if len(op.operands) > 1]
    return bool(module.find("stablehlo.while")), bool(ties)


@pytest.mark.parametrize("target", ["h100:1", "gpu"])
def test_the_least_on_one_device_recomputes_without_a_loop(target):
    after = hlopass.run(training_step(), "optimize", target=target, memory="least")
    assert form(after) == (False, True)


def test_without_a_target_it_recomputes_and_rolls():
    assert form(hlopass.run(training_step(), "optimize")) == (True, True)


@pytest.mark.parametrize("target", ["h100:1", "cpu"])
def test_a_device_with_room_gets_no_loop_and_no_recomputing(target):
    assert form(hlopass.run(training_step(rows=256), "optimize", target=target)) == (False, False)


def test_a_tpu_with_room_keeps_its_loop_and_repeats_no_matmul():
    module = training_step()
    least, roomy = (
        hlopass.run(module, "optimize", target="v5p:2x2x1", memory=each) for each in ("least", None)
    )
    assert form(roomy) == (True, True)
    assert len(roomy.find("stablehlo.dot_general")) < len(least.find("stablehlo.dot_general"))


def test_a_sharded_step_is_rolled_once_memory_is_short():
    module = training_step(rows=1 << 12, mesh=(2, 4))
    forms = [form(hlopass.run(module, "optimize", target="h100:8", memory=size)) for size in ("least", None)]
    assert forms == [(True, True), (False, False)]


def remarks_of(caplog, *arguments, **settings):
    caplog.clear()
    with caplog.at_level(logging.INFO, "hlopass.passes"):
        return hlopass.run(*arguments, **settings), caplog.text


@pytest.mark.parametrize("mesh", [None, (2, 4)])
@pytest.mark.parametrize("settings", [{}, {"target": "cpu"}, {"target": "h100:8", "memory": "least"}])
def test_the_printed_passes_make_the_same_module(mesh, settings, caplog):
    module = training_step(8, 64, mesh, "float32")
    after, said = remarks_of(caplog, module, "optimize", **settings)
    passes = re.search("the passes were (.*)", said)[1]
    assert "choose-schedule" not in passes
    assert hlopass.run(module, passes).text() == after.text()
    assert hlopass.check(module, after)


def peak_of(module, memory):
    return hlopass.estimate(hlopass.run(module, "optimize", target="cpu", memory=memory), "cpu").peak_bytes


def test_a_schedule_that_the_compiler_finds_too_large_is_tightened(caplog, monkeypatch):
    module = training_step(64, 4096, dtype="float32")
    limit = (peak_of(module, "least") + peak_of(module, None)) // 2
    monkeypatch.setattr("hlopass.scheduling._footprint._USABLE_SHARE", 4)  # The model now promises too much.
    after, said = remarks_of(caplog, module, "optimize", target="cpu", memory=limit)
    assert said.count("the compiler needs") > 1
    assert hlopass.estimate(after, "cpu").peak_bytes <= limit
    assert hlopass.check(module, after)


def test_a_cpus_fast_forms_give_way_to_the_limit():
    def loss(kernel, images):
        return jnp.square(jax.lax.conv(images, kernel, (1, 1), "SAME")).sum()

    arrays = jnp.ones((2, 4, 7, 7), jnp.bfloat16), jnp.ones((2, 4, 32, 32), jnp.bfloat16)
    module = hlopass.jax.export(jax.grad(loss), arrays, platform="cpu")
    own, tuned = hlopass.estimate(module, "cpu").peak_bytes, peak_of(module, None)
    assert peak_of(module, "least") <= own < tuned / 2
    assert peak_of(module, tuned // 2) <= tuned // 2


def test_only_a_model_gets_a_cpus_fast_forms(monkeypatch):
    monkeypatch.setattr("hlopass.scheduling._planner.HAS_FAULTY_REDUCTIONS", False)
    nearest = hlopass.jax.export(lambda x: jnp.square(x[:, None] - x).sum(-1).argmin(1), [jnp.ones((64, 32))])
    modules = (hlopass.run(module, "optimize", target="cpu") for module in (nearest, training_step(8, 64)))
    assert [module.attributes.get("hlopass.tuned_for") for module in modules] == [None, "cpu"]


def test_recomputing_saves_memory_on_a_cpu_by_itself():
    module = hlopass.run(training_step(64, 4096, dtype="float32"), "inline")
    before, after = (
        hlopass.compile(one).report.memory for one in (module, hlopass.run(module, "rematerialize"))
    )
    assert after.temporaries < 0.6 * before.temporaries


def test_a_size_that_no_compiler_checks_gets_a_warning(caplog):
    hlopass.run(training_step(8, 64), "optimize", memory="1K")
    assert "no compiler has checked the limit on memory, because no target was given" in caplog.text


@pytest.mark.parametrize("pipeline", ["optimize", "bridge"])
def test_every_way_in_refuses_a_limit_that_cannot_be_kept(pipeline):
    with pytest.raises(hlopass.DoesNotFitError, match="more than --memory") as caught:
        hlopass.run(training_step(8, 64), pipeline, target="cpu", memory="1K")
    assert caught.value.estimate.peak_bytes > 1024
    with pytest.raises(hlopass.DoesNotFitError):
        hlopass.jax.jit(lambda x: x @ x, pipeline=pipeline, memory="1K")(jnp.ones((64, 64)))


def test_an_option_reaches_a_pass_of_the_schedule():
    module = training_step(rows=256)
    assert form(hlopass.run(module, "optimize{rematerialize.budget=1M}", target="cpu")) == (False, True)
    with pytest.raises(hlopass.HlopassError, match="did you mean 'rematerialize'"):
        hlopass.run(module, "optimize{rematerialise.budget=1M}")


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
    ("mesh", "target", "gibibytes"), [(None, "h100:1", (3, 8, 12)), ((2, 4), "h100:8", (0.7, 1, 4))]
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


@pytest.mark.cuda
def test_the_least_of_a_small_step_needs_no_more_than_all_the_memory_does():
    module = training_step(width=256, rows=8, dtype="float32")
    least, roomy = (
        hlopass.estimate(hlopass.run(module, "optimize", target="h100:1", memory=size), "h100:1").peak_bytes
        for size in ("least", None)
    )
    assert least <= roomy


def test_simulated_devices_meet_a_limit_that_only_the_roomiest_schedule_keeps():
    module = training_step(width=256, rows=8, mesh=(1, 2), dtype="float32")
    roomy, least = (
        hlopass.estimate(hlopass.run(module, "optimize", target="cpu", memory=size), "cpu").peak_bytes
        for size in (None, "least")
    )
    assert roomy < least
    assert form(hlopass.run(module, "optimize", target="cpu", memory=roomy)) == (False, False)
