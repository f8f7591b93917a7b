"""The examples that need torch."""

import runpy
import sys

import pytest

import hlopass
from support import BLOCK, EXAMPLES, ROOT


@pytest.fixture(autouse=True)
def as_in_a_new_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


@pytest.mark.transformers
def test_the_tutorial_exports_and_optimizes_without_libtpu():
    page = (ROOT / "docs/tutorial.md").read_text()
    [(_, _, code)] = BLOCK.findall(page)
    exec(code.partition("estimate = ")[0], names := {})
    assert len(names["optimized"].find("stablehlo.while")) == 2
    assert names["optimized"].find(target="tpu_custom_call")
    assert hlopass.compile(hlopass.run(names["module"], "optimize", target="cpu")).report.num_devices == 8


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("torch.md", marks=pytest.mark.transformers),
        pytest.param("shardings.md", marks=pytest.mark.torch_xla),
    ],
)
def test_a_page_runs(page):
    assert len(names_after(page)) > 3


@pytest.mark.libtpu
@pytest.mark.torch_xla
def test_the_flash_attention_example_compiles(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["flash_attention.py", "out.hlox"])
    runpy.run_path(str(EXAMPLES / "flash_attention.py"), run_name="__main__")
    executable = hlopass.load_executable("out.hlox")
    assert executable.report.device_kind == "TPU v5 lite"
    assert len(executable.module.find("stablehlo.custom_call", target="tpu_custom_call")) == 1
