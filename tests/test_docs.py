"""The manual's examples run, and its generated pages and links are current."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest

import hlopass
from support import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)( torch)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    marks = [pytest.mark.torch_xla, pytest.mark.libtpu]
    yield from [pytest.param(page, False, id=page.stem)] if any(not torch for _, torch, _ in blocks) else ()
    yield from (
        [pytest.param(page, True, id=f"{page.stem}-torch", marks=marks)]
        if any(torch for _, torch, _ in blocks)
        else ()
    )


@pytest.mark.parametrize(("page", "with_torch"), [each for page in PAGES for each in runnable(page)])
def test_examples_run(page, with_torch, tmp_path):
    steps = [
        code if language == "python" else f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)"
        for language, torch, code in BLOCK.findall(page.read_text())
        if with_torch or not torch
    ]
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    (tmp_path / "page.py").write_text("\n".join(steps))
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.torch_xla
@pytest.mark.libtpu
def test_the_flash_attention_example_compiles(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "flash_attention.py", tmp_path / "out.hlox"], check=True)
    executable = hlopass.load_executable(tmp_path / "out.hlox")
    assert executable.report.device_kind == "TPU v5 lite"
    assert len(executable.module.find("stablehlo.custom_call", target="tpu_custom_call")) == 1


def test_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools/generate_docs.py"))["pages"]().items():
        assert path.read_text().split() == text.split(), "run tools/generate_docs.py"


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|py|mlir))", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
