"""Writes what a `state_dict()` holds as JSON, and reads it back with the same types. It runs no code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from hlopass.errors import HlopassError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter}


def encode(value: Any, name: str, store: Callable[[str, Any], str]) -> Any:
    """Return a value as JSON. `store` takes each tensor with its path, and returns its name in the files."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": store(name, value)}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, name, store), encode(item, f"{name}.{key}", store)] for key, item in value.items()
        ]
        return {"Counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) in _SEQUENCES.values():
        items = [encode(item, f"{name}.{number}", store) for number, item in enumerate(value)]
        return {type(value).__name__: items}
    raise HlopassError(
        f"cannot save '{name}', which is a {type(value).__name__}",
        notes=[
            "a checkpoint has no pickle, and holds only tensors, numbers, strings and containers of those"
        ],
    )


def decode(data: Any, tensor_named: Callable[[str], Any]) -> Any:
    if not isinstance(data, dict):
        return data
    [(kind, content)] = data.items()
    if kind == "float":
        return float(content)
    if kind == "tensor":
        return tensor_named(content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, tensor_named) for item in content)
    return _MAPPINGS[kind]({decode(key, tensor_named): decode(item, tensor_named) for key, item in content})
