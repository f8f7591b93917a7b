import errno
import json
import os
import subprocess

import pytest

import hlopass
from support import HLOPASS, cli, unary

SHARDED = 'mhlo.sharding = "{devices=[8]<=[8]}"'


def state(text=None, **settings):
    return hlopass.compile(hlopass.parse(text or unary()), **settings).report.cache


def test_a_renamed_copy_hits_and_reports_its_own_names(empty_cache):
    reports = [
        hlopass.compile(
            hlopass.run(
                hlopass.parse(unary(attributes=f'hlopass.name = "{name}", {SHARDED}')), mesh={name: 8}
            )
        ).report
        for name in ("first", "second")
    ]
    assert [(each.cache, each.arguments[0].name, each.mesh) for each in reports] == [
        ("miss", "first", {"first": 8}),
        ("hit", "second", {"second": 8}),
    ]


def test_the_key_covers_what_changes_the_executable(empty_cache, monkeypatch):
    assert [state(), state(), state(cache=False)] == ["miss", "hit", "off"]
    assert state(options={"xla_cpu_enable_fast_math": True}) == "miss"
    assert state(unary("%y = stablehlo.cosine %x : T")) == "miss"
    gspmd = unary(attributes=SHARDED)
    assert [state(gspmd), state(hlopass.run(hlopass.parse(gspmd)).text())] == ["miss", "miss"]
    for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
        monkeypatch.setenv(name, " ")
        assert state() == "miss"
    monkeypatch.setattr("jaxlib.version.__version__", "99")
    assert state() == "miss"


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"float32", b"float16")]
)
def test_a_damaged_entry_costs_a_recompile(empty_cache, damage):
    state()
    [entry] = empty_cache.glob("*.hlox")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [state(), state()] == ["miss", "hit"]


def test_an_entry_under_another_name_is_not_believed(empty_cache):
    state()
    [sine] = empty_cache.glob("*.hlox")
    state(unary("%y = stablehlo.cosine %x : T"))
    [cosine] = set(empty_cache.glob("*.hlox")) - {sine}
    cosine.replace(sine)
    assert state() == "miss"


def test_a_folder_that_cannot_be_written_costs_a_recompile(empty_cache, caplog):
    empty_cache.parent.write_text("a file where the folder should be")
    assert [state(), state()] == ["miss", "miss"]
    assert "was not cached" in caplog.text


def test_a_full_disk_leaves_nothing_behind(empty_cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("zipfile.ZipFile.writestr", fail)
    assert state() == "miss"
    assert [path for path in empty_cache.iterdir() if path.suffix != ".lock"] == []


def test_the_least_recently_used_entry_is_evicted(empty_cache, monkeypatch):
    texts = [unary(f"%y = stablehlo.{name} %x : T") for name in ("negate", "abs", "floor")]
    for text in texts[:2]:
        state(text)
    for entry in empty_cache.glob("*.hlox"):
        os.utime(entry, (0, 0))
    state(texts[0])
    monkeypatch.setenv(
        "HLOPASS_CACHE_SIZE", str(sum(each.stat().st_size for each in empty_cache.iterdir()) * 5 // 4)
    )
    assert [state(texts[2]), state(texts[0]), state(texts[1])] == ["miss", "hit", "miss"]


def test_a_host_callback_is_neither_cached_nor_run(empty_cache):
    body = "%y = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x) {api_version = 4 : i32, backend_config = {index = 0 : ui64}} : (T) -> T"
    executable = hlopass.compile(hlopass.parse(unary(body)))
    assert executable.report.cache == "off"
    with pytest.raises(hlopass.HlopassError, match="calls back into the process"):
        executable(0.0)


def test_concurrent_processes_compile_once(empty_cache, tmp_path):
    (tmp_path / "in.mlir").write_text(unary())
    command = [*HLOPASS, "compile", tmp_path / "in.mlir", "--target", "cpu", "--json"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted(json.loads(each.communicate()[0])["cache"] for each in running) == ["hit", "hit", "miss"]


def test_info_and_clear(empty_cache):
    state()
    (empty_cache / "notes.txt").write_text("not ours")
    assert json.loads(cli("cache", "info", "--json").out)["entries"] == 1
    assert cli("cache", "clear").out == "deleted 1 entries\n"
    assert "entries: 0" in cli("cache", "info").out
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]
