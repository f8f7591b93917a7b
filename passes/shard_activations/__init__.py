"""Decides how activations are sharded. `docs/shard-activations.md` has a picture."""

from hlopass.passes.shard_activations._pass import ShardActivations

__all__ = ["ShardActivations"]
