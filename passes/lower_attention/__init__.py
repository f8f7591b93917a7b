"""Defines the composite that stands for attention, and puts the target's kernel in its place.

A *kernel* here has an `attend` and a `pull_back`. `docs/raise-attention.md` documents the composite.
"""

from hlopass.passes.lower_attention._composite import Composites
from hlopass.passes.lower_attention._pass import LowerAttention
from hlopass.passes.lower_attention._settings import triton_settings
from hlopass.passes.lower_attention._structure import BACKWARD, FORWARD, EmptyRows, Structure

__all__ = ["BACKWARD", "FORWARD", "Composites", "EmptyRows", "LowerAttention", "Structure", "triton_settings"]
