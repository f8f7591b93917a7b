"""Defines the composite that stands for attention, and puts the target's kernel in its place.

A *kernel* here has an `attend` and a `pull_back`, for one head of keys and its group of query
heads. `docs/raise-attention.md` documents the composite.
"""

from hlopass.passes.lower_attention._composite import BACKWARD, FORWARD, Composites, EmptyRows, Structure
from hlopass.passes.lower_attention._pass import LowerAttention

__all__ = ["BACKWARD", "FORWARD", "Composites", "EmptyRows", "LowerAttention", "Structure"]
