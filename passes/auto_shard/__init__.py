"""Chooses the shardings that a module leaves open. `docs/auto-shard.md` has a picture.

| Step | File |
|---|---|
| Sort the dimensions into kinds, and sum up the matmuls by those | `_outline` |
| Give each axis of the mesh a use, and say what that shards | `_strategy` |
| Price a strategy | `_pricing` |
| Write the best one on a given mesh | `_pass` |
| List the best ones for a pod, for `plan` | `_shortlist` |
"""

from hlopass.passes.auto_shard._outline import Outline as Outline
from hlopass.passes.auto_shard._pass import AutoShard
from hlopass.passes.auto_shard._shortlist import shortlist as shortlist
from hlopass.passes.auto_shard._strategy import Strategy as Strategy

__all__ = ["AutoShard"]
