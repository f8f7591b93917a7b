"""Takes the tensors out of a user's value, and builds the same value around other tensors.

It sees into PyTorch's pytrees and into plain objects, such as a cache of keys and values.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.compat.pytorch import pytree
from hlopass.kernels import static_key

_OPAQUE = (enum.Enum, types.ModuleType, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Leaf(NamedTuple):
    name: str
    value: Any
    is_in_object: bool


class Structure(NamedTuple):
    """A value without its tensors. The default stands for one tensor."""

    constant: Any = None
    """Whatever else tells two values apart: all of a leaf that is no tensor, or a node's type and keys."""
    assemble: Callable[[list[Any]], Any] | None = None
    children: tuple[Structure, ...] = ()

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.assemble is None:
            return next(tensors)
        return self.assemble([child.build(tensors) for child in self.children])

    def key(self) -> Hashable:
        own = id(self.constant) if isinstance(self.constant, _OPAQUE) else static_key(self.constant)
        return self.assemble is None, own, *(child.key() for child in self.children)


class Tree:
    """A value, taken apart into its leaves and the structure that holds them."""

    def __init__(self, value: Any, name: str, whole: Collection[int] = ()) -> None:
        """Take a value apart. The objects whose ids are in `whole` stay whole, and count by identity."""
        self._whole = whole
        self.containers: list[Any] = []
        """The lists and dictionaries that were looked into, those of the objects' attributes among them."""
        self.leaves: list[Leaf] = []
        self.objects: list[tuple[str, Any]] = []
        """The plain objects that are not inside another, each with its name."""
        self.structure = self._visit(value, name, (), is_in_object=False)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf.value, torch.Tensor)]

    def _visit(self, value: Any, name: str, ancestors: tuple[int, ...], *, is_in_object: bool) -> Structure:
        if id(value) in self._whole:
            return Structure(id(value), lambda _: value)
        node = None if isinstance(value, torch.Tensor) or id(value) in ancestors else _node(value)
        if node is None:
            self.leaves.append(Leaf(name, value, is_in_object))
            return Structure() if isinstance(value, torch.Tensor) else Structure(value, lambda _: value)
        container = getattr(value, "__dict__", None) if node.is_object else value
        if isinstance(container, list | dict):
            self.containers.append(container)
        if node.is_object and not is_in_object:
            self.objects.append((name, value))
        ancestors, is_in_object = (*ancestors, id(value)), is_in_object or node.is_object
        children = tuple(
            self._visit(child, name + step, ancestors, is_in_object=is_in_object)
            for step, child in node.children.items()
        )
        return Structure((type(value), list(node.children), node.context), node.assemble, children)


class _Node(NamedTuple):
    children: dict[str, Any]
    assemble: Callable[[list[Any]], Any]
    context: Any = None
    is_object: bool = False


def _node(value: Any) -> _Node | None:
    kind: Any = type(value)
    if not pytree.tree_is_leaf(value):
        keyed, spec = pytree.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
        return _Node({pytree.keystr(path): child for path, child in keyed}, spec.unflatten, spec.context)
    # An output class does not register itself as a pytree while PyTorch compiles.
    if isinstance(value, dict):
        keys, is_dataclass = list(value), dataclasses.is_dataclass(value)

        def assemble_mapping(children: list[Any]) -> Any:
            items = dict(zip(keys, children))
            return kind(**items) if is_dataclass else kind(items)

        return _Node({f"[{key!r}]": value[key] for key in keys}, assemble_mapping)
    attributes = _attributes(value)
    if attributes is None:
        return None
    names = list(attributes)
    return _Node(
        {f".{name}": attribute for name, attribute in attributes.items()},
        lambda children: _with_attributes(kind.__new__(kind), names, children),
        is_object=True,
    )


def _attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a plain object, which are all that there is to it."""
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    if not is_plain or callable(value) or isinstance(value, _OPAQUE):
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    if dataclasses.is_dataclass(value):  # It has slots.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _with_attributes(target: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    for name, value in zip(names, values):
        object.__setattr__(target, name, value)
    return target


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Change the tensors in an op's arguments. PyTorch's own `tree_map` is ten times slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(change, item) for item in value])
    return {key: map_tensors(change, item) for key, item in value.items()} if type(value) is dict else value


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors in an op's arguments or results."""
    found: list[Any] = []
    map_tensors(found.append, value)
    return found
