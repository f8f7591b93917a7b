"""Runs the user's Python on their own tensors, and defers the ops.

    the user's Python ──► ATen ops ──► tape ──► seen before? ── yes ──► call its executable
                          give blanks               │ no
                                                    ▼
                                         the recorder, the passes, XLA

| Part | File |
|---|---|
| One call of a function: which ops it defers, and which run in PyTorch | `_session`, `_kernels` |
| What an op's schema says, and the few that are written in other ops | `_ops`, `_rewrites` |
| Tensors whose length depends on values | `_ragged` |
| The ops that were seen before, as a tree | `_steps` |
| The ops that have not run yet, and the tensors that they read | `_segment`, `_inputs` |
| Those ops as a graph, which only a new program needs | `_replay`, `_source_locations` |
| How to compute what is wanted of them, and running that | `_plans`, `_flushes` |
| A backward pass that starts after its call has returned | `_backward` |
| The steps of a script, which has no function to call | `_interception` |
"""

from hlopass.torch.tape._backward import expect_backward as expect_backward
from hlopass.torch.tape._counts import COUNTER as COUNTER
from hlopass.torch.tape._counts import Counts as Counts
from hlopass.torch.tape._export_session import Recorder as Recorder
from hlopass.torch.tape._inputs import snapshot as snapshot
from hlopass.torch.tape._interception import Interception as Interception
from hlopass.torch.tape._interception import ScriptStep as ScriptStep
from hlopass.torch.tape._kernels import install as install
from hlopass.torch.tape._plans import Request as Request
from hlopass.torch.tape._plans import SlotPlan as SlotPlan
from hlopass.torch.tape._replay import Number as Number
from hlopass.torch.tape._session import NeedsTorchXla as NeedsTorchXla
from hlopass.torch.tape._session import Session as Session
from hlopass.torch.tape._session import Sites as Sites
from hlopass.torch.tape._session import current_session as current_session
from hlopass.torch.tape._session import pausing as pausing
from hlopass.torch.tape._steps import Tape as Tape
