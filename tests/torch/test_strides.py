"""The way from a tensor to a view, which is found from their strides alone."""

import random

import torch

from habits import VIEWS
from hlopass.torch.recorder import way_between
from hlopass.torch.state import Geometry


def followed(tensor, way):
    starts = iter(way.starts)
    for kind, numbers in way.stages:
        if kind == "narrow":
            tensor = tensor.narrow(numbers[0], next(starts), numbers[1])
        elif kind == "every":
            tensor = tensor[(slice(None),) * numbers[0] + (slice(None, None, numbers[1]),)]
        else:
            tensor = getattr(tensor, kind)(numbers)
    return tensor


def test_a_way_gives_the_view_and_nearly_every_view_has_one():
    draw, found = random.Random(0), []
    for _ in range(3000):
        shape = [draw.choice([1, 2, 3, 4, 6, 8]) for _ in range(draw.randint(1, 4))]
        base = view = torch.rand(shape).permute(draw.sample(range(len(shape)), len(shape)))
        base = view = base[..., : draw.choice([None, None, 2])]
        for _ in range(draw.randint(1, 5)):
            view = draw.choice(VIEWS)(draw, view, draw.randrange(4))
        if view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr():
            found.append(way := way_between(Geometry.of(base), Geometry.of(view)))
            assert way is None or torch.equal(followed(base, way), view)
    assert found.count(None) < 0.02 * len(found)


def test_a_way_merges_no_dimensions_that_it_can_keep():
    base = torch.empty(2, 8, 12)
    way = way_between(Geometry.of(base), Geometry.of(base.view(2, 8, 3, 4).transpose(1, 2)[..., 2:]))
    assert way == ((("reshape", (2, 8, 3, 4)), ("narrow", (3, 2)), ("permute", (0, 2, 1, 3))), (2,))
    assert way_between(Geometry.of(base), Geometry.of(base[:, 5])).stages == (
        ("narrow", (1, 1)),
        ("reshape", (2, 12)),
    )
