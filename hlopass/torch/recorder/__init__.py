"""Turns ATen ops into a graph of values, and writes that as StableHLO. It needs no torch_xla.

The ops are called on *traced tensors*, which have a shape, a dtype and strides but no data. Each op on them
adds a *node* to a graph. What a node computes is its *recipe*, which calls of one op on equal types share.

| Step | File |
|---|---|
| Find an operand within its storage | `_strides`, `_operands` |
| Take an op, and hear of those that it is made of | `_dispatch` |
| Turn views and changes in place into new values | `_traced_tensor`, `_views` |
| Keep attention and cross entropy whole | `_rules`, `_fused_ops` |
| Find the recipe: a lowering, or else a decomposition into ops that have one | `_recipes`, `lowerings` |
| Say what the op demands of its values | `_checks` |
| Lower each recipe once, through JAX, and copy it for each node | `_emitting` |
"""

from hlopass.torch.recorder._checks import Check as Check
from hlopass.torch.recorder._checks import check_of as check_of
from hlopass.torch.recorder._checks import is_mask as is_mask
from hlopass.torch.recorder._decompositions import histogram as histogram
from hlopass.torch.recorder._dispatch import Dispatch as Dispatch
from hlopass.torch.recorder._emitting import build_module as build_module
from hlopass.torch.recorder._graph import PLACE as PLACE
from hlopass.torch.recorder._graph import SEED as SEED
from hlopass.torch.recorder._graph import GraphNode as GraphNode
from hlopass.torch.recorder._graph import GraphValue as GraphValue
from hlopass.torch.recorder._graph import Seeds as Seeds
from hlopass.torch.recorder._graph import evaluated as evaluated
from hlopass.torch.recorder._graph import new_constant as new_constant
from hlopass.torch.recorder._graph import new_input as new_input
from hlopass.torch.recorder._graph import nodes_before as nodes_before
from hlopass.torch.recorder._operands import POSITION as POSITION
from hlopass.torch.recorder._operands import view_of as view_of
from hlopass.torch.recorder._recipes import assembler as assembler
from hlopass.torch.recorder._strides import way_between as way_between
from hlopass.torch.recorder._traced_tensor import TracedTensor as TracedTensor
from hlopass.torch.recorder._traced_tensor import owning as owning
from hlopass.torch.recorder._views import as_assignment as as_assignment
from hlopass.torch.recorder.lowerings import PRECISIONS as PRECISIONS
from hlopass.torch.recorder.lowerings import Precisions as Precisions
from hlopass.torch.recorder.lowerings import entry_for as entry_for
from hlopass.torch.recorder.lowerings import lowering_of as lowering_of
