"""An array that is still in a file, so that it can go to the devices with no stay on the host."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from hlopass.ir import Array


class Unread(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def read(self, shards: Collection[tuple[slice, ...]] | None = None) -> Array:
        """Return a new array of the whole shape. If `shards` are given, only those need have their values."""
