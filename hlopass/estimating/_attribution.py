"""The names that the model's author would use for the compiler's buffers and instructions.

A *tag* is an op's number. It is written as the op's location, which alone survives XLA, as `op_name`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hlopass.analysis import Dataflow, Role, Step
from hlopass.dialects import ir
from hlopass.estimating._figures import LiveBuffer, module_of
from hlopass.estimating.dumps import TAG_PREFIX, Resident, Tags
from hlopass.ir import Module, Op, Port, Value, has_dtype, location_name, name_keys
from hlopass.sharding import sharding_of

WEIGHTS, OPTIMIZER_STATE = "weights", "optimizer state"
GRADIENTS, ACTIVATIONS, OTHER = "gradients", "activations", "other"
_CATEGORIES = {Role.WEIGHT: WEIGHTS, Role.OPTIMIZER_STATE: OPTIMIZER_STATE}
_JITTED = re.compile(r"^(jit\([\w<>]*\)(/|$))+")
_SIZES = re.compile(r"(?<=[\[,])\d+")
_PACKAGE = Path(__file__).parents[1]
_LAST_KEYS = ("weight", "bias", "kernel", "scale", "embedding")


def tagged_copy(module: Module) -> Module:
    copy, numbers = module.copy(), itertools.count()
    copy._relocate(lambda _: ir.Location.name(f"{TAG_PREFIX}{next(numbers)}", context=copy.context))
    return copy


def tag_of(op: Op) -> int | None:
    name = location_name(op.raw.location) or ""
    return int(name.removeprefix(TAG_PREFIX)) if name.startswith(TAG_PREFIX) else None


def numbering_of(module: Module) -> str:
    """Return a text that is the same for two equal modules only if their ops have the same numbers too."""
    flows = (Dataflow.of(function) for function in module.functions if function.has_body)
    return repr([([op.name for op in flow.ops], flow.operands) for flow in flows])


class ModelPlace(NamedTuple):
    """Where in the model something is: its source line, and its module."""

    location: str
    scope: str


class Attribution:
    """Finds the op, the place, the category and the layer of what a ledger names by number."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.step = Step.of(module)
        self.arguments = module.main.inputs
        with module.main.batch():  # So that each port's attributes are fetched once.
            self._scopes = [_scope_named(port.name or "") for port in self.arguments]
        self._ops = module.find()
        self._places: dict[Tags, ModelPlace] = {}
        self._bits = {
            role: sum(1 << port.index for port in self.arguments if self.step.role(port) is role)
            for role in Role
        }
        self._weights = [port for port in self.arguments if self.step.role(port) is Role.WEIGHT]
        self._weights_shaped: dict[tuple[int, ...], list[Port]] = {}
        for port in self._weights:  # Without its first dimension, a stack has one layer's shape.
            shapes = (port.value.shape, _shape_on_a_device(port))
            for sizes in {_sizes(shape[start:]) for shape in shapes for start in (0, 1)} - {()}:
                self._weights_shaped.setdefault(sizes, []).append(port)

    def op(self, tags: Tags) -> Op | None:
        return self._ops[tags[-1]] if tags and tags[-1] < len(self._ops) else None

    def value(self, tags: Tags) -> Value | None:
        """Return the op's largest result."""
        op = self.op(tags)
        results = [result for result in op.results if has_dtype(result.type)] if op else []
        return max(results, key=lambda result: math.prod(result.shape), default=None)

    def tags_of(self, resident: Resident) -> Tags:
        """Return the tags of the op that makes a buffer. XLA may have given it a loop's, or its counter's."""
        op, value, shape = self.op(resident.tags), self.value(resident.tags), _shape_of(resident)
        if op and op.name == "stablehlo.while":
            carried = (state for state in op.regions[1].returned if _could_be_sharded_to(state, shape))
            if maker := next((state.producer for state in carried if state.producer), None):
                return (*resident.tags[:-1], self._ops.index(maker))
        return () if value is not None and not value.shape and _sizes(shape) else resident.tags

    def place(self, tags: Tags) -> ModelPlace:
        if tags not in self._places:
            op, value = self.op(tags), self.value(tags)
            # The tags before the last are those of calls, or of ops that XLA has merged with this one.
            calls = (self._ops[tag] for tag in tags[:-1] if self._ops[tag].references)
            ops = [*map(_in_the_model, calls), _in_the_model(op)] if op else []
            scope = _JITTED.sub("", "/".join(dict.fromkeys(filter(None, (link.scope for link in ops)))))
            if not scope and value is not None and (weight := self.step.nearest_weight(value)):
                scope = self._scopes[weight.index]
            if op and self._stacks_layers(op):
                scope = module_of(scope)
            self._places[tags] = ModelPlace(str(ops[-1].location) if ops else self.module.source, scope)
        return self._places[tags]

    def buffer(self, resident: Resident) -> LiveBuffer:
        """Describe a buffer of the compiler's in the model's terms."""
        if resident.argument is None:
            return self._temporary(resident)
        port = self.arguments[resident.argument]
        weight = self._weight_of(port)
        return LiveBuffer(
            resident.bytes,
            resident.shape,
            _CATEGORIES.get(self.step.role(port), OTHER),
            str(port.location),
            self._scopes[weight.index] or self._scopes[port.index],
            f"arg {port.index} ({port.name})" if port.name else f"arg {port.index}",
            self.step.layer_of(weight),
        )

    def _temporary(self, resident: Resident) -> LiveBuffer:
        """Describe a buffer that the step computes. It is in the layer of the nearest weight."""
        tags = self.tags_of(resident)
        op, value, (location, scope) = self.op(tags), self.value(tags), self.place(tags)
        name = (op.target or op.name.removeprefix("stablehlo.")) if op else ""
        alike = self._weights_like(resident, value)
        category = self._category(resident, value, is_like_a_weight=bool(alike))
        weight, sources = None, int(resident.sources, 16)
        if value is None and sources.bit_count() == 1 and category != ACTIVATIONS:
            weight = self._weight_of(original := self.arguments[sources.bit_length() - 1])
            scope, name = self._scopes[weight.index], f"copy of arg {original.index}"
        elif value is None and category != ACTIVATIONS:
            scope = _common_scope([self._scopes[port.index] for port in alike])
        elif value is not None and alike and category in (GRADIENTS, OPTIMIZER_STATE):
            weight = self.step.nearest_weight(value, alike)
            scope = self._scopes[weight.index] if weight else scope
        elif value is not None:
            weight = self.step.nearest_weight(value)
        layer = self.step.layer_of(weight) if weight else ""
        if op and self._stacks_layers(op):
            layer = re.sub(r"\d+$", "*", layer)
        return LiveBuffer(resident.bytes, resident.shape, category, location, scope, name, layer)

    def _weight_of(self, port: Port) -> Port:
        """Return the argument itself or, for an optimizer's state, the weight that it belongs to.

        That is the one whose name ends in the most of the state's own keys, or else the nearest.
        """
        if self.step.role(port) is not Role.OPTIMIZER_STATE:
            return port
        keys = name_keys(port.name or "")
        runs = (keys[start:end] for start in range(len(keys)) for end in range(len(keys), start + 1, -1))
        named = next(filter(None, map(self._weights_by_ending.get, runs)), None)
        return named or self.step.nearest_weight(port.value) or port

    @cached_property
    def _weights_by_ending(self) -> dict[tuple[str, ...], Port]:
        names = ((port, name_keys(port.name or "")) for port in self._weights)
        return {keys[start:]: port for port, keys in names for start in range(len(keys))}

    def _stacks_layers(self, op: Op) -> bool:
        """Whether the op makes a stack for a loop over layers. A kernel's own loop has only one scope."""
        if op.name == "stablehlo.concatenate":
            readers = (user for user in op.result.users if user.name == "stablehlo.dynamic_slice")
            return any(reader.parent in self._loops_over_modules for reader in readers)
        is_filling = op.name == "stablehlo.dynamic_update_slice" and not op.operands[0].producer
        return is_filling and op.parent in self._loops_over_modules

    @cached_property
    def _loops_over_modules(self) -> set[Op]:
        loops = (op for op in self._ops if op.name == "stablehlo.while")
        return {loop for loop in loops if len({op.scope for op in loop.regions[1].ops}) > 1}

    def _weights_like(self, resident: Resident, value: Value | None) -> list[Port]:
        """Return the weights whose shape a buffer has. With no value, only its shape on a device is known."""
        if value is not None:
            return self._weights_shaped.get(_sizes(value.shape), [])
        sizes = _sizes(_shape_of(resident))
        # A matrix with a row for each token may as well be an activation.
        is_doubtful = len(sizes) < 3 and not self._token_counts.isdisjoint(sizes)
        return [] if is_doubtful else self._weights_shaped.get(sizes, [])

    @cached_property
    def _token_counts(self) -> set[int]:
        shapes = [_shape_on_a_device(port) for port in self.arguments if self.step.role(port) is Role.DATA]
        return {math.prod(shape[:end]) for shape in shapes for end in (1, 2)}

    def _category(self, resident: Resident, value: Value | None, *, is_like_a_weight: bool) -> str:
        sources = int(resident.sources, 16)
        if not sources & self._bits[Role.DATA]:
            return next((name for role, name in _CATEGORIES.items() if sources & self._bits[role]), OTHER)
        if value is not None and self.step.feeds_a_matmul(value):
            return ACTIVATIONS
        if not is_like_a_weight and not (value is not None and self._is_a_weights_gradient(value)):
            return ACTIVATIONS
        return OPTIMIZER_STATE if sources & self._bits[Role.OPTIMIZER_STATE] else GRADIENTS

    def is_between_activations(self, product: Value) -> bool:
        """Whether all that a value is computed from depends on data."""
        op = product.producer
        return op is not None and all(self.step.depends_on(operand, Role.DATA) for operand in op.operands)

    def _is_a_weights_gradient(self, value: Value) -> bool:
        """Whether a product of two activations has a weight's size. Its heads may be a dimension apart."""
        product, count = value.produced_by("stablehlo.dot_general"), math.prod(value.shape)
        if product is None or not self.is_between_activations(value):
            return False
        return any(math.prod(sizes) == count for sizes in self._weights_shaped)


def _in_the_model(op: Op) -> Op:
    """Return the op or, if a pass emitted it and so it is located in hlopass, the model's op before it."""
    found: Op | None = op
    while found and Path(found.location.file).is_relative_to(_PACKAGE):
        found = _feeding(found)
    return found or op


def _feeding(op: Op) -> Op | None:
    """Return the op that computes this one's first array, or else the manual region around it."""
    # An update reads its stack first, and then the row.
    for value in op.operands[1:] if op.name == "stablehlo.dynamic_update_slice" else op.operands:
        if loop := value.produced_by("stablehlo.while"):
            return loop.regions[1].returned[value.index].producer
        if value.producer and has_dtype(value.type) and value.shape:
            return value.producer
    return op.parent if op.parent and op.parent.name == "sdy.manual_computation" else None


def _shape_of(resident: Resident) -> list[int]:
    return list(map(int, _SIZES.findall(resident.shape)))


def _could_be_sharded_to(value: Value, shape: Sequence[int]) -> bool:
    if not has_dtype(value.type) or len(value.shape) != len(shape):
        return False
    return all(part and whole % part == 0 for whole, part in zip(value.shape, shape))


def _shape_on_a_device(port: Port) -> tuple[int, ...]:
    sharding = sharding_of(port)
    return sharding.shard_shape(port.value.shape) if sharding else port.value.shape


def _common_scope(scopes: Sequence[str]) -> str:
    levels = zip(*(scope.split(".") for scope in scopes))
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _scope_named(name: str) -> str:
    """Return the scope of an argument: `params['layers'][3]['kernel']` is in `params.layers.3`."""
    keys = name_keys(name)
    scope = ".".join(keys[:-1] if keys[1:] and keys[-1] in _LAST_KEYS else keys)
    return module_of(scope) if " .. " in name else scope


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))
