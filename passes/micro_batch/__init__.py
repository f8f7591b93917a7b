"""Runs a step on one part of its batch at a time. `docs/micro-batch.md` has a picture.

| Job | File |
|---|---|
| Show that `x[arange(n), i]` keeps the examples apart | `_indexing` |
| Choose the ops that go into the loop | `_dividing` |
| Make the loop | `_pass` |
| Let other passes work on the loop's body, as if that were the step | `_accumulation` |
"""

from hlopass.passes.micro_batch._accumulation import Accumulation as Accumulation
from hlopass.passes.micro_batch._dividing import Division as Division
from hlopass.passes.micro_batch._pass import MicroBatch

__all__ = ["MicroBatch"]
