"""Writes what a front end knows of a step into attributes, which a text dump keeps and locations do not."""

from __future__ import annotations

import re
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.analysis import Role, Trait, ops_with, phase_in_location
from hlopass.ir import LAYER, PHASE, ROLE, Function, Module, Port, has_dtype, name_keys, shape_of

# The items of such a list are alike, but run side by side within one layer.
_SIDE_BY_SIDE = re.compile(r"(expert|head)s?_?\d*$", re.IGNORECASE)


def mark_jax_step(module: Module) -> None:
    """Give JAX's weights their layers, and its matmuls and calls the phase in their name stack.

    The phase of other ops follows from theirs.
    """
    mark_layers(module.main)
    for op in module.find(*ops_with(Trait.MATMUL), "func.call", "stablehlo.composite"):
        if phase := phase_in_location(op):
            op.attributes[PHASE] = phase.value


class _Weight(NamedTuple):
    port: Port
    keys: tuple[str, ...]
    """Its path in the model's tree, such as `("layers", "3", "mlp", "weight")`."""
    shape: tuple[int, ...]


def mark_layers(main: Function) -> None:
    """Give each named weight the layer that holds it in the model's tree, such as `model.layers.3`.

    Layers are numbered siblings, of which at least two are alike, and each has at least two matrices. An item
    that is mostly made of such layers, as a ResNet's stage is, is no layer itself.
    """
    with main.batch():
        weights = [
            _Weight(port, name_keys(port.name or ""), shape_of(port.type))
            for port in main.inputs
            if has_dtype(port.type) and port.attributes.get(ROLE, Role.WEIGHT) == Role.WEIGHT
        ]
        for weight, layer in _layers_among(weights, 0):
            weight.port.attributes[LAYER] = layer


def _layers_among(weights: Sequence[_Weight], depth: int) -> list[tuple[_Weight, str]]:
    """Return those that are in a layer, each with its name. The weights share their first `depth` keys."""
    children = defaultdict[str, list[_Weight]](list)
    for weight in weights:
        if len(weight.keys) > depth + 1:
            children[weight.keys[depth]].append(weight)
    stems = {
        key: key.rstrip(string.digits)
        for key, members in children.items()
        if key[-1].isdigit() and _matrix_count(members) >= 2
    }
    kinds = Counter(
        (stem, frozenset((weight.keys[depth + 1 :], weight.shape) for weight in children[key]))
        for key, stem in stems.items()
    )
    repeated = {stem for (stem, _), count in kinds.items() if count > 1}
    found = []
    for key, members in children.items():
        if _SIDE_BY_SIDE.search(key):
            continue
        inner = _layers_among(members, depth + 1)
        is_group = 2 * _matrix_count([weight for weight, _ in inner]) > _matrix_count(members)
        if stems.get(key) in repeated and not is_group:
            inner = [(weight, ".".join(weight.keys[: depth + 1])) for weight in members]
        found += inner
    return found


def _matrix_count(weights: Sequence[_Weight]) -> int:
    return sum(len(weight.shape) >= 2 for weight in weights)
