"""GPUs as targets. XLA's GPU compiler needs no card."""

import importlib.util
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlopass
from support import automatic_mesh, cli

MESH = automatic_mesh(data=16)


def matmul(rows=1024, *, sharded=True):
    sharding = jax.NamedSharding(MESH, jax.P("data")) if sharded else None
    x = jax.ShapeDtypeStruct((rows, 256), "bfloat16", sharding=sharding)
    return hlopass.jax.export(lambda x: jnp.tanh(x.T @ x), (x,), platform="cuda")


@pytest.mark.parametrize(
    ("text", "slices", "message"),
    [
        ("h100:12", 1, "not a whole number of hosts"),
        ("h100:2x4", 1, "gives their number"),
        ("h100-8", 1, "gives their number"),
        ("h100:8", 2, "slices need a TPU topology"),
        ("h10:8", 1, "did you mean 'h100:8'"),
        ("h100:8000000", 1, "at most"),
    ],
)
def test_a_bad_number_of_gpus_is_refused(text, slices, message):
    with pytest.raises(hlopass.HlopassError, match=message):
        hlopass.Target.parse(text, slices)


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="the cuda extra is installed")
def test_a_missing_compiler_is_named_before_the_input_is_read():
    result = cli("estimate", "absent.mlir", "--target", "h100:8")
    assert result.status == 2 and "hlopass[cuda]" in result.err


@pytest.mark.cuda
def test_each_card_has_its_own_entry_in_the_cache_and_its_own_file(tmp_path, empty_cache):
    matmul().save(tmp_path / "in.mlir")

    def report(target):
        return json.loads(
            cli(
                "compile", tmp_path / "in.mlir", "--target", target, "--json", "-o", tmp_path / "out.hlox"
            ).out
        )

    reports = list(map(report, ["a100:16", "H200:16", "h200:16"]))
    assert [each["cache"] for each in reports] == ["miss", "miss", "hit"]
    assert [each["device_kind"][:11] for each in reports[:2]] == ["NVIDIA A100", "NVIDIA H200"]
    assert reports[0]["collectives"][0]["kind"] == "all-reduce"
    loaded = hlopass.load_executable(tmp_path / "out.hlox")
    assert (loaded.report.target, loaded.report.num_devices) == ("h200:16", 16)
    with pytest.raises(hlopass.HlopassError, match="GPU|16 devices"):
        loaded(np.zeros((1024, 256), jnp.bfloat16))


@pytest.mark.cuda
def test_the_advised_options_give_way_to_the_users(monkeypatch):
    module, threshold = matmul(sharded=False), "xla_gpu_all_gather_combine_threshold_bytes"
    advised = hlopass.compile(module, "h100:1").report.options
    assert (advised["optimization_level"], advised[threshold]) == ("O1", 1 << 30)
    monkeypatch.setenv("XLA_FLAGS", f"--{threshold}=1024")
    chosen = hlopass.compile(module, "h100:1", options={"optimization_level": "O0"}).report.options
    assert chosen["optimization_level"] == "O0" and threshold not in chosen


@pytest.mark.cuda
@pytest.mark.parametrize("uses_triton", [True, False])
def test_a_matmul_counts_as_a_fusion_and_as_a_call_to_cublas(uses_triton):
    found = hlopass.estimate(matmul(1 << 16), "h100:16", options={"xla_gpu_enable_triton_gemm": uses_triton})
    assert found.flops == 2 * (1 << 12) * 256 * 256
    assert [(each.kind, each.axes) for each in found.collectives] == [("all-reduce", ("data",))]


@pytest.mark.cuda
def test_a_program_that_is_too_large_for_the_card_is_explained():
    def step(x):
        return jnp.sort(x @ x.T)[:, 0]

    module = hlopass.jax.export(step, (jax.ShapeDtypeStruct((1 << 18, 128), "bfloat16"),), platform="cuda")
    with pytest.raises(hlopass.DoesNotFitError, match="does not fit on h100:1"):
        hlopass.compile(module, "h100:1")


@pytest.mark.cuda
def test_temporaries_count_in_whichever_memory_space_of_the_card():
    """From jax 0.12 on, those of a program with collectives have a space of their own."""
    rows = jax.NamedSharding(MESH, jax.P("data"))
    x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=rows)
    module = hlopass.jax.export(lambda x: jnp.tanh(x @ x) @ x, (x,), platform="cuda")
    memory = hlopass.compile(module, "h100:16").report.memory
    assert memory.temporaries >= 4 * 4096 * 4096
    assert hlopass.estimate(module, "h100:16").peak_bytes == pytest.approx(memory.total, rel=0.01)


@pytest.mark.cuda
def test_cudnns_attention_is_estimated_and_compiled_with_no_card(tmp_path):
    def loss(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32")
        weights = jax.nn.softmax(jnp.where(jnp.tri(512, dtype=bool), scores, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).astype("float32").var()

    operands = (jax.ShapeDtypeStruct((2, 512, 4, 64), "bfloat16"),) * 3
    exported = hlopass.jax.export(jax.grad(loss, (0, 1, 2)), operands, platform="cuda")
    module = hlopass.run(exported, "raise-attention", target="h100:1")
    assert "__cudnn$fmhaSoftmaxBackward" in module.text()
    assert hlopass.estimate(module, "h100:1").flops == 2 * (2 * 4) * (512 * 513 // 2) * (7 * 64)
    hlopass.compile(module, "h100:1").save(tmp_path / "out.hlox")
    assert b"stand_in" not in (tmp_path / "out.hlox").read_bytes()
    assert hlopass.load_executable(tmp_path / "out.hlox").module.text() == module.text()


@pytest.mark.gpu_hardware
def test_on_a_card_an_executable_from_elsewhere_runs_and_check_agrees():
    module, x = matmul(sharded=False), np.full((1024, 256), 1 / 32, jnp.bfloat16)
    np.testing.assert_allclose(
        np.asarray(hlopass.compile(module, "h100:1")(x)[0], "f4"), np.tanh(1), atol=0.01
    )
    assert hlopass.check(module, hlopass.run(module, "optimize", target="gpu"), target="gpu")
    assert hlopass.estimate(module, "gpu").flops == 2 * 1024 * 256 * 256
