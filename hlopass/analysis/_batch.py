"""Finds how a model's batch is split over the mesh."""

from __future__ import annotations

from hlopass.analysis._roles import is_data
from hlopass.ir import Module, Port
from hlopass.sharding import Sharding, sharding_of


def batch_shardings(module: Module) -> dict[Port, Sharding]:
    """Return the entry's data arguments that are split over some axis, each with its sharding."""
    with module.main.batch():  # So that each port's attributes are fetched once.
        written = {port: sharding_of(port) for port in module.main.inputs}
        split = {port: each for port, each in written.items() if each and max(each.tiles, default=1) > 1}
        return {port: sharding for port, sharding in split.items() if is_data(port)}
