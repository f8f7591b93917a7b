from importlib import metadata

import pytest

import hlopass
from hlopass.targets import Target
from support import cli, unary


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("cpu", "cpu"),
        ("V5E:2x4", "v5e:2x4"),
        ("7x:2x2x1", "tpu7x:2x2x1"),
        ("v5litepod-1", "v5e:1x1"),
        ("v5litepod-8", "v5e:2x4"),
        ("v6e-256", "v6e:16x16"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-32", "v5p:2x2x4"),
        ("v5p-256", "v5p:4x4x8"),
    ],
)
def test_names(text, name):
    assert Target.parse(text).name == name


@pytest.mark.parametrize(
    ("text", "slices", "message"),
    [
        ("v5:2x4", 1, "did you mean 'v5e:2x4'"),
        ("v5e:0x4", 1, "unknown target"),
        ("v5p:2x4", 1, "has 3 sides"),
        ("v5e:999999x999999", 1, "more than the 256 chips"),
        ("v5p-24", 1, "no default shape"),
        ("v5p-1", 1, "no default shape"),
        ("v5e:2x4", 0, "at least 1"),
        ("cpu", 2, "need a TPU topology"),
    ],
)
def test_refusals(text, slices, message):
    with pytest.raises(hlopass.HlopassError, match=message):
        Target.parse(text, slices)


@pytest.fixture
def without_libtpu(monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: installed(name.replace("libtpu", "no-libtpu")))


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize("command", ["run", "compile", "estimate", "plan", "inspect", "exec -o out.npz"])
def test_a_command_that_needs_libtpu_says_so_before_it_reads_its_input(command):
    status, _, err = cli(*command.split(), "absent.mlir", "--target", "v5e:2x2")
    assert status == 2
    assert "hlopass[tpu]" in err


@pytest.mark.usefixtures("without_libtpu")
def test_compile_says_how_to_install_libtpu():
    with pytest.raises(hlopass.HlopassError, match=r"hlopass\[tpu\]"):
        hlopass.compile(hlopass.parse(unary()), "v5e:2x2")
