"""Shows the user of a front end what the passes did to the programs that it compiles."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from hlopass.ir import Module
from hlopass.pipeline._remarks import printing_remarks
from hlopass.support import StrPath, reporting_os_errors

_LONGEST_NAME = 100


class Showing(NamedTuple):
    """Whether to print the remarks, and the folder, if any, that gets each program before and after."""

    verbose: bool = False
    folder: StrPath | None = None

    def around(self, rewrite: Callable[[Module], Module], module: Module) -> Module:
        """Return `rewrite(module)`. The input is saved first, so that it is there if a pass fails."""
        stem = self._unused_stem(module)
        if stem:
            module.save(f"{stem}.before.mlir")
        if self.verbose:
            print(f"hlopass: rewriting {module.source}", file=sys.stderr)
        with printing_remarks() if self.verbose else nullcontext():
            rewritten = rewrite(module)
        if stem:
            rewritten.save(f"{stem}.after.mlir")
        return rewritten

    def _unused_stem(self, module: Module) -> Path | None:
        if self.folder is None:
            return None
        folder, name = Path(self.folder), re.sub(r"\W", "_", module.source)[:_LONGEST_NAME]
        with reporting_os_errors(folder, "write"):
            folder.mkdir(parents=True, exist_ok=True)
            taken = {path.name.partition("-")[0] for path in folder.iterdir()}
        numbers = (f"{number:03}" for number in itertools.count())
        return folder / f"{next(number for number in numbers if number not in taken)}-{name}"
