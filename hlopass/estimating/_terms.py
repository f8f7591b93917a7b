"""The names that the model's author would use for the compiler's buffers and instructions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from hlopass.analysis import Role, Roles
from hlopass.estimating._figures import LiveBuffer, module_of
from hlopass.estimating.dumps import Resident, Tags
from hlopass.ir import Module, Op, Port, Value, has_dtype

WEIGHTS, OPTIMIZER_STATE, GRADIENTS, ACTIVATIONS, OTHER = (
    "weights",
    "optimizer state",
    "gradients",
    "activations",
    "other",
)
_CATEGORIES = {Role.WEIGHT: WEIGHTS, Role.OPTIMIZER_STATE: OPTIMIZER_STATE}
_KEY = re.compile(r"[^\[\]'\"./]+")
_JITTED = re.compile(r"^(jit\(\w*\)(/|$))+")
_LAST_KEYS = ("weight", "bias", "kernel", "scale", "embedding")


class Place(NamedTuple):
    location: str
    scope: str


class Terms:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.roles = Roles.of(module)
        self.arguments = module.main.inputs
        self._ops = module.find()
        self._places: dict[Tags, Place] = {}
        self._bits = {
            role: sum(1 << port.index for port in self.arguments if self.roles[port] is role) for role in Role
        }
        weights = [port for port in self.arguments if self.roles[port] is Role.WEIGHT]
        self._weights_shaped: dict[tuple[int, ...], list[Port]] = {}
        for port in weights:  # Without its first dimension, a stack has the shape of one layer's weight.
            for sizes in {_sizes(port.value.shape), _sizes(port.value.shape[1:])} - {()}:
                self._weights_shaped.setdefault(sizes, []).append(port)
        self._weight_scopes = {port.index: _scope_named(port.name) for port in weights}

    def op(self, tags: Tags) -> Op | None:
        return self._ops[tags[-1]] if tags and tags[-1] < len(self._ops) else None

    def value(self, tags: Tags) -> Value | None:
        """Return the op's largest result."""
        op = self.op(tags)
        results = [each for each in op.results if has_dtype(each.type)] if op else []
        return max(results, key=lambda each: math.prod(each.shape), default=None)

    def place(self, tags: Tags) -> Place:
        if tags not in self._places:
            op, value = self.op(tags), self.value(tags)
            scope = (
                "/".join(dict.fromkeys(filter(None, (self._ops[tag].scope for tag in tags)))) if op else ""
            )
            scope = _JITTED.sub("", scope)
            if not scope and value is not None and (weight := self.roles.nearest_weight(value)):
                scope = self._weight_scopes[weight.index]
            self._places[tags] = Place(str(op.location) if op else self.module.source, scope)
        return self._places[tags]

    def buffer(self, resident: Resident) -> LiveBuffer:
        if resident.argument is None:
            op = self.op(resident.tags)
            name = (op.target or op.name.removeprefix("stablehlo.")) if op else ""
            category, (location, scope), value = (
                self._category(resident),
                self.place(resident.tags),
                self.value(resident.tags),
            )
            if category == GRADIENTS and value is not None:
                owner = self.roles.nearest_weight(value, self._weights_shaped[_sizes(value.shape)])
                scope = self._weight_scopes[owner.index] if owner else scope
            return LiveBuffer(resident.bytes, resident.shape, category, location, scope, name)
        port = self.arguments[resident.argument]
        role, scope = self.roles[port], _scope_named(port.name)
        if role is Role.OPTIMIZER_STATE:
            scope = self._scope_of_state(port) or scope
        category = _CATEGORIES.get(role, OTHER)
        return LiveBuffer(
            resident.bytes,
            resident.shape,
            category,
            str(port.location),
            scope,
            f"arg {port.index}" + f" ({port.name})" * bool(port.name),
        )

    def _scope_of_state(self, port: Port) -> str:
        """State goes with the weight whose name ends in the most of its own keys, or else with the
        nearest."""
        keys = _keys_of(port)
        runs = (keys[start:end] for start in range(len(keys)) for end in range(len(keys), start + 1, -1))
        named = next(filter(None, map(self._weights_by_ending.get, runs)), None)
        weight = named or self.roles.nearest_weight(port.value)
        return self._weight_scopes[weight.index] if weight else ""

    @cached_property
    def _weights_by_ending(self) -> dict[tuple[str, ...], Port]:
        names = ((self.arguments[index], _keys_of(self.arguments[index])) for index in self._weight_scopes)
        return {keys[start:]: port for port, keys in names for start in range(len(keys))}

    def _category(self, resident: Resident) -> str:
        sources, value = int(resident.sources, 16), self.value(resident.tags)
        if sources & self._bits[Role.DATA]:
            is_like_a_weight = value is not None and _sizes(value.shape) in self._weights_shaped
            if value is None or not is_like_a_weight or self.roles.feeds_a_matmul(value):
                return ACTIVATIONS
            return OPTIMIZER_STATE if sources & self._bits[Role.OPTIMIZER_STATE] else GRADIENTS
        return next((name for role, name in _CATEGORIES.items() if sources & self._bits[role]), OTHER)


def _keys_of(port: Port) -> tuple[str, ...]:
    return tuple(_KEY.findall((port.name or "").partition(" .. ")[0]))


def _scope_named(name: str | None) -> str:
    """`params['layers'][3]['kernel']` is in `params.layers.3`."""
    first, is_stacked, _ = (name or "").partition(" .. ")
    keys = _KEY.findall(first)
    scope = ".".join(keys[:-1] if keys[1:] and keys[-1] in _LAST_KEYS else keys)
    return module_of(scope) if is_stacked else scope


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))
