"""Folders of modules: their classes by hash, as `hlopass dedupe` writes them, and why one recompiles."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hlopass.errors import HlopassError, SourceLocation
from hlopass.formats import BUNDLE_MODULE, is_bundle, load
from hlopass.hashing._diff import Difference, diff
from hlopass.ir import Module
from hlopass.support import atomic_write, reporting_os_errors

MANIFEST_VERSION = 1
_MANIFEST = "manifest.json"
# Dump folders hold much else. A file there that does not read is an error only if it ends or starts so.
_MODULE_SUFFIXES = (".bc", ".bytecode", ".hlo", ".hlo.pb", ".jaxexport", ".mlir", ".mlirbc", ".stablehlo")
_MODULE_START = re.compile(
    rb"(\xef\xbb\xbf)?(?>\s+|//.*|#loc.*)*+(HloModule\b|ML\xefR|func\.func\b|module\s+(@|\{|attr))"
)
_SNIFFED_BYTES = 4096
# XLA numbers its compiles, and starts each file and folder of one with the number and the module's name.
_DUMP_NAME = re.compile(r"(.*[./])?module_[0-9]{4,}\.[^./]+(?=[./])")


def candidate_files(inputs: Iterable[str], output: str | None) -> dict[str, bool]:
    """Each file once, and whether it has to be a module."""
    found: dict[Path, tuple[str, bool]] = {}
    excluded = Path(output).resolve() if output else None
    for name in inputs:
        root = Path(name)
        if name == "-":
            raise HlopassError("dedupe groups files, so it cannot read stdin")
        if not root.is_dir() or is_bundle(root):
            path = root / BUNDLE_MODULE if root.is_dir() else root
            found[path.resolve()] = (str(path), True)
        elif root.resolve() == excluded:
            raise HlopassError("the output folder must not be an input", SourceLocation(name))
        else:
            for path in sorted(filter(Path.is_file, root.rglob("*"))):
                if excluded not in path.resolve().parents:
                    found.setdefault(path.resolve(), (str(path), _claims_to_be_a_module(path)))
    return dict(found.values())


def _claims_to_be_a_module(path: Path) -> bool:
    if path.name.lower().endswith(_MODULE_SUFFIXES):
        return True
    try:
        with path.open("rb") as stream:
            return _MODULE_START.match(stream.read(_SNIFFED_BYTES)) is not None
    except OSError:
        return True


def files_by_compile(candidates: Mapping[str, bool]) -> list[list[str]]:
    """Group the stages that XLA dumped of one compile, with its input first. Any other file is by itself."""
    groups: dict[object, list[str]] = {}
    for path, is_module in candidates.items():
        stem = _DUMP_NAME.match(path) if is_module else None
        groups.setdefault(stem[0] if stem else (path,), []).append(path)

    def lateness(path: str) -> tuple[bool, bool, bool]:
        return "before_optimizations" not in path, "after_optimizations" in path, not path.endswith(".txt")

    return [sorted(stages, key=lambda path: lateness(Path(path).name)) for stages in groups.values()]


@dataclass
class Classes:
    """The files of each canonical hash, and those that were left out, by the reason."""

    members: dict[str, list[str]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    other_stages: list[str] = field(default_factory=list)

    def add(self, path: str, digest: str) -> None:
        self.members.setdefault(digest, []).append(path)

    @property
    def _duplicates(self) -> list[str]:
        return [path for paths in self.members.values() for path in paths[1:]]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": MANIFEST_VERSION,
            "classes": [
                {"hash": digest, "file": _file_name(digest, paths[0]), "members": paths}
                for digest, paths in self.members.items()
            ],
            "compiles_saved": len(self._duplicates),
            "bytes_saved": sum(Path(path).stat().st_size for path in self._duplicates),
            "unreadable": self.unreadable,
            "skipped": self.skipped,
            "other_stages": self.other_stages,
        }

    def __str__(self) -> str:
        lines = [
            f"{digest[:16] if path is paths[0] else '':16}  {path}"
            for digest, paths in self.members.items()
            for path in paths
        ]
        saved, distinct = len(self._duplicates), len(self.members)
        summary = (
            f"{distinct + saved} modules in {distinct} classes: keeping one of each saves {saved} compiles"
        )
        left_out = {
            "could not be read": self.unreadable,
            "are other stages of the same compiles": self.other_stages,
            "other files were passed over": self.skipped,
        }
        rest = "".join(f"; {len(paths)} {fate}" for fate, paths in left_out.items() if paths)
        lines += [f"{'unreadable':16}  {path}" for path in self.unreadable]
        return "\n".join([*lines, f"{summary} and {self.to_json()['bytes_saved']:,} bytes{rest}"])

    def write(self, folder: Path) -> None:
        with reporting_os_errors(folder, "write"):
            if (folder / _MANIFEST).exists() and b'"compiles_saved"' not in (folder / _MANIFEST).read_bytes():
                raise HlopassError(
                    "refusing to replace another program's manifest", SourceLocation(str(folder / _MANIFEST))
                )
            folder.mkdir(parents=True, exist_ok=True)
        for digest, [first, *_] in self.members.items():
            with atomic_write(folder / _file_name(digest, first)) as copy, Path(first).open("rb") as original:
                shutil.copyfileobj(original, copy)
        with atomic_write(folder / _MANIFEST) as stream:
            stream.write(json.dumps(self.to_json(), indent=2).encode() + b"\n")


def _file_name(digest: str, path: str) -> str:
    return digest + Path(path).suffix


class Recompile(NamedTuple):
    function: str
    earlier: str
    later: str
    differences: list[Difference]
    """There are none if the same program was compiled again."""


def recompiles_in(folder: str) -> Iterator[Recompile]:
    """Pair each compile with the one before it of the same function.

    Both dumpers number their files in order.
    """
    modules = {path: True for path, is_module in candidate_files([folder], None).items() if is_module}
    if not modules:
        raise HlopassError("there is no module in this folder", SourceLocation(folder))
    latest: dict[str, Module] = {}
    for path, *_ in files_by_compile(modules):
        module = load(path)
        name = re.sub(r"\.\d+$", "", module.name or "unnamed")  # torch_xla appends the number of ops.
        if earlier := latest.get(name):
            yield Recompile(name, earlier.source, path, diff(earlier, module))
        latest[name] = module
