"""What `estimate` says of a program's memory, with each compiler that is installed."""

import json
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.compiling import Program, job_for
from hlopass.estimating._estimate import Explanation, ledger_for
from hlopass.sharding import Mesh, Sharding, set_shardings
from hlopass.targets import CHIPS
from support import cli, exported

MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
MIB = 1 << 20
GPU, TPU = pytest.param("l4:4", marks=pytest.mark.cuda), pytest.param("v5e:2x2", marks=pytest.mark.libtpu)


def array(shape, *spec, dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, P(*spec)) if spec else None)


def attention(scope):
    def attend(x, weight):
        with jax.named_scope(scope):
            q = jax.lax.with_sharding_constraint(x @ weight, NamedSharding(MESH, P()))
            scores = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, q))
            scores = jax.lax.optimization_barrier(
                jax.lax.with_sharding_constraint(scores, NamedSharding(MESH, P()))
            )
            return scores @ q

    return exported(attend, array((8, 32768, 128), "data", dtype="f4"), array((128, 128), dtype="f4"))


@pytest.mark.parametrize("target", ["cpu", GPU, TPU])
def test_a_program_that_does_not_fit_is_explained(target, tmp_path):
    attention("layers.0").save(tmp_path / "in.mlirbc")
    command = ["estimate", tmp_path / "in.mlirbc", "--target", target, "--memory", "16G"]
    outcome = cli(*command, "--json", "--html", tmp_path / "out.html")
    found = json.loads(outcome.out)
    assert (outcome.status, found["fits"], found["capacity_bytes"]) == (1, False, 16 << 30)
    assert [finding["kind"] for finding in found["findings"]] == [
        "replicated activations",
        "attention scores",
    ]
    assert (found["buffers"][0]["bytes"], found["buffers"][0]["category"]) == (32 << 30, "activations")
    assert "layers.0" in found["buffers"][0]["scope"]
    assert "raise-attention" in (tmp_path / "out.html").read_text()
    assert "remedy: run the pass shard-activations" in cli(*command).out
    assert cli(*command[:-1], "1T").status == 0


@pytest.mark.parametrize("target", [GPU, TPU])
def test_a_cached_estimate_has_the_names_of_the_module_at_hand(target, empty_cache):
    first, renamed = (hlopass.estimate(attention(scope), target) for scope in ("layers.0", "<blocks>.7"))
    assert (first.cache, renamed.cache, renamed.peak_bytes) == ("miss", "hit", first.peak_bytes)
    assert "<blocks>.*" in next(iter(renamed.by_module))
    with pytest.raises(
        hlopass.DoesNotFitError, match=r"32\.00 GiB  f32\[8,32768,32768\] activations"
    ) as refusal:
        hlopass.compile(attention("layers.0"), target)
    assert refusal.value.estimate.peak_bytes == first.peak_bytes
    [entry] = empty_cache.glob("*.profile")
    entry.write_bytes(entry.read_bytes()[:40])
    assert hlopass.estimate(attention("layers.0"), target).cache == "miss"


NARROWING = """
    func.func @main(%x: tensor<129x129x129xf32> {jax.buffer_donor = true}) -> tensor<129x129x129xbf16> {
      %y = stablehlo.convert %x : (tensor<129x129x129xf32>) -> tensor<129x129x129xbf16>
      return %y : tensor<129x129x129xbf16>
    }"""


@pytest.mark.parametrize("target", ["cpu", GPU, TPU])
def test_an_unused_donation_is_found_and_so_is_a_tpus_padding(target):
    kinds = {finding.kind for finding in hlopass.estimate(hlopass.parse(NARROWING), target).findings}
    assert kinds == ({"unused donation", "padding"} if target.startswith("v") else {"unused donation"})


def test_padding_is_what_a_buffer_has_beyond_its_elements():
    target = hlopass.Target("cpu")
    program = Program(hlopass.parse(NARROWING), target)
    ledger, _ = ledger_for(program, job_for(program), cache=False, verbose=False)
    padded = [replace(resident, bytes=resident.bytes + MIB) for resident in ledger.device.residents]
    ledger = replace(ledger, device=replace(ledger.device, residents=tuple(padded)))
    findings = Explanation(ledger, program, target, CHIPS["v5e"]).estimate("off").findings
    assert {finding.kind: finding.bytes for finding in findings}["padding"] == len(padded) * MIB


@pytest.mark.cuda
def test_an_all_gather_before_a_kernel_is_found_on_a_gpu():
    q = array((4, 1024, 8, 128), dtype=jnp.bfloat16)
    module = hlopass.jax.export(lambda q: jax.nn.dot_product_attention(q, q, q), (q,), platform="cuda")
    module = hlopass.run(hlopass.run(module, "raise-attention", target="l4:1"), mesh={"data": 4})
    set_shardings(module.main.inputs[0], [Sharding.from_spec(Mesh({"data": 4}), ["data", None, None, None])])
    findings = {finding.kind: finding.bytes for finding in hlopass.estimate(module, "l4:4").findings}
    assert findings["all-gather before a kernel"] >= 2 * q.size


OFFLOADED = """
    !T = tensor<4096x4096xf32>
    func.func @main(%x: !T, %m: !T {mhlo.memory_kind = "pinned_host", tf.aliasing_output = 0 : i32})
        -> (!T {mhlo.memory_kind = "pinned_host"}) {
      %fetched = stablehlo.custom_call @annotate_device_placement(%m)
        {has_side_effect = true, mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (!T) -> !T
      %sum = stablehlo.add %fetched, %x : !T
      %stored = stablehlo.custom_call @annotate_device_placement(%sum)
        {has_side_effect = true, mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (!T) -> !T
      return %stored : !T
    }"""


@pytest.mark.parametrize("target", [GPU, TPU])
def test_the_hosts_memory_is_counted_apart_and_its_link_is_priced(target):
    found, chip = hlopass.estimate(hlopass.parse(OFFLOADED), target), hlopass.Target(target).chip
    one_way = 64 * MIB / (chip.host.bandwidth * chip.efficiency.host)
    assert (found.fits, found.host_bytes, found.time.transfer_bytes) == (True, 64 * MIB, 128 * MIB)
    assert [buffer.name for buffer in found.host_buffers] == ["arg 1"]
    assert found.time.transfer_seconds == pytest.approx(one_way, rel=0.01)
    assert found.step_seconds == pytest.approx(2 * one_way + found.time.memory_seconds, rel=0.05)


@pytest.mark.cuda
def test_a_step_that_the_host_cannot_hold_is_told_so(tmp_path):
    (tmp_path / "in.mlir").write_text(OFFLOADED)
    outcome = cli("estimate", tmp_path / "in.mlir", "--target", "l4:2", "--host-memory", "100M")
    assert outcome.status == 1
    assert "the host cannot hold 64.00 MiB for each, as it has 50.00 MiB" in outcome.out
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.91" in outcome.out


@pytest.mark.cuda
def test_cudnns_workspace_is_taken_off_the_capacity():
    def loss(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype("f4").sum()

    q = array((4, 4096, 8, 128), dtype=jnp.bfloat16)
    module = hlopass.jax.export(jax.grad(loss, (0, 1, 2)), (q, q, q), platform="cuda")
    found = hlopass.estimate(hlopass.run(module, "optimize", target="h100:1"), "h100:1")
    assert 0 < found.workspace_bytes <= 4 * q.size
    assert found.capacity_bytes + found.workspace_bytes == hlopass.targets.memory_of(hlopass.Target("h100:1"))


@pytest.mark.parametrize("size", ["least", "0", "-4G"])
def test_a_memory_must_be_a_size(size):
    with pytest.raises(hlopass.HlopassError, match=r"is not a size|more than 0"):
        hlopass.estimate(hlopass.parse(NARROWING), "cpu", memory=size)


def test_the_page_names_every_tile_and_shortens_each_location(tmp_path):
    attention("layers.0/mix").save(tmp_path / "in.mlirbc")
    cli("estimate", tmp_path / "in.mlirbc", "--target", "cpu", "--html", tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert "<span>layers mix <b>" in page and "<span> <b>" not in page
    assert re.search(r'title="/\S+/test_findings.py:\d+:\d+">test_findings.py:', page)
