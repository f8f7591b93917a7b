"""`hlopass profile` on the CPU. It asserts where the time goes, and never how much there is."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from hlopass.estimating._traces import Interval, shared_out
from support import automatic_mesh, cli

MESH = automatic_mesh(data=4)


def step(w, x):
    with jax.named_scope("<heavy>"):
        y = jax.lax.fori_loop(0, 16, lambda _, y: y @ w, x)
    with jax.named_scope("light"):
        return w + jnp.tanh(y[0, 0])


def module(*spec):
    sharding = jax.NamedSharding(MESH, jax.P(*spec)) if spec else None
    arrays = (
        jax.ShapeDtypeStruct((256, 256), "f4"),
        jax.ShapeDtypeStruct((512, 256), "f4", sharding=sharding),
    )
    return hlopass.jax.export(step, arrays, donate=0, platform="cpu")


@pytest.mark.parametrize("spec", [(), ("data",)])
def test_the_time_goes_to_the_scope_and_the_line_that_spent_it(spec):
    found = hlopass.profile(module(*spec))
    heavy = next(each for each in found.timings if "<heavy>" in each.scope)
    assert heavy.measured > 0 and "test_profile.py" in heavy.location
    assert max(found.timings, key=lambda each: each.modelled).scope == heavy.scope
    assert found.estimate.flops == 16 * 2 * 512 * 256 * 256 // found.num_devices
    assert sum(found.by_module.values()) == pytest.approx(sum(found.by_line.values()))


def test_instructions_that_overlap_share_their_time():
    assert shared_out(
        [Interval("a", 0, 4), Interval("b", 2, 6), Interval("a", 9, 10), Interval("c", 7, 7)]
    ) == {
        "a": 4,
        "b": 3,
    }


def test_the_command_prints_json_and_writes_the_page(tmp_path):
    module().save(tmp_path / "in.mlirbc")
    np.savez(tmp_path / "in.npz", arg0=np.eye(256, dtype="f4"), arg1=np.ones((512, 256), "f4"))
    command = ["profile", tmp_path / "in.mlirbc", "--target", "cpu", "--inputs", tmp_path / "in.npz"]
    data = json.loads(cli(*command, "--json", "--html", tmp_path / "page.html").out)
    assert data["step_seconds"] > 0 and any("<heavy>" in scope for scope in data["by_module"])
    page = (tmp_path / "page.html").read_text()
    assert "&lt;heavy&gt;" in page and "<heavy>" not in page and "Memory over the step" in page
    text = cli(*command).out
    assert "modelled step" in text and "GFLOP/s" in text
    assert sum(timing["flops"] for timing in data["timings"]) >= 2 * 512 * 256 * 256


def test_hardware_that_is_not_attached_cannot_be_profiled():
    with pytest.raises(hlopass.HlopassError, match="a profile runs the module"):
        hlopass.profile(module(), "h100:1")


@pytest.mark.gpu_hardware
def test_on_a_card_the_time_goes_to_the_matmuls():
    assert "<heavy>" in next(iter(hlopass.profile(module(), "gpu").by_module))
