"""The manual's examples run, and its generated pages and links are current."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support import BLOCK, EXAMPLES, PAGES, ROOT


def examples_of(page):
    """Those that need torch run in tests/torch, which has imported it already."""
    return [(language, code) for language, torch, code in BLOCK.findall(page.read_text()) if not torch]


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    steps = [
        code if language == "python" else f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)"
        for language, code in examples_of(page)
    ]
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    (tmp_path / "page.py").write_text("\n".join(steps))
    environment = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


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
