"""Declarative matching of several ops at once.

An *expression* is a tree of `op`, `value` and `constant`, joined by `|` where there are alternatives. Its
*root* is the op that it describes as a whole. A *capture* is a name that a match binds to a value.
"""

from hlopass.rewrite import Expression, Match, Miss, Through, constant, op, value

__all__ = ["Expression", "Match", "Miss", "Through", "constant", "op", "value"]
