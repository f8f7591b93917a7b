"""What a module remembers about its edits."""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir


@dataclass
class History:
    """A module and the views of its nested modules share one."""

    revision: int = 0
    """It grows with every edit, so an analysis is current for as long as it stays the same."""
    meshes: int = 0
    """It grows with the edits that change what a sharding attribute means."""
    symbols: int = 0
    """It grows when a symbol is renamed, or when an edit may have gone unseen."""


class SymbolTable:
    """The named ops directly in a module, and the names that are still free."""

    def __init__(self, ops: dict[str, ir.Operation]) -> None:
        self.ops = ops
        self._suffixes: dict[str, int] = {}

    def free_name(self, wanted: str) -> str:
        name = wanted
        while name in self.ops:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        return name

    def forget(self, name: str) -> None:
        self.ops.pop(name, None)
        self._suffixes.clear()
