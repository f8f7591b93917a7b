"""Has the processes of a job take each step of a save or a load together, and fail together."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from hlopass.compat import forks
from hlopass.errors import HlopassError, SourceLocation
from hlopass.runtime.devices import from_each_process
from hlopass.torch.state import TURNS, postponing_signals, require_verdicts
from hlopass.torch.tape import current_session, pausing


class Peers(NamedTuple):
    """The processes of a job, as the one of this rank sees them."""

    rank: int
    size: int

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def everywhere(self, work: Callable[[], Any]) -> list[Any]:
        """Do some work in every process, and return what each got, which must be JSON.

        If one fails, all raise, so that none waits for it or goes on alone.
        """
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            own = error if isinstance(error, HlopassError) else HlopassError(repr(error))
            _exchange({"error": [own.message, own.location, own.notes]})
            raise
        outcomes = _exchange({"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                message, location, notes = outcome["error"]
                raise HlopassError(
                    message, location and SourceLocation(*location), [*notes, f"in process {rank}"]
                )
        return [outcome["result"] for outcome in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        """Do some work in the first process, and return its result in all."""
        return self.everywhere(work if self.is_first else lambda: None)[0]


def _exchange(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(from_each_process([len(text)]).max())
    # Each new length compiles, so there are few.
    words = np.frombuffer(text.ljust(max(1 << 12, 1 << longest.bit_length())), np.uint64)
    return [json.loads(row.tobytes()) for row in from_each_process(words.tolist())]


@contextmanager
def between_steps() -> Iterator[Peers]:
    """Run the pending ops, and then keep other threads' steps and signal handlers off the state."""
    with TURNS.take(), TURNS.lock, postponing_signals():
        if session := current_session():
            if session.is_exporting or session.is_rehearsal:
                raise HlopassError("a function that is only traced cannot save or load a checkpoint")
            session.has_used_python = True
            session.flush()
        require_verdicts()
        with pausing(), torch.inference_mode(False), torch.no_grad():
            yield (Peers(jax.process_index(), jax.process_count()) if forks.is_in_a_job() else Peers(0, 1))
