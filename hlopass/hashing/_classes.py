"""Files grouped by canonical hash, and the folder of representatives that `hlopass dedupe` writes."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hlopass._errors import HlopassError, SourceLocation
from hlopass._files import atomic_write, reporting_os_errors
from hlopass.ir._torch_bundle import BUNDLE_MODULE, is_bundle

MANIFEST_VERSION = 1
_MANIFEST = "manifest.json"
# Dump folders hold much else. A file there that does not read is an error only if it has one of these.
_MODULE_SUFFIXES = (".bc", ".bytecode", ".hlo", ".jaxexport", ".mlir", ".mlirbc", ".stablehlo")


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
                    found.setdefault(path.resolve(), (str(path), path.suffix.lower() in _MODULE_SUFFIXES))
    return dict(found.values())


@dataclass
class Classes:
    members: dict[str, list[str]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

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
        skipped = f"; {len(self.skipped)} other files were passed over" if self.skipped else ""
        return "\n".join([*lines, f"{summary} and {self.to_json()['bytes_saved']:,} bytes{skipped}"])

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
