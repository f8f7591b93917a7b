"""Views and changes in place, as new values.

A view knows how to put a change back into its parent. An op that changes a tensor becomes the op that gives a
new one, and then an assignment.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.torch.recorder._graph import GraphValue, Recipe
from hlopass.torch.recorder._recipes import OpUse, recipe_of, short_name
from hlopass.torch.recorder._traced_tensor import TracedTensor, ViewAlias, become, owning, traced
from hlopass.torch.recorder.lowerings import lowering_of
from hlopass.torch.state import Geometry

aten = torch.ops.aten
_RESHAPING = ("alias", "detach", "squeeze", "unsqueeze", "view", "_reshape_alias")
# Each takes the parent, the view's new value and its other arguments, and gives the parent's new value.
_PUTTING_BACK: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_RESHAPING, lambda old, new, *_: new.view(old.dtype).reshape(old.shape)),
    "permute": lambda old, new, dims: new.movedim(list(range(new.ndim)), dims),
    "t": lambda old, new: new.t(),
    "transpose": lambda old, new, *dims: new.transpose(*dims),
    "slice": aten.slice_scatter,
    "select": aten.select_scatter,
    "view_as_real": lambda old, new: torch.view_as_complex(new),
    "view_as_complex": lambda old, new: torch.view_as_real(new),
    "_conj": lambda old, new: new.conj(),
    "_neg_view": lambda old, new: -new,
}
_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Views:
    """Records views, and keeps the recipes of those that it has met."""

    def __init__(self, recording: AbstractContextManager[Any]) -> None:
        self._recording = recording
        self._known: dict[Hashable, tuple[Recipe, Geometry]] = {}

    def record(self, use: OpUse) -> TracedTensor:
        if use.key not in self._known:
            geometry, lowering = _geometry_after(use), lowering_of(use.op)
            assert lowering
            self._known[use.key] = recipe_of(use, lowering, [geometry.type]), geometry
        (recipe, geometry), [parent], op, rest = self._known[use.key], use.tensors, use.op, use.args[1:]

        def put_back(old: GraphValue, new: GraphValue) -> GraphValue:
            with self._recording:
                changed: TracedTensor = _put_back(op, owning(old), owning(new), rest)
            return changed.alias.read()

        is_same = geometry.type == parent.geometry.type and recipe.name in (*_RESHAPING, "expand", "slice")
        return traced(parent.alias if is_same else ViewAlias(parent.alias, recipe, put_back), geometry)


def _geometry_after(use: OpUse) -> Geometry:
    shape, dtype, strides, offset = use.tensors[0].geometry
    ample = torch.empty(2**48, dtype=dtype, device="meta")
    return Geometry.of(use.op(ample.as_strided(shape, strides, offset), *use.args[1:], **use.kwargs))


def _put_back(op: Any, old: TracedTensor, new: TracedTensor, arguments: Sequence[Any]) -> Any:
    if inverse := _PUTTING_BACK.get(short_name(op)):
        return inverse(old, new, *arguments)
    positions = op(torch.arange(old.numel()).view(old.shape), *arguments)
    return old.flatten().index_put((positions,), new).view(old.shape)


def whole_memory(tensor: TracedTensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """Return a flat view of all the memory that a tensor lies in, for `as_strided` to pick from."""
    base = tensor.alias.base
    last = offset + sum((count - 1) * step for count, step in zip(size, stride))
    is_outside = math.prod(size) and last >= base.geometry.count
    is_as_stored = tensor.alias.shows_the_elements and base.geometry.dtype == tensor.dtype
    if is_outside or not (is_as_stored and base.geometry.is_dense):
        raise NotImplementedError("the memory around a tensor")
    owner = traced(base, base.geometry)
    return owner.permute(sorted(range(owner.ndim), key=owner.stride, reverse=True)).view(-1)


def assign(tensor: TracedTensor, source: TracedTensor, non_blocking: bool = False) -> TracedTensor:
    if source.geometry.type != tensor.geometry.type:
        source = source.to(tensor.dtype).expand(tensor.shape)
    tensor.alias.write(source.alias.read())
    return tensor


def as_assignment(op: Any, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the op in terms of its functional variant, if it has one. `call(variant, ...)` calls that."""
    arguments = dispatching.schema_of(op).arguments
    written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    outs = [argument.name for argument in written if argument.is_out]
    if (len(written) > 1 and not outs) or not (functional := _functional_variant(op)):
        return None
    takes_a_dtype = "dtype" in _parameters(functional).keys() - _parameters(op).keys()

    # The variant may lack a default that the op has.
    defaults = [argument.default_value for argument in arguments[1:] if not argument.kwarg_only]

    def in_place(tensor: TracedTensor, *args: Any, **kwargs: Any) -> Any:
        result = call(functional, tensor, *args, *defaults[len(args) :], **kwargs)
        if torch.Tag.inplace_view in op.tags:
            become(tensor, result)
            return tensor
        return assign(tensor, _castable(result, tensor, is_resized=False))

    def into(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in outs]
        results = call(functional, *args, **kwargs, **({"dtype": targets[0].dtype} if takes_a_dtype else {}))
        for target, result in zip(targets, results if len(targets) > 1 else [results]):
            _castable(result, target, is_resized=True)
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return tuple(targets) if len(targets) > 1 else targets[0]

    return into if outs else in_place


def _castable(result: torch.Tensor, target: torch.Tensor, *, is_resized: bool) -> torch.Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a result of {result.dtype} cannot be stored in a tensor of {target.dtype}")
    if not is_resized and result.shape != target.shape:
        raise RuntimeError(f"a result of shape {list(result.shape)} does not fit {list(target.shape)}")
    return result


def _parameters(op: Any) -> dict[str, str]:
    arguments = dispatching.schema_of(op).arguments
    return {argument.name: str(argument.type) for argument in arguments if not argument.is_out}


@cache
def _functional_variant(op: Any) -> Any:
    """Find the overload that takes the same arguments and changes none, as `add` is for `add_`."""

    def essentials(overload: Any) -> Sequence[str]:
        return [kind for name, kind in _parameters(overload).items() if name not in _OPTIONS]

    name = short_name(op)
    stem = name if name.endswith("__") else name.removesuffix("_")
    if name.startswith("__i"):
        stem = f"__{name[3:]}"
    packets = (getattr(getattr(torch.ops, op.namespace), name, None) for name in (f"{stem}_functional", stem))
    overloads = (getattr(packet, overload) for packet in packets if packet for overload in packet.overloads())
    pure = (overload for overload in overloads if not dispatching.schema_of(overload).is_mutable)
    return next((overload for overload in pure if essentials(overload) == essentials(op)), None)
