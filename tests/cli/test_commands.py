import json
import os
import sys

import numpy as np
import pytest

import hlopass
from support import EXAMPLES, cli, process, unary

COSINE = unary("%y = stablehlo.cosine %x : T")
COMMANDS = {
    "run": ["-o", "out"],
    "compile": ["--target", "cpu", "-o", "out"],
    "exec": ["-o", "out"],
    "check": ["good.mlir"],
    "hash": [],
    "dedupe": ["-o", "out"],
    "diff": ["good.mlir"],
    "inspect": ["--html", "out"],
}
BAD_INPUTS = {
    "empty": (b"", "is empty"),
    "cut": (unary()[:60], "cut short"),
    "cut zip": (b"PK\x03\x04abc", "not a whole .hlox"),
    "utf-16": (unary().encode("utf-16"), "UTF-16"),
    "sharding": (unary(attributes='mhlo.sharding = "{devices=[2]0,1,2}"'), "3 devices are listed"),
    "iota": (unary(attributes='mhlo.sharding = "{devices=[1000000000000]<=[1000000000000]}"'), "the limit"),
    "nesting": ("module {" * 20_000 + "}" * 20_000, "the limit"),
    "missing": (None, "No such file"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", BAD_INPUTS)
def test_bad_input_on_every_command(write, folder, command, kind):
    content, cause = BAD_INPUTS[kind]
    write("good.mlir", unary())
    if content is not None:
        write("bad.mlir", content)
    status, _, err = cli(command, "bad.mlir", *COMMANDS[command])
    assert (status, err[:8], (folder / "out").exists()) == (2, "bad.mlir", False)
    assert cause in err


def test_hash_prints_like_sha256sum_and_goes_past_a_bad_file(write):
    status, out, err = process(
        "hash", write("a.mlir", unary()), "absent", write("b c", "\ufeff" + unary().replace("\n", "\r\n"))
    )
    digest = hlopass.canonical_hash(hlopass.parse(unary()))
    assert (status, out, err[:7]) == (2, f"{digest}  a.mlir\n{digest}  b c\n", "absent:")


def test_diff(write):
    a, b = write("a.mlir", unary()), write("b.mlir", COSINE)
    assert cli("diff", a, a)[:2] == (0, "the modules are the same program\n")
    assert cli("diff", a, b)[:2] == (1, "op at a.mlir:3 and b.mlir:3: sine vs cosine\n")
    [found] = json.loads(cli("diff", a, b, "--json").out)["differences"]
    assert (found["a"], found["b"], found["location_b"]) == ("sine", "cosine", "b.mlir:3:6")


def test_dedupe_a_folder(write, folder):
    names = [
        write("dump/a.mlir", unary()),
        write("dump/deep/b.txt", unary().replace("%y", "%z")),
        write("dump/c.mlir", COSINE),
    ]
    names += [write("dump/notes.txt", "flags"), write("dump/cut.mlir", "module {")]
    status, out, err = process("dedupe", "dump", "-o", "dump/kept")
    assert (status, err[:13]) == (2, "dump/cut.mlir")
    assert "3 modules in 2 classes: keeping one of each saves 1 compiles" in out
    manifest = json.loads((folder / "dump/kept/manifest.json").read_text())
    assert [each["members"] for each in manifest["classes"]] == [names[:2], names[2:3]]
    assert (folder / "dump/kept" / manifest["classes"][1]["file"]).read_text() == COSINE
    assert (manifest["skipped"], list(manifest["unreadable"])) == (names[3:4], names[4:])
    assert all((folder / name).exists() for name in names)


def test_check_exit_statuses(write):
    sine, log = write("a.mlir", unary()), write("log.mlir", unary("%y = stablehlo.log %x : T"))
    np.savez("negative.npz", arg0=-np.ones(8, np.float32))
    assert cli("check", sine, sine)[:2] == (0, "result 0 float32[8]: ok, identical\n")
    assert cli("check", sine, write("b.mlir", COSINE)).status == 1
    status, out, err = cli("check", log, log, "--inputs", "negative.npz")
    assert (status, "all NaN" in out, "says nothing" in err) == (2, True, True)


def test_passes_lists_options_and_pipelines():
    assert all(
        part in cli("passes").out
        for part in ("splice", "{min-layers=...}: an integer, by default 3", "bridge-rolled")
    )
    assert "Before:" in cli("passes", "cleanup").out


def test_compile_many(write, folder):
    inputs = [write(f"{name}.mlir", unary(attributes=f'hlopass.name = "{name}"')) for name in "ab"] + [
        write("c.mlir", COSINE)
    ]
    status, out, err = process("compile", *inputs, "--target", "cpu", "--json", "--no-cache", "-o", "out")
    reports = [json.loads(line) for line in out.splitlines()]
    assert (status, err.splitlines()[-1]) == (0, "3 inputs, 2 distinct programs")  # Progress may come first.
    assert [each["arguments"][0]["name"] for each in reports] == ["a", "b", None]
    assert reports[0]["compile_seconds"] == reports[1]["compile_seconds"]
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["a.hlox", "b.hlox", "c.hlox"]


def test_inspect():
    out = cli("inspect", EXAMPLES / "rmsnorm.mlir").out
    expected = (
        "axis0=2,axis1=4 (inferred)",
        "[-, axis1]",
        "512x256",
        '{"eps": 1e-05}',
        "nested module",
        "1  stablehlo.dot_general",
    )
    assert [part for part in expected if part not in out] == []


def test_the_page_keeps_names_as_text(write, folder):
    name = "<script>alert(1)</script>"
    text = unary(
        attributes=f'hlopass.name = "{name}", mhlo.sharding = "{{devices=[2,2]3,1,0,2 last_tile_dim_replicate}}"',
        rest=f'func.func private @"{name}"()',
    )
    assert cli("inspect", write("in.mlir", text), "--html", "out.html", "--target", "cpu").status == 0
    page = (folder / "out.html").read_text()
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert all(
        part in page for part in ("&lt;script&gt;", ">1, 3</td>", ">0, 2</td>", "memory per device", "<svg")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize(
    "command",
    ["hash", "inspect --html page.html", "dedupe", "compile --target cpu -o out.hlox", "run --locations"],
)
def test_a_file_name_need_not_be_utf_8(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / os.fsdecode(b"caf\xe9.mlir")).write_text(unary())
    status, _, err = cli(*command.split(), path.name)
    assert status == 0, err


def test_inspect_names_the_axes_of_a_mesh_that_was_carried_through_hlo():
    sharding = '{xla.sdy.sharding = "#sdy.sharding<@mesh, [{\\22data\\22}]>"}'
    text = unary(attributes=f"mhlo.frontend_attributes = {sharding}").replace(
        "module {",
        'module attributes {mhlo.frontend_attributes = {xla.sdy.meshes = "{mesh = #sdy.mesh<[\\22data\\22=2]>}"}} {',
    )
    assert "data=2" in cli("inspect", "-", stdin=text.encode()).out
