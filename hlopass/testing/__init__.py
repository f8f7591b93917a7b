"""Helpers for testing passes: golden files, equal results, and a lit configuration."""

from hlopass.testing._golden import Golden, assert_golden
from hlopass.testing._lit import configure_lit
from hlopass.testing._results import assert_same_results

__all__ = ["Golden", "assert_golden", "assert_same_results", "configure_lit"]
