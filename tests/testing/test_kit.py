"""The test kit, used from another project."""

import subprocess
import sys

import numpy as np
import pytest

from hlopass import parse
from hlopass.testing import assert_golden, assert_same_results
from support import unary

COSINE = unary("%y = stablehlo.cosine %x : T")


def run_in(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_golden_fixture_writes_with_the_flag_and_compares_without(tmp_path, monkeypatch):
    monkeypatch.delenv("HLOPASS_UPDATE_GOLDENS", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Others only slow the start.
    (tmp_path / "test_mine.py").write_text(
        f"def test_it(golden):\n    golden({unary()!r})\n    golden({COSINE!r}, 'second')\n"
    )
    pytest_command = ("-m", "pytest", "-p", "hlopass")
    assert run_in(tmp_path, *pytest_command, "--update-goldens")[0] == 0
    goldens = tmp_path / "goldens" / "test_mine"
    assert sorted(path.name for path in goldens.iterdir()) == ["test_it.mlir", "test_it.second.mlir"]

    (goldens / "test_it.second.mlir").write_text(unary())
    status, output = run_in(tmp_path, *pytest_command)
    assert status == 1
    assert "-    %0 = stablehlo.sine" in output
    assert "+    %0 = stablehlo.cosine" in output


def test_a_golden_holds_however_it_is_spaced_and_is_then_not_rewritten(tmp_path):
    path = tmp_path / "golden.mlir"
    path.write_text(spelled := f"{unary()}// -----\n{COSINE}".replace(" : ", "   :"))
    for update in (False, True):
        assert_golden(f"{parse(unary())}// -----\n{parse(COSINE)}", path, update=update)
    assert path.read_text() == spelled


def test_a_missing_golden_fails(tmp_path):
    with pytest.raises(AssertionError, match="there is no golden file"):
        assert_golden(parse(unary()), tmp_path / "golden.mlir", update=False)


def test_same_results():
    absolute, negated = (parse(unary(f"%y = stablehlo.{name} %x : T")) for name in ("abs", "negate"))
    assert_same_results(absolute, negated, [-np.arange(1, 9, dtype=np.float32)])
    with pytest.raises(AssertionError, match="compute different results"):
        assert_same_results(absolute, negated)


def test_results_that_are_all_nan_prove_nothing():
    module = parse(unary("%y = stablehlo.constant dense<0x7FC00000> : T"))
    with pytest.raises(AssertionError, match="says nothing"):
        assert_same_results(module, module)


def test_a_lit_suite_in_two_lines(tmp_path, monkeypatch):
    monkeypatch.delenv("HLOPASS_UPDATE_GOLDENS", raising=False)
    suite = tmp_path / "my suite"
    (suite / "Inputs").mkdir(parents=True)
    (suite / "Inputs" / "not-a-test.mlir").touch()
    (suite / "lit.cfg.py").write_text(
        "from hlopass.testing import configure_lit\nconfigure_lit(config, __file__)\n"
    )
    (suite / "good.mlir").write_text(f'// RUN: FileCheck "%s" < "%s"\n// CHECK: {{{{^}}}}return\n{unary()}')
    (suite / "stale.mlir").write_text(f'// RUN: %golden < "%s"\n{unary()}')
    (suite / "stale.mlir.golden").write_text(COSINE)
    status, output = run_in(suite, "-c", "from lit.main import main; main()", "-v", "-j1", ".")
    assert status == 1
    assert "Total Discovered Tests: 2" in output
    assert "Passed: 1" in output
    assert "-    %0 = stablehlo.cosine" in output
