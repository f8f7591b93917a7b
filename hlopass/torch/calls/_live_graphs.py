"""The way to torch_xla's live graphs, and the traces that `call_jax` keeps for them."""

from __future__ import annotations

import importlib.util
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch

from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.hashing import canonical_hash
from hlopass.ir import Module
from hlopass.torch.tracing import ResultTypes, result_types

# A recorded graph names its function by a number, and gives no sign of when it is done with it.
_FUNCTIONS: dict[int, tuple[Callable[[list[Any]], list[Any]], ResultTypes]] = {}


@cache
def live_graphs() -> Any:
    """Return the package that uses torch_xla, which is imported only once it is asked for."""
    if importlib.util.find_spec("torch_xla") is None:
        raise HlopassError(
            "outside jit and export, this adds to a live graph of torch_xla, which is not installed",
            notes=["call it in a function that hlopass.torch.jit compiles, or install the torch extra"],
        )
    from hlopass.torch import xla

    return xla


def as_function(module: Module) -> Callable[..., Any]:
    """A function of XLA tensors that adds `module` to their graph. It has no gradient."""
    function: Callable[..., Any] = live_graphs().as_function(module)
    return function


class CacheInfo(NamedTuple):
    """The `hits`, `misses`, `maxsize` and `currsize` of `call_jax`'s cache, as `lru_cache` counts them."""

    hits: int
    misses: int
    maxsize: int
    currsize: int
    computations: int
    """The distinct computations of torch_xla's. Traces that hash alike share one."""


class Trace(NamedTuple):
    """A traced JAX function, to add to graphs. It keeps neither the function nor its statics alive."""

    add_to_graph: Callable[[list[Any]], list[Any]]
    result_types: ResultTypes
    result_tree: Any

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        if not any(map(pytorch.is_fake, tensors)):
            return self.add_to_graph(tensors)
        # torch_xla's `scan` records only the operators of PyTorch, on fake tensors.
        _FUNCTIONS[id(self.add_to_graph)] = (self.add_to_graph, self.result_types)
        return list(_OPERATOR(tensors, id(self.add_to_graph)))


class TraceCache:
    """The traces for live graphs that were used last."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._lock = threading.RLock()
        self._traces: OrderedDict[Hashable, Trace] = OrderedDict()
        self._computations: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._hits = self._misses = 0

    def get(self, key: Hashable, trace: Callable[[], tuple[Module, Any]]) -> Trace:
        with self._lock:
            if (found := self._traces.get(key)) is not None:
                self._hits += 1
                self._traces.move_to_end(key)
                return found
            self._misses += 1
            module, result_tree = trace()
            digest = canonical_hash(module)
            computation = self._computations.get(digest) or live_graphs().LiveComputation(module)
            self._computations[digest] = computation
            found = self._traces[key] = Trace(computation, result_types(module), result_tree)
            if len(self._traces) > self._maxsize:
                self._traces.popitem(last=False)
            return found

    def info(self) -> CacheInfo:
        with self._lock:
            return CacheInfo(
                self._hits, self._misses, self._maxsize, len(self._traces), len(self._computations)
            )

    def clear(self) -> None:
        with self._lock:
            self._traces.clear()
            self._hits = self._misses = 0


def _real(tensors: list[torch.Tensor], number: int) -> list[Any]:
    return _FUNCTIONS[number][0](list(tensors))


def _fake(tensors: list[torch.Tensor], number: int) -> list[Any]:
    return [
        torch.empty(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in _FUNCTIONS[number][1]
    ]


_OPERATOR = torch.library.custom_op(
    "hlopass::call_jax", _real, mutates_args=(), schema="(Tensor[] tensors, int number) -> Tensor[]"
)
_OPERATOR.register_fake(_fake)
