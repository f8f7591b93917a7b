"""`hlopass plan` with the real compilers, on steps that are large only in their shapes."""

import json
import math
import re

import jax
import jax.numpy as jnp
import pytest

import hlopass
from hlopass.planning import Plan, Search
from hlopass.render import plan_text
from support import automatic_mesh, cli, unary

MESH = automatic_mesh(data=2, model=2)


def training_step(
    width, rows=4096, dtype="bfloat16", *, is_sharded=True, batch=2, layers=4, layer=lambda x: x
):
    def loss(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(layer(x) @ up) @ down
        return x.sum()

    def step(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

    def array(shape, *spec):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.NamedSharding(MESH, jax.P(*spec)) if is_sharded else None
        )

    pair = (array((width, 2 * width), "data", "model"), array((2 * width, width), "model", "data"))
    return hlopass.jax.export(step, ([pair] * layers, array((batch, rows, width), "data")), donate=0)


def search(module, *targets):
    return Search(module, list(map(hlopass.Target.parse, targets)))


def test_arithmetic_rules_out_meshes():
    found = search(training_step(1 << 16), "v5e:2x2", "v5e:4x4", "v6e:4x4")
    assert {(layout.target.name, *layout.sizes.values()) for layout in found.layouts} == {
        (name, *sizes) for name in ("v5e:4x4", "v6e:4x4") for sizes in ((2, 8), (1, 16))
    }
    reasons = {(each.target, *each.mesh.values()): each.reason for each in found.ruled_out}
    assert reasons["v5e:2x2", 2, 2] == "the arguments alone take 32.50 GiB on each chip"
    assert reasons["v6e:4x4", 4, 4] == "4 devices cannot share a dimension of 2 equally"


def test_a_resized_module_computes_the_same():
    module = training_step(8, rows=2, dtype="float32")
    resized = hlopass.run(module, "resize-mesh{sizes=model=4}")
    assert hlopass.compile(resized, cache=False).report.num_devices == 8
    assert hlopass.check(module, resized)


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("v5e:2x2", marks=pytest.mark.libtpu),
        pytest.param("h100:4", marks=pytest.mark.cuda),
        "cpu",
    ],
)
def test_each_row_is_the_estimate_of_its_pipeline(target):
    module = training_step(1024, rows=8192, layers=12)
    found = search(module, target)
    best, other = Plan.of(found.judge(found.layouts[0])).candidates
    assert "memory=least" in other.pipeline
    assert best.step_seconds < other.step_seconds and other.peak_bytes < best.peak_bytes
    estimate = hlopass.estimate(hlopass.run(module, best.pipeline), best.target)
    assert (estimate.cache, estimate.peak_bytes, estimate.step_seconds) == (
        "off" if target == "cpu" else "hit",
        best.peak_bytes,
        best.step_seconds,
    )


@pytest.mark.cuda
def test_a_limit_beyond_the_chip_does_not_count_as_room(tmp_path):
    path = tmp_path / "in.mlir"
    path.write_text(unary(type="tensor<4x32768x32768xf32>"))
    beyond, usual = (cli("plan", path, "--target", "l4:1", *flags) for flags in (["--memory", "1T"], []))
    shortfall = re.search(r"needs [\d.]+ GiB more on each chip", usual.out)[0]
    assert beyond.status == 1 and shortfall in beyond.out


def test_a_step_that_only_the_host_cannot_hold_lacks_nothing_on_the_chip():
    figures = {"peak_bytes": 1 << 30, "capacity_bytes": 2 << 30, "step_seconds": 1.0, "known_seconds": 1.0}
    candidate = hlopass.Candidate(
        "l4:1",
        {},
        "optimize",
        False,
        mfu=0.5,
        bound="compute",
        largest=("weights", 1),
        findings=(),
        **figures,
    )
    assert "l4:1 with none needs more than its host has" in plan_text("in.mlir", Plan([candidate], []))


@pytest.mark.libtpu
def test_when_nothing_fits_it_names_the_nearest(tmp_path):
    training_step(1 << 16).save(tmp_path / "in.mlir")
    command = ["plan", tmp_path / "in.mlir", "--target", "v5e:1x1", "--target", "v5e:2x2"]
    text, data = cli(*command), cli(*command, "--json")
    [nearest] = json.loads(data.out)["candidates"]
    assert (text.status, data.status, nearest["fits"], nearest["target"]) == (1, 1, False, "v5e:2x2")
    assert "nothing fits; the nearest" in text.out
    assert "the arguments alone take" in text.out


def test_a_module_without_shardings_gets_a_varied_short_list():
    found = search(training_step(4096, rows=8192, is_sharded=False), "h100:8")
    assert len(found.layouts) <= 4
    assert all(
        math.prod(each.sizes.values()) == 8 and "micro-batch" not in str(each) for each in found.layouts
    )
    assert all(any(use in each.sizes for each in found.layouts) for use in ("sequence", "tensor"))


def test_micro_batches_come_in_where_the_activations_do_not_fit_unless_examples_interact():
    settings = {"width": 4096, "rows": 8192, "batch": 256, "is_sharded": False}
    [layout] = search(training_step(**settings), "h100:1").layouts
    assert re.fullmatch(r"one device, in \d+ micro-batches", layout.summary)
    found = search(training_step(**settings, layer=lambda x: x - x.mean(0)), "h100:1")
    assert [each.passes for each in found.layouts] == [()]
    assert "the examples interact" in found.ruled_out[0].reason


@pytest.mark.cuda
def test_the_compiler_agrees_that_micro_batches_fit():
    module = training_step(4096, rows=8192, batch=256, is_sharded=False)
    best = hlopass.plan(module, ["h100:1"]).candidates[0]
    assert best.fits and "micro-batch" in best.pipeline
    assert not hlopass.estimate(hlopass.run(module, "optimize", target="h100:1"), "h100:1").fits


@pytest.mark.cuda
def test_a_row_for_a_module_without_shardings_says_all_that_it_did():
    module = training_step(1024, rows=8192, is_sharded=False)
    found = search(module, "h100:2")
    [layout] = [each for each in found.layouts if each.sizes == {"tensor": 2}] or found.layouts[:1]
    best = Plan.of(found.judge(layout)).candidates[0]
    assert best.strategy.startswith("Run it with 2-way") and best.shardings
    assert hlopass.estimate(hlopass.run(module, best.pipeline), "h100:2").peak_bytes == best.peak_bytes


def test_the_page_plots_each_row_and_keeps_names_as_text(tmp_path):
    module = training_step(64, rows=64)
    module.main.inputs[0].name = "<script>"
    module.save(tmp_path / "in.mlir")
    done = cli(
        "plan",
        tmp_path / "in.mlir",
        "--target",
        "cpu",
        "--html",
        tmp_path / "plan.html",
        "--json",
        "--jobs",
        "1",
    )
    rows, page = json.loads(done.out)["candidates"], (tmp_path / "plan.html").read_text()
    assert rows[0]["shardings"]["weights[*][1]"] and "<script>" in rows[0]["shardings"]
    assert page.count("<circle") == len(rows) > 0
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page.replace("http-equiv", "")
