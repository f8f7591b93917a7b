"""The four keys of PyTorch's dispatcher at which hlopass hears of ops. PyTorch itself leaves them unused.

| Key | Is on | Lies | Catches |
|---|---|---|---|
| `BLANK` | Tensors without memory | Above autograd | Their use by eager code |
| `RECORDING` | A thread that records | Below autograd | Each op that computes something |
| `COMPOSITES` | A thread that records | Above autocast | A few ops before PyTorch takes them apart |
| `CUDA_AUTOCAST` | A thread that stands in for a GPU | Above autocast | The ops that CUDA's autocast casts |

A `TorchDispatchMode` would call Python for views too, which are most of a model's ops. With a key of our
own they stay in C++.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode_temporarily

_C = torch._C
_NAMES = ("DeferredInit", "Fake", "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper")
BLANK, RECORDING, COMPOSITES, CUDA_AUTOCAST = _KEYS = [
    _C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in _NAMES
]
_OURS = BLANK | RECORDING | COMPOSITES | CUDA_AUTOCAST
_BELOW_AUTOGRAD = _C._dispatch_keyset_full_after(_C.DispatchKey.ADInplaceOrView)
_ABOVE_KERNELS = (
    (_C._dispatch_keyset_full() - _BELOW_AUTOGRAD - _C.DispatchKeySet(_C.DispatchKey.PythonTLSSnapshot))
    | _C.DispatchKeySet(_C.DispatchKey.FuncTorchDynamicLayerBackMode)
    | _OURS
)
MODES_COME_LATER = not (_C._dispatch_keyset_full_after(_C.DispatchKey.Python) & RECORDING).raw_repr()
"""Whether an op reaches `RECORDING` before the user's dispatch modes and subclasses. Versions differ."""

# These change or copy only a tensor's metadata, although their schemas do not say so.
_LIKE_VIEWS = {
    f"aten::{name}"
    for name in """
    _unsafe_view unsafe_split.Tensor unsafe_split_with_sizes as_strided_ detach_ squeeze_ squeeze_.dim
    squeeze_.dims t_ transpose_ unsqueeze_ set_.source_Storage set_.source_Storage_storage_offset is_pinned
    is_same_size is_set_to _has_same_storage_numel _new_zeros_with_same_feature_meta _fused_sdp_choice
    _make_dual _efficientzerotensor sparse_dim dense_dim
    """.split()  # noqa: SIM905
}
_LIBRARIES: dict[str, Any] = {}  # A library's kernels are removed when it is freed.


class Operator(NamedTuple):
    """What the dispatcher knows of an op, which is enough to choose its kernel."""

    name: str
    """As in `aten::add.Tensor`."""
    is_view: bool
    is_composite: bool
    """Whether it is nothing but other ops, even to autograd."""
    gives_tensors: bool

    @staticmethod
    def of(name: str, schema: Any) -> Operator:
        has = _C._dispatch_has_kernel_for_dispatch_key
        aliases = [argument.alias_info for argument in schema.arguments if argument.alias_info]
        is_view = name in _LIKE_VIEWS or (bool(aliases) and not any(alias.is_write for alias in aliases))
        is_composite = has(name, "CompositeImplicitAutograd") and not has(name, "CPU")
        gives_tensors = bool(aliases) or any("Tensor" in str(result.type) for result in schema.returns)
        return Operator(name, is_view or name.startswith("profiler::"), is_composite, gives_tensors)


class Newcomers:
    """Finds the ops that have been defined since it was last asked.

    Each needs kernels of its own, since PyTorch cannot call a key's fallback under a dispatch mode.
    """

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._stamp = (0, 0)

    def find(self) -> list[Operator]:
        stamp = len(sys.modules), len(torch.library._defs)  # Listing the ops takes a millisecond.
        names = [] if stamp == self._stamp else _C._dispatch_get_all_op_names()
        self._stamp = stamp
        if not (new := [name for name in names if name not in self._known]):
            return []
        schemas = {
            f"{schema.name}.{schema.overload_name}".removesuffix("."): schema
            for schema in _C._jit_get_all_schemas()
        }
        self._known.update(new)
        return [Operator.of(name, schemas[name]) for name in new if name in schemas]


def overload_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    stem, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), stem), overload or "default")


def names_under_cuda_autocast() -> list[str]:
    names: list[str] = _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return names


def _library(namespace: str) -> Any:
    if namespace not in _LIBRARIES:
        _LIBRARIES[namespace] = torch.library.Library(namespace, "IMPL")
    return _LIBRARIES[namespace]


def register(key: Any, name: str, kernel: Callable[..., Any] | None) -> None:
    """Give an op its kernel at a key. None lets the op pass."""
    namespace, _, rest = name.partition("::")
    _library(namespace).m.impl(
        rest, _NAMES[_KEYS.index(key)], kernel or torch.library.fallthrough_kernel, False
    )


def register_fallback(key: Any, kernel: Callable[..., Any] | None) -> None:
    """Have `kernel(op, ...)` take the ops that have no kernel at a key. None lets them pass."""
    key_name = _NAMES[_KEYS.index(key)]
    _library("_").fallback(kernel or torch.library.fallthrough_kernel, key_name)
    # Higher-order ops, such as `torch.cond`, have a dispatcher of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_C._dispatch_key_parse(key_name))
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_C._dispatch_key_parse(key_name))


def recording_with(keys: Any) -> AbstractContextManager[Any]:
    """Return the context in which this thread's ops reach these keys, and no longer that of blanks."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    guard: AbstractContextManager[Any] = _C._ForceDispatchKeyGuard(included | keys, (excluded - keys) | BLANK)
    return guard


def recording_again() -> AbstractContextManager[Any]:
    """Return the context in which the ops of a dispatch mode reach `RECORDING`, though that lies above it."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    guard: AbstractContextManager[Any] = _C._ForceDispatchKeyGuard(included, excluded - RECORDING)
    return guard


def not_recording() -> AbstractContextManager[Any]:
    """Return the context in which this thread's ops go as they do outside any recording."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    guard: AbstractContextManager[Any] = _C._ForceDispatchKeyGuard(included - _OURS, excluded - _OURS)
    return guard


without = _C._ExcludeDispatchKeyGuard
unnoticed = functools.partial(without, _OURS)
"""Within it, hlopass hears of no op. Autograd and autocast still do."""
below_autograd = functools.partial(without, _ABOVE_KERNELS - _OURS)
at_the_kernels = functools.partial(without, _ABOVE_KERNELS)
"""Within it, ops go straight to their devices' kernels."""


def is_unnoticed() -> bool:
    return bool(_C._dispatch_tls_local_exclude_set() & _OURS == _OURS)


@contextmanager
def plainly() -> Iterator[None]:
    """Run hlopass's own ops, which neither autograd nor any mode of the user's may see."""
    # The keys are forced, since a read may come from `torch.tensor`, which switches off dispatch modes.
    with (
        _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), _ABOVE_KERNELS),
        _C.DisableTorchFunction(),
    ):
        if _C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


count_modes = _C._len_torch_dispatch_stack


def call_python_handler(op: Any, args: Any, kwargs: Any, subclasses: tuple[type, ...]) -> Any:
    """Give an op to the innermost dispatch mode, or else to a subclass, as a later key would."""
    with below_autograd():
        if count_modes():
            with _pop_mode_temporarily() as mode:
                return mode.__torch_dispatch__(op, subclasses, args, kwargs)
        answers = (kind.__torch_dispatch__(op, subclasses, args, kwargs) for kind in subclasses)  # type: ignore[attr-defined]
        return next(answer for answer in answers if answer is not NotImplemented)
