"""Computes the loss a chunk of tokens at a time. `docs/chunk-loss.md` has a picture."""

from hlopass.passes.chunk_loss._pass import ChunkLoss

__all__ = ["ChunkLoss"]
