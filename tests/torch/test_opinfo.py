"""A seeded sample of PyTorch's own samples of its operators. `tools/opinfo.py` runs them all."""

import json

import pytest

from support import ROOT, run_python

pytest.importorskip("expecttest", reason="PyTorch's samples need it")


def test_no_operator_is_wrong_and_most_are_compiled():
    """It runs in a process of its own, since importing the samples changes PyTorch's settings."""
    printed = run_python(
        f"""
        import json, runpy, torch
        verdicts = runpy.run_path({str(ROOT / "tools/opinfo.py")!r})["verdicts"]
        settings = [(torch.float32, False, 50), (torch.float32, True, 20), (torch.bfloat16, False, 20)]
        print(json.dumps([
            [name, *verdict]
            for dtype, gradients, count in settings
            for name, verdict in verdicts(dtype, gradients=gradients, samples=3, count=count)
        ]))
        """
    )
    verdicts = json.loads(printed.splitlines()[-1])
    assert [each for each in verdicts if each[1] in ("refused", "wrong")] == []
    assert sum(each[1] == "compiled" for each in verdicts) >= 0.75 * 90
