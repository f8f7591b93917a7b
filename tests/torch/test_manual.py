"""The examples that need torch."""

import runpy
import sys

import pytest
from torch_xla.distributed import spmd

import hlopass
from support import BLOCK, EXAMPLES, ROOT

pytestmark = pytest.mark.torch_xla


@pytest.fixture(autouse=True)
def as_in_a_new_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spmd.xla_sharding, "_GLOBAL_MESH", None)


def names_after(page):
    names = {"__name__": "page"}
    for _, _, code in BLOCK.findall((ROOT / "docs" / page).read_text()):
        exec(code, names)
    return names


@pytest.mark.libtpu
@pytest.mark.transformers
def test_the_tutorial_makes_a_rolled_executable_with_kernels():
    assert names_after("tutorial.md")["estimate"].fits
    executable = hlopass.load_executable("step.hlox")
    assert executable.report.device_kind == "TPU v5 lite"
    assert len(executable.module.find("stablehlo.while")) == 2
    assert executable.module.find(target="tpu_custom_call")


@pytest.mark.parametrize("page", ["torch.md", "shardings.md"])
def test_a_page_runs(page):
    assert len(names_after(page)) > 3


@pytest.mark.libtpu
def test_the_flash_attention_example_compiles(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["flash_attention.py", "out.hlox"])
    runpy.run_path(str(EXAMPLES / "flash_attention.py"), run_name="__main__")
    executable = hlopass.load_executable("out.hlox")
    assert executable.report.device_kind == "TPU v5 lite"
    assert len(executable.module.find("stablehlo.custom_call", target="tpu_custom_call")) == 1
