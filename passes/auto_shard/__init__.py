"""Chooses the shardings that a module leaves open. `docs/auto-shard.md` has a picture.

| Step | File |
|---|---|
| Sort the dimensions into kinds, and sum up the matmuls by those | `_outline` |
| Give each axis of the mesh a use, and say what that shards | `_strategy` |
| Price a strategy | `_pricing` |
"""

from hlopass.passes.auto_shard._pass import AutoShard

__all__ = ["AutoShard"]
