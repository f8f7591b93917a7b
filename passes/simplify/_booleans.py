"""Undoes the detours through numbers that torch_xla takes with booleans."""

from __future__ import annotations

import numpy as np

from hlopass.dialects import ir, stablehlo
from hlopass.ir import Value
from hlopass.matching import Expression, Match, op, value
from hlopass.passes.simplify._expressions import X, Y, element_of, inner, root, splat
from hlopass.rewrite import rule


def _flag(capture: str | None = None) -> Expression:
    return value(capture, where=lambda operand: operand.dtype == np.bool_)


def _bit(capture: str) -> Expression:
    """Match a constant 0 or 1. Others are left out, since a chip may flush a subnormal to zero."""
    return splat(lambda element: element in (0, 1), capture)


def _indicator(condition: str, zeros: str | None = None) -> Expression:
    """Match what is 1 where a condition holds, and +0 elsewhere."""
    return inner("select", value(condition), _ONE, splat(lambda element: not any(element.tobytes()), zeros))


_ONE = splat(lambda element: element == 1)
_CHOICE = inner("convert", _flag("flag")) | inner("select", value("flag"), _bit("if_true"), _bit("if_false"))


@rule(root("compare", _CHOICE, _bit("compared")))
def _recover_condition(match: Match) -> ir.Value | None:
    attributes, flag = match.root.attributes, match["flag"]
    is_select = "if_true" in match.captures
    if_true, if_false = (element_of(match["if_true"]), element_of(match["if_false"])) if is_select else (1, 0)
    direction = attributes["comparison_direction"]
    # In a total order the two zeros differ.
    is_equality = direction in ("EQ", "NE") and attributes.get("compare_type") != "TOTALORDER"
    if not is_equality or if_true == if_false or flag.shape != match.root.result.shape:
        return None
    return flag if (if_true == element_of(match["compared"])) == (direction == "EQ") else stablehlo.not_(flag)


@rule(root("and", inner("convert", _flag(), capture="number"), _ONE))
def _keep_lowest_bit(match: Match) -> ir.Value:
    return match["number"]


@rule(root("and or", inner("convert", _flag("x")), inner("convert", _flag("y"))))
def _narrow_logic(match: Match) -> Value:
    combined = match.root.insert_before(match.root.name, [match["x"], match["y"]], [match["x"].type])
    return match.root.insert_before("stablehlo.convert", combined.results, match.root.result_types).result


@rule(op("select", inner("not", value("flag")), X, Y))
def _swap_branches(match: Match) -> ir.Value:
    return stablehlo.select(match["flag"], match["y"], match["x"])


@rule(op("multiply", _indicator("x", "zeros"), _indicator("y")))
def _join_indicators(match: Match) -> ir.Value | None:
    """Write a product of two indicators as a select: it is the second wherever the first is 1."""
    is_by_element = match["x"].shape == match["y"].shape == match.root.result.shape
    return stablehlo.select(match["x"], match.root.operands[1], match["zeros"]) if is_by_element else None


BOOLEAN_RULES = [_recover_condition, _keep_lowest_bit, _narrow_logic, _swap_branches, _join_indicators]
