import os
import socket
import subprocess

import numpy as np
import pytest

from support import EXAMPLES, HLOPASS, cli, process, unary

DOUBLE = "%y = stablehlo.add %x, %x : T"


def test_run_compile_and_exec_in_a_new_process():
    random = np.random.default_rng(0)
    x, gain, w = (random.standard_normal(shape, np.float32) for shape in ((64, 512), (512,), (512, 1024)))
    np.savez("in.npz", arg0=x, arg1=gain, arg2=w, other=[1])
    assert (
        cli(
            "run", "--pipeline", "bridge", EXAMPLES / "rmsnorm.mlir", "--target", "cpu", "-o", "out.hlox"
        ).status
        == 0
    )
    assert process(
        "exec", "out.hlox", "--inputs", "in.npz", "-o", "result", env={"JAX_NUM_CPU_DEVICES": "-1"}
    ) == (0, "", "")
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain @ w
    np.testing.assert_allclose(np.load("result")["out0"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("element", "stored"), [("bf16", np.float32), ("f8E5M2", np.float32), ("i4", np.int8)]
)
def test_narrow_types_are_stored_wider(write, element, stored):
    np.savez("in.npz", arg0=np.array([1, -3], stored))
    assert (
        cli(
            "exec",
            write("in.mlir", unary(DOUBLE, f"tensor<2x{element}>")),
            "--inputs",
            "in.npz",
            "-o",
            "out.npz",
        ).status
        == 0
    )
    np.testing.assert_array_equal(np.load("out.npz")["out0"], np.array([2, -6], stored), strict=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1]}, "has no arg0"),
        ({"arg0": np.int8([1, 2]), "arg1": [1]}, "has arg1"),
        ({"arg0": np.int8([1])}, "arg0 must be int4[2], stored as int8, not int8[1]"),
        ({"arg0": np.int8([1, 99])}, "values that int4 cannot hold"),
        ({"arg0": np.array([{}, {}])}, "cannot read the file as an .npz"),
    ],
)
def test_bad_inputs(write, arrays, message):
    np.savez("in.npz", **arrays)
    status, _, err = cli(
        "exec", write("in.mlir", unary(DOUBLE, "tensor<2xi4>")), "--inputs", "in.npz", "-o", "out.npz"
    )
    assert (status, err[:7], message in err, os.path.exists("out.npz")) == (2, "in.npz:", True, False)


def member(program, id, port, *flags):
    cluster = ["--coordinator", f"127.0.0.1:{port}", "--num-processes", "2", "--process-id", str(id)]
    command = [*HLOPASS, "exec", program, "--inputs", "in.npz", "-o", f"out{id}.npz", *cluster, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture
def program(write):
    np.savez("in.npz", arg0=np.arange(16, dtype=np.float32))
    body = "%y = stablehlo.reverse %x, dims = [0] : T"
    return write("in.mlir", unary(body, "tensor<16xf32>", 'mhlo.sharding = "{devices=[8]3,6,1,4,7,0,5,2}"'))


def test_two_processes_of_four_devices(program, port):
    members = [member(program, id, port, "--timeout", "60") for id in range(2)]
    for id, each in enumerate(members):
        assert each.wait() == 0, each.stderr.read()
        assert np.load(f"out{id}.npz")["out0"].tolist() == list(range(15, -1, -1))


def test_a_process_that_never_joins_is_a_time_out(program, port):
    alone = member(program, 0, port, "--timeout", "1")
    assert "timed out after 1 s: not all 2 processes joined" in alone.communicate()[1]
    assert (alone.returncode, os.path.exists("out0.npz")) == (2, False)


@pytest.mark.parametrize("keys", [("arr_0", "arr_1"), ("weights", "batch")])
def test_inputs_by_position_or_by_name(keys, write):
    text = """func.func @main(%x: tensor<f32> loc("weights"), %y: tensor<f32> loc("batch")) -> tensor<f32> {
      %z = stablehlo.subtract %x, %y : tensor<f32>
      return %z : tensor<f32>
    }"""
    np.savez("in.npz", **{keys[1]: np.float32(1), keys[0]: np.float32(5)})
    assert cli("exec", write("in.mlir", text), "--inputs", "in.npz", "-o", "out.npz").status == 0
    assert np.load("out.npz")["out0"] == 4
    np.savez("in.npz", other=np.float32(1))
    assert "its keys are other" in cli("exec", "in.mlir", "--inputs", "in.npz", "-o", "out.npz").err


@pytest.mark.parametrize("program", ["log.mlir", "log.hlox"])
def test_find_nans_names_the_line_and_writes_nothing(write, folder, program):
    write("log.mlir", unary('%y = stablehlo.log %x : T loc("head/log"("model.py":7:3))'))
    assert cli("compile", "log.mlir", "--target", "cpu", "-o", "log.hlox").status == 0
    np.savez("good.npz", arg0=np.ones(8, "f4"))
    np.savez("bad.npz", arg0=-np.ones(8, "f4"))
    status, _, errors = cli("exec", program, "--find-nans", "--inputs", "bad.npz", "-o", "out.npz")
    assert status == 2
    assert "model.py:7:3: error: 'stablehlo.log' makes the first NaN, in head, in the forward phase" in errors
    assert not os.path.exists("out.npz")
    assert cli("exec", program, "--find-nans", "--inputs", "good.npz", "-o", "out.npz").status == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"out0": [0] * 8}
