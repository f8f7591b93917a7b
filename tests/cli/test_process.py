"""What only a whole process shows."""

import os
import signal
import subprocess

import pytest

from support import HLOPASS, cli, process, run_python, unary


def plugin(body):
    return f"""
import ctypes, os, sys, time
import hlopass

class Misbehave(hlopass.Pass):
    def apply(self, module, context):
        {body}
"""


def test_help_imports_nothing_heavy():
    run_python(
        """
        import sys
        from hlopass.cli._app import app, exit_status_of
        assert all(exit_status_of([*command, "--help"]) == 0 for command in [[], *zip(app.commands)])
        assert not {"jax", "jaxlib", "numpy", "torch"} & sys.modules.keys()
        """
    )


def test_passes_and_hashing_import_neither_jax_nor_torch(write):
    run_python(
        f"""
        import sys
        from hlopass.cli._app import exit_status_of
        assert exit_status_of(["run", "--pipeline", "bridge-rolled", {write("in.mlir", unary())!r}]) == 0
        assert exit_status_of(["hash", "in.mlir"]) == 0
        assert not {{"jax", "torch"}} & sys.modules.keys()
        """
    )


def test_a_native_abort_is_a_message(write, folder):
    write("p.py", plugin("os.write(2, b'F0101 file.cc:1] Check failed: x\\n'); os.abort()"))
    status, _, err = process(
        "run", write("in.mlir", unary()), "--plugin", "p.py", "--passes", "misbehave", "-o", "out"
    )
    assert (status, sorted(os.listdir(folder))) == (2, ["in.mlir", "p.py"])
    assert err.endswith("native code crashed with SIGABRT\n  Check failed: x\n")


def test_running_out_of_memory_says_so(write, monkeypatch):
    monkeypatch.setattr("hlopass.formats.load", lambda path: bytearray(1 << 62))
    assert cli("hash", write("in.mlir", unary())) == (2, "", "error: out of memory\n")


def test_native_logs_show_only_when_verbose(write):
    write("p.py", plugin("os.write(2, b'noise')"))
    arguments = ["run", write("in.mlir", unary()), "--plugin", "p.py", "--passes", "misbehave"]
    assert [process(*arguments, *flags).err for flags in ([], ["--verbose"])] == ["", "noise"]


@pytest.mark.parametrize(
    "wait", ["time.sleep(60)", "[ctypes.CDLL(None).system(b'exec sleep 4')] * 0"], ids=["python", "native"]
)
def test_ctrl_c_is_clear_and_leaves_no_file(write, folder, wait):
    write("p.py", plugin(f"print('ready', file=sys.stderr); {wait}; time.sleep(60)"))
    command = [
        *HLOPASS,
        "run",
        write("in.mlir", unary()),
        "--plugin",
        "p.py",
        "--passes",
        "misbehave",
        "-o",
        "out",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
        assert running.stderr.readline() == "ready\n"
        running.send_signal(signal.SIGINT)
        assert (running.wait(30), running.stderr.readline()) == (130, "hlopass: interrupted\n")
    assert sorted(os.listdir(folder)) == ["in.mlir", "p.py"]


def test_a_closed_pipe_is_quiet_and_no_success(write):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HLOPASS, "run", write("in.mlir", unary())], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (2, b"")


def shell(line):
    return subprocess.run(
        ["bash", "-c", line.replace("hlopass", " ".join(HLOPASS))], capture_output=True, text=True
    )


def test_a_closed_stdout_is_an_error_and_a_closed_stderr_is_not(write, folder):
    write("in.mlir", unary())
    assert shell("hlopass hash in.mlir >&-").returncode == 2
    assert shell("hlopass run in.mlir --timing -o out.mlir 2>&- <&-").returncode == 0
    assert "sine" in (folder / "out.mlir").read_text()


def test_a_pass_that_exits_is_no_success(write):
    done = process(
        "run",
        write("in.mlir", unary()),
        "--plugin",
        write("p.py", plugin("sys.exit(0)")),
        "--passes",
        "misbehave",
    )
    assert (done.status, done.out) == (2, "")


def test_a_killed_batch_leaves_no_process(write):
    inputs = write("a.mlir", unary()), write("b.mlir", unary("%y = stablehlo.tanh %x : T"))
    waits = write("p.py", plugin("print('started', flush=True); time.sleep(60)"))
    command = [*HLOPASS, "run", *inputs, "-o", "out", "--plugin", waits, "--passes", "misbehave"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as batch:
        assert b"started" in batch.stderr.readline()
        batch.kill()
        batch.communicate(timeout=20)  # It returns once no process holds the pipe.
