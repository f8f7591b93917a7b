import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile

import hlopass
from hlopass.cli._app import app
from support import DATA, EXAMPLES, ROOT

PUBLIC = ["hlopass", *(f"hlopass.{name}" for name in hlopass._SUBPACKAGES if name != "torch")]


def described(name, member):
    """A line for the name, and one for each of its own public members, without annotations."""
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        yield f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
        return
    yield name
    if inspect.isclass(member):
        for key in dict.fromkeys([*vars(member).get("__annotations__", {}), *vars(member)]):
            if not key.startswith("_"):
                yield from described(f"{name}.{key}", getattr(member, key, None) if key.islower() else None)


def public_api(packages):
    modules = map(importlib.import_module, packages)
    return {
        line
        for module in modules
        for name in module.__all__
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    }


def test_the_public_api_is_the_pinned_one(request):
    """A line may be added to the file. One that changes or goes breaks somebody's program."""
    flags = {
        f"{name} {flag}"
        for name, command in app.commands.items()
        for each in command.params
        for flag in each.opts
        if flag[0] == "-"
    }
    has_torch = importlib.util.find_spec("torch") is not None
    found, pinned = flags | public_api(PUBLIC + ["hlopass.torch"] * has_torch), DATA / "public-api.txt"
    lines = {line for line in pinned.read_text().splitlines() if has_torch or "hlopass.torch" not in line}
    if has_torch and request.config.getoption("--update-goldens"):
        lines |= found
        pinned.write_text("".join(f"{line}\n" for line in sorted(lines)))
    assert found <= lines
    # An earlier signature still holds if a later one only adds parameters with defaults.
    assert [
        line
        for line in lines - found
        if not any(re.fullmatch(rf"{re.escape(line[:-1])}(, \w+=[^,]+)+\)", each) for each in found)
    ] == []


def test_the_wheel_holds_the_whole_package_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("hlopass", "passes"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    walked = os.walk(source / "hlopass", followlinks=True)
    assert shipped == {
        os.path.relpath(f"{folder}/{file}", source) for folder, _, files in walked for file in files
    }
    command = [sys.executable, "-m", "hlopass", "run", "--pipeline", "bridge", EXAMPLES / "rmsnorm.mlir"]
    assert "call @kernel_rmsnorm" in subprocess.run(command, cwd=site, capture_output=True, text=True).stdout
