"""The real TPU compiler, with no TPU."""

import json

import jax
import numpy as np
import pytest

import hlopass
from support import EXAMPLES, cli, run_python, unary

pytestmark = pytest.mark.libtpu
SUM = """%z = stablehlo.constant dense<0.0> : tensor<f32>
    %s = stablehlo.reduce(%x init: %z) applies stablehlo.add across dimensions = [0] : (T, tensor<f32>) -> tensor<128xf32>
    %y = stablehlo.broadcast_in_dim %s, dims = [1] : (tensor<128xf32>) -> T"""


def summed(devices):
    return unary(SUM, "tensor<64x128xf32>", f'mhlo.sharding = "{{devices=[{devices},1]<=[{devices}]}}"')


def test_the_main_job_and_then_a_hit_without_jax(empty_cache, tmp_path):
    bridged, saved = tmp_path / "out.mlir", tmp_path / "out.hlox"
    status, _, report = cli(
        *("run", "--pipeline", "bridge", EXAMPLES / "rmsnorm.mlir", "--mesh", "data=2,model=4"),
        *("--bind", f"jax.rmsnorm={EXAMPLES}/kernels.py:rmsnorm", "--target", "v5e:2x4", "-o", bridged),
    )
    assert status == 0, report
    assert all(
        part in report for part in ("8 x TPU v5 lite", "memory per device", "of 15.7", "[data, model]")
    )
    again = run_python(
        f"""
        import sys
        from hlopass.cli._app import exit_status_of
        assert exit_status_of(["compile", {str(bridged)!r}, "--target", "v5litepod-8", "--json", "-o", {str(saved)!r}]) == 0
        assert not {{"jax", "libtpu", "torch"}} & sys.modules.keys()
        """
    )
    fields = json.loads(again)
    assert (fields["cache"], fields["target"], fields["num_devices"]) == ("hit", "v5e:2x4", 8)
    assert fields["hash"] == hlopass.canonical_hash(hlopass.load(bridged))
    assert fields["flops"] > 2 * 32 * 512 * 256
    assert fields["device_assignment"] != sorted(fields["device_assignment"]) == list(range(8))
    with pytest.raises(
        hlopass.HlopassError, match="cannot run an executable for v5e:2x4: no TPU is attached"
    ):
        hlopass.load_executable(saved)(*[np.zeros(1)] * 3)


def test_two_slices_and_their_collectives():
    report = hlopass.compile(hlopass.parse(summed(8)), "v6e:2x2", slices=2).report
    assert (report.slices, report.device_kind, len(set(report.device_assignment))) == (2, "TPU v6 lite", 8)
    assert "all-reduce" in [each.kind for each in report.collectives]


def test_several_targets_are_compared(tmp_path):
    (tmp_path / "in.mlir").write_text(summed(4))
    status, table, _ = cli("compile", tmp_path / "in.mlir", "--target", "v4-8", "--target", "v5p:2x2x1")
    rows = {line[:21].strip(): line[21:].split("  ") for line in table.splitlines()}
    cells = {label: [cell.strip() for cell in row if cell.strip()] for label, row in rows.items()}
    assert (status, cells["devices"]) == (0, ["4 x TPU v4", "4 x TPU v5"])
    assert cells["all-reduce"] == ["1, 512 B"] * 2


@pytest.mark.parametrize(("rows", "size"), [(65536, "10.00 GiB"), (131072, "arguments alone need 20.00 GiB")])
def test_too_big_exits_1_and_lists_buffers(tmp_path, rows, size):
    (tmp_path / "in.mlir").write_text(
        unary(type=f"tensor<{rows}x40960xf32>", attributes='hlopass.name = "table"')
    )
    status, out, err = cli(
        "compile", tmp_path / "in.mlir", "--target", "v5e:1x1", "--json", "-o", tmp_path / "out.hlox"
    )
    assert (status, json.loads(out)["fits"], json.loads(out)["device_kind"]) == (1, False, "TPU v5 lite")
    assert all(part in err for part in ("does not fit on v5e:1x1", size, "arg 0 (table)"))
    assert not (tmp_path / "out.hlox").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            unary("%y = stablehlo.custom_call @jax.rope(%x) : (T) -> T"),
            r"(?s):3:\d+: .*custom call @jax.rope.*--bind jax.rope=",
        ),
        (
            unary("%y = stablehlo.custom_call @lapack_spotrf_ffi(%x) : (T) -> T"),
            "@lapack_spotrf_ffi is CPU-only",
        ),
        (summed(8), "is for 8 devices, but v5e:2x2 has 4"),
    ],
    ids=["unbound site", "LAPACK", "too few devices"],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(hlopass.HlopassError, match=message):
        hlopass.compile(hlopass.parse(text), "v5e:2x2")


def test_a_pallas_kernel_from_the_future():
    import base64

    from jax.experimental import pallas

    from hlopass.compat.mlir import new_mosaic_context

    def copy(source, destination):
        destination[...] = source[...]

    x = jax.ShapeDtypeStruct((8, 128), np.float32)
    module = hlopass.jax.export(lambda x: pallas.pallas_call(copy, out_shape=x)(x), [x])
    [call] = module.find("stablehlo.custom_call")
    config, ir = json.loads(call.attributes["backend_config"]), hlopass.dialects.ir
    with new_mosaic_context():
        kernel = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
        kernel.operation.attributes["stable_mosaic.version"] = ir.Attribute.parse("9999")
        config["custom_call_config"]["body"] = base64.b64encode(str(kernel).encode()).decode()
    call.attributes["backend_config"] = json.dumps(config)
    with pytest.raises(hlopass.HlopassError, match="too new for the installed libtpu"):
        hlopass.compile(module, "v5e:2x2")
