import runpy

import torch

import hlopass
from hlopass.testing import assert_same_results
from support import EXAMPLES


def test_rms_norm_as_pytorch_writes_it():
    before = hlopass.torch.export(
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), (torch.ones(2, 4, 16),)
    )
    after = hlopass.run(before, runpy.run_path(str(EXAMPLES / "rms_norm.py"))["rms_norm"])
    assert len(after.main.find(target="example.rms_norm")) == 1
    assert_same_results(before, after)
