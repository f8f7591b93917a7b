"""An exception as a message and an exit status."""

from __future__ import annotations

import os
import traceback
from typing import NamedTuple

from hlopass.errors import DoesNotFitError, HlopassError, ResultsDifferError
from hlopass.support import MAX_NESTING


class Failure(NamedTuple):
    message: str
    status: int = 2


def failure_of(error: Exception) -> Failure:
    if os.environ.get("HLOPASS_TRACEBACK"):
        traceback.print_exception(error)
    if isinstance(error, HlopassError):
        return Failure(str(error), 1 if isinstance(error, DoesNotFitError | ResultsDifferError) else 2)
    if isinstance(error, OSError | MemoryError):
        return Failure(f"error: {str(error) or 'out of memory'}")
    if isinstance(error, RecursionError):  # Bytecode does not show how deeply its attributes nest.
        return Failure(f"error: the nesting is deeper than the limit of {MAX_NESTING} levels")
    note = "this is a bug in hlopass; HLOPASS_TRACEBACK=1 shows where"
    return Failure(str(HlopassError(f"unexpected {type(error).__name__}: {error}", notes=[note])))
