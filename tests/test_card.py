"""`tools/bench.py card`, rehearsed on a CPU."""

import importlib
import json
import subprocess
import sys

import pytest

from support import ROOT


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("benchmarks.card")


@pytest.mark.transformers
def test_the_rehearsal_runs_each_kind_of_job_and_ends_with_the_race(tmp_path):
    command = [sys.executable, ROOT / "tools/bench.py", "card", "--rehearse", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert {each["section"] for each in results} == {"tests", "kernels", "race"}
    assert "blocks" in {each.get("kernel") for each in results}
    assert all(each["losses"][2] < each["losses"][0] for each in results if each["section"] == "race")
    contenders = [line.split(" | ")[0] for line in done.stdout.splitlines()[-5:]]
    assert contenders == ["| torch-eager", "| hlopass", "| torch-compile", "| jax", "| jax-scan"]


def test_a_crash_an_error_and_a_hang_each_cost_one_job(card, tmp_path):
    jobs = card.Jobs(tmp_path, is_rehearsal=True)

    def failure(code, seconds=60):
        return jobs.run("job", ["-c", code], until=jobs.elapsed + seconds).failure

    assert failure("import os; os.kill(os.getpid(), 9)") == "signal 9"
    assert failure("import absent") == "status 1: ModuleNotFoundError: No module named 'absent'"
    assert failure("import time; time.sleep(60)", 0.2) == "stopped after 0 s"
    assert failure("pass", -1) == "no time was left"
    assert failure("pass") is None


def test_without_pytest_it_says_so_and_does_not_fail(card, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pytest", None)
    assert card.main(tmp_path, is_rehearsal=True, only="tests") == 0
    assert "| all | not run, since pytest is not installed |" in capsys.readouterr().out
