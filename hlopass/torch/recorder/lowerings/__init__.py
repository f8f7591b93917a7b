"""The table of lowerings. A *lowering* is a JAX function that computes one ATen op.

It takes the `Result` that PyTorch would give first, and then the op's own arguments, with arrays for tensors.
Its caller converts what it returns to PyTorch's dtypes, and broadcasts or reshapes it to PyTorch's shapes.
An op that is not here is decomposed until its parts are.
"""

from hlopass.torch.recorder.lowerings import (  # noqa: F401  Each adds its rows to the table.
    _fused_ops,
    _indexing,
    _linear_algebra,
    _pointwise,
    _random,
    _reductions,
    _shapes,
    _windows,
)
from hlopass.torch.recorder.lowerings._random import key_from as key_from
from hlopass.torch.recorder.lowerings._table import PRECISIONS as PRECISIONS
from hlopass.torch.recorder.lowerings._table import Lowering as Lowering
from hlopass.torch.recorder.lowerings._table import Precisions as Precisions
from hlopass.torch.recorder.lowerings._table import Result as Result
from hlopass.torch.recorder.lowerings._table import cast as cast
from hlopass.torch.recorder.lowerings._table import entry_for as entry_for
from hlopass.torch.recorder.lowerings._table import lowering_of as lowering_of
