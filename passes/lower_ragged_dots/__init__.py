"""Makes a mixture of experts cost what its chosen experts cost. `docs/experts.md` has a picture.

A ragged dot's *rows* are sorted by group, and `sizes` says how many each group has. Its *product* multiplies
each row by its group's matrix. Its *gradient* sums, for each group, the outer products of two sets of rows.
"""

from hlopass.passes.lower_ragged_dots._pass import LowerRaggedDots

__all__ = ["LowerRaggedDots"]
