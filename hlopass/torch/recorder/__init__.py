"""Records the ATen ops of a PyTorch function, and writes them as StableHLO. It needs no torch_xla.

The function runs on *traced tensors*, which have a shape, a dtype and strides but no data. Each op on them
adds a *node* to a graph. What a node computes is its *recipe*, which calls of one op on equal types share.

| Step | File |
|---|---|
| Hear of each op, below autograd | `_dispatch` |
| Turn views and changes in place into new values | `_aliases`, `_views`, `_mutations` |
| Keep attention and cross entropy whole | `_rules`, `_wholes` |
| Find the recipe: a lowering, or else a decomposition into ops that have one | `_recipes`, `lowerings` |
| Give each random draw its seed | `_draws` |
| Lower each recipe once, through JAX, and copy it for each node | `_emitting` |
"""

from hlopass.torch.recorder._tracer import NeedsTorchXla as NeedsTorchXla
from hlopass.torch.recorder._tracer import Recorder as Recorder
