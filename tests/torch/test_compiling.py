"""The line that each compile logs, and the cache of the passes' results."""

import io
import logging
import time

import pytest
import torch
from torch.testing import assert_close

import hlopass
from hlopass.compiling import Cache
from hlopass.support import _process
from hlopass.torch import _compiling, _pass_cache, jit

X = torch.arange(6.0).reshape(2, 3)


def double(x):
    return x * 2


@pytest.fixture(autouse=True)
def capturing_compiles(caplog):
    logger = logging.getLogger("hlopass.compiles")
    logger.addHandler(caplog.handler)
    yield
    logger.removeHandler(caplog.handler)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOPASS_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def skips_passes(caplog):
    def call(function=double, **options):
        assert_close(jit(function, **options)(X), function(X))
        return ", passes" in caplog.messages[-1]

    return call


def reasons(caplog):
    return [line.split(": ", 2)[2] for line in caplog.messages if line.startswith("hlopass: compiled")]


def test_a_line_has_the_phases_and_comes_only_with_a_compile(caplog):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @jit(state=(model, optimizer))
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(X), step(X)
    (line,) = caplog.messages
    assert line.startswith("hlopass: compiled step (forward, backward, update) in ")
    assert line.endswith(" s: the first program")


def test_a_shape_that_keeps_changing_gets_its_remedy(caplog):
    jitted = jit(double)
    for length in (3, 4, 5):
        jitted(torch.ones(2, length))
    _, second, third = reasons(caplog)
    assert second == "'x' is float32[2, 4], and was float32[2, 3]"
    assert third.startswith("dimension 1 of 'x', float32[2, 5], keeps changing (3, 4, 5); ")
    assert "pad=True" in third


def test_other_inputs_numbers_and_ops_are_named(caplog):
    @jit
    def function(x, scale, y=None, bends=False):
        x = x * scale if y is None else x * scale + y
        if bends:
            x = x.tanh()
        return x.sin()

    function(X, 2.5), function(X, 3.5), function(X, 3.5, X + 1), function(X, 3.5, bends=True)
    _, number, tensor, ops = reasons(caplog)
    assert (number, tensor) == (
        "a Python number has changed, and is an input from now on",
        "it also takes 'y'",
    )
    assert ops.startswith(f"its ops differ from {__file__}:")


def test_a_terminal_shows_progress(monkeypatch):
    terminal, shown = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(), []
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(_process, "_write", shown.append)

    class _Slow(hlopass.Pass):
        def apply(self, module, context):
            deadline = time.monotonic() + 30
            while not shown and time.monotonic() < deadline:
                time.sleep(0.01)

    jit(double, pipeline=_Slow)(X)
    assert "hlopass: compiling double (forward)" in shown[0]
    assert shown[-1] == "\r\x1b[K"


def test_the_passes_run_once_for_equal_programs(skips_passes, monkeypatch):
    assert not skips_passes()
    monkeypatch.delattr(_pass_cache, "rewritten"), monkeypatch.delattr(_compiling, "rewritten")
    assert skips_passes()
    assert Cache().info().entries == 2
    Cache().clear()
    assert Cache().info().entries == 0


@pytest.mark.parametrize(
    "change",
    [
        {"function": lambda x: x * 2},
        {"pipeline": "bridge,simplify"},
        {"pipeline": "bridge{normalize-shardings.sharding=shardy}"},
        {"memory": "1G"},
        {"mesh": {"data": 2}, "shardings": {"x": ("data",)}},
    ],
)
def test_whatever_the_passes_read_is_in_the_key(skips_passes, change):
    assert [skips_passes(), skips_passes(**change), skips_passes(**change)] == [False, False, True]


def test_other_code_or_a_damaged_entry_runs_the_passes(skips_passes, monkeypatch):
    skips_passes()
    (entry,) = Cache().folder.glob("*.rewritten")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [skips_passes(), skips_passes()] == [False, True]
    monkeypatch.setattr(_pass_cache, "_digest_of_code", lambda: "another")
    assert not skips_passes()


def test_passes_that_are_watched_or_the_users_always_run(skips_passes, tmp_path):
    class _Own(hlopass.Pass):
        def apply(self, module, context):
            pass

    skips_passes()
    for options in (
        {"cache": False},
        {"verbose": True},
        {"dump_to": tmp_path},
        {"pipeline": ["bridge", _Own]},
    ):
        assert [skips_passes(**options), skips_passes(**options)] == [False, False]


def test_a_hit_repeats_what_the_passes_logged(skips_passes, caplog):
    caplog.set_level("INFO", "hlopass")
    said = []
    for is_hit in (False, True):
        caplog.clear()
        assert skips_passes(lambda x: (x * 1).T.T + 1, pipeline="optimize") == is_hit
        said.append(caplog.messages[:-1])
    assert said[0] == said[1] != []
