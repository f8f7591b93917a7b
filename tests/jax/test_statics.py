"""The key of a static argument changes exactly when its value does."""

import dataclasses
import functools
import gc
import weakref

import jax
import numpy as np
import pytest

import hlopass
from hlopass.kernels import static_key


@dataclasses.dataclass
class Config:
    rate: object


class Plain:
    def __init__(self, rate):
        self.rate = rate


class Slotted:
    __slots__ = ("rate",)

    def __init__(self, rate):
        self.rate = rate


class SlottedWithDict(Slotted):
    pass


def distinct_values():
    scalars = [1, 1.0, True, 1 + 0j, "1", b"1", np.float32(1), np.int32(1), 0.0, -0.0, float("nan"), None]
    wrappers = [
        lambda x: x,
        lambda x: [x],
        lambda x: (x,),
        lambda x: {"a": x},
        lambda x: {x},
        Config,
        Plain,
        Slotted,
        SlottedWithDict,
        slice,
    ]
    return [
        *(wrap(each) for wrap in wrappers for each in scalars),
        *(functools.partial(max, each) for each in scalars),
        *(np.zeros(shape, dtype) for shape in [(2,), (1, 2)] for dtype in "fi"),
        *(jax.random.key(seed) for seed in range(2)),
        np.float32,
        np.dtype("float32"),
    ]


def test_keys_are_equal_exactly_for_equal_values():
    first, second = ([static_key(each) for each in distinct_values()] for _ in range(2))
    assert first == second
    assert len({*first, *second}) == len(first)


@pytest.mark.parametrize("kind", [Config, Plain, Slotted, SlottedWithDict])
def test_a_key_sees_a_change_in_place(kind):
    config = kind(np.zeros(2))
    before = static_key(config)
    config.rate[1] = 1
    assert static_key(config) != before


def test_objects_that_hold_nothing_count_by_identity():
    first, second = object(), object()
    assert static_key(first) == static_key(first) != static_key(second)


def test_a_key_keeps_no_function_alive():
    def function():
        pass

    key, reference = static_key(function), weakref.ref(function)
    assert key == static_key(function)
    del function
    gc.collect()
    assert reference() is None


def test_what_cannot_be_compared_is_refused():
    class Opaque:
        __slots__ = ()
        __hash__ = None

    with pytest.raises(hlopass.HlopassError, match="cannot be a static argument"):
        static_key(Opaque())
