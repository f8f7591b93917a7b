"""Defines the composites that stand for attention, and puts the target's kernel in their place.

A *kernel* here has an `attend` and a `pull_back`. `docs/raise-attention.md` documents the composite.
"""

from hlopass.passes.lower_attention._composite import Composites
from hlopass.passes.lower_attention._pass import LowerAttention
from hlopass.passes.lower_attention._structure import BACKWARD, FORWARD, EmptyRows, Structure
from hlopass.passes.lower_attention._terms import BIASED_BACKWARD, BIASED_FORWARD, Term, Terms

__all__ = [
    "BACKWARD",
    "BIASED_BACKWARD",
    "BIASED_FORWARD",
    "FORWARD",
    "Composites",
    "EmptyRows",
    "LowerAttention",
    "Structure",
    "Term",
    "Terms",
]
