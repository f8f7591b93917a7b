"""The private names of PyTorch's modules and tensors."""

from __future__ import annotations

from typing import Any, cast

from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

__all__ = ["pytree"]
CHILDREN = "_modules"
"""The attribute in which a module keeps its submodules."""
TENSOR_TABLES = ("_parameters", "_buffers")


def plain_tensor(tensor: Any) -> Any:
    """What torch_xla's `mark_sharding` returns is a wrapper."""
    return getattr(tensor, "global_tensor", tensor)


def is_fake(tensor: Any) -> bool:
    """Whether a tensor is one of those with which PyTorch's own compiler traces."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def version_of(tensor: Any) -> int:
    """Return a number that grows with each change in place."""
    return int(tensor._version)


def base_of(tensor: Any) -> Any:
    """Return the tensor that this one is a view of, or None."""
    return tensor._base


def parameters_of(module: Any) -> dict[str, Any]:
    """Return the dictionary in which a module keeps its own parameters."""
    return cast("dict[str, Any]", module._parameters)


def buffers_of(module: Any) -> dict[str, Any]:
    return cast("dict[str, Any]", module._buffers)
