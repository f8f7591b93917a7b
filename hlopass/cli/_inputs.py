"""What a command is given: its modules, its plugins and its targets."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from hlopass.support import reporting_os_errors

if TYPE_CHECKING:
    from hlopass.ir import Module

STDIN = "<stdin>"


def read_bytes(path: str) -> tuple[bytes, str]:
    """Return a file's or stdin's content, and the name to use in messages."""
    with reporting_os_errors(path, "read"):
        return (sys.stdin.buffer.read(), STDIN) if path == "-" else (Path(path).read_bytes(), path)


def read_module(path: str) -> Module:
    """Return the module in stdin, in any file that `hlopass.load` reads, or inside an `.hlox`."""
    from hlopass.formats import load, parse

    if path == "-":
        return parse(*read_bytes(path))
    if is_executable(path):
        from hlopass.compiling import read_artifact

        return parse(read_artifact(path).module, path)
    return load(path)


def is_executable(path: str) -> bool:
    if not Path(path).is_file():
        return False
    with reporting_os_errors(path, "read"), Path(path).open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"


def load_plugins(plugins: Iterable[str]) -> None:
    from hlopass.pipeline import import_user_module

    for plugin in plugins:
        import_user_module(plugin)


def require_compilers(*targets: str | None) -> None:
    """Refuse a target whose compiler is not installed, before any input is read."""
    from hlopass.targets import Target

    for target in map(Target.parse, filter(None, targets)):
        if target.name != "cpu":
            from hlopass.compiling import compiler_versions

            compiler_versions(target)


def keep_jax_to(*targets: str | None) -> None:
    """Keep JAX on the CPU, unless a target is an attached accelerator."""
    if not any(target.strip().lower() in ("gpu", "tpu") for target in filter(None, targets)):
        os.environ["JAX_PLATFORMS"] = "cpu"
