"""The model of time, against the formulas of *How to Scale Your Model*."""

import itertools

import pytest

import hlopass
from hlopass.estimating._time import TimeModel
from hlopass.estimating.dumps import Devices, HloCollective, Transfer, Work
from hlopass.targets import Efficiency

GB = 10**9


def model(name, slices=1):
    """Return the model for chips that reach their peak rates and have no latency, and where its devices are."""
    target = hlopass.Target.parse(name, slices)
    chip = target.chip._replace(efficiency=Efficiency(), links=target.chip.links._replace(latency=0))
    on_a_torus = tuple(itertools.product(range(slices), *map(range, target.sides)))
    places = on_a_torus if chip.torus else tuple((each // 8,) for each in range(target.device_count))
    return TimeModel(target, chip, Devices(chip.kind, chip.memory, 1, places)), places


def collective(kind, group, at=0, until=0):
    return HloCollective("c", (), kind, 1, GB, tuple(group), at, until)


@pytest.mark.parametrize(
    ("target", "kind", "member", "seconds"),
    [
        # An all-gather takes V / (W * axes), where W is for both directions if the axis is a ring.
        ("v5p:4x4x4", "all-gather", lambda x, y, z: y == z == 0, 3 / 4 / 180),
        ("v5p:4x4x4", "all-gather", lambda x, y, z: z == 0, 15 / 16 / (2 * 180)),
        ("v5p:4x4x4", "all-reduce", lambda x, y, z: True, 2 * 63 / 64 / (3 * 180)),
        ("v5e:2x4", "reduce-scatter", lambda x, y: x == 0, 3 / 4 / 45),
        ("v5e:8x16", "all-gather", lambda x, y: True, 127 / 128 / (45 + 90)),
        # Half of a ring is a line, and groups that take every other chip share their links.
        ("v5p:4x4x8", "all-gather", lambda x, y, z: x == y == 0 and z < 4, 3 / 4 / 90),
        ("v5p:4x4x8", "all-gather", lambda x, y, z: x == y == 0 and z % 2 == 0, 3 / 4 / 90),
        # An all-to-all of N * b bytes in all takes N * b * max(sides) / (4 * N * W).
        ("v5p:8x8x8", "all-to-all", lambda x, y, z: True, 8 / (4 * 180)),
        ("v5p:4x4x8", "all-to-all", lambda x, y, z: True, 8 / (4 * 180)),
        ("v5e:2x4", "collective-permute", lambda x, y: x == 0, 1 / 45),
    ],
)
def test_a_collective_uses_each_axis_of_the_torus_that_it_spans(target, kind, member, seconds):
    found, places = model(target)
    group = [index for index, place in enumerate(places) if member(*place[1:])]
    assert found.collective_seconds(collective(kind, group)) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("target", "slices", "kind", "group", "seconds"),
    [
        ("h100:32", 1, "all-gather", range(8), 7 / 8 / 450),
        ("h100:32", 1, "all-gather", range(0, 32, 8), 3 / 4 / 50),
        ("h100:128", 1, "all-reduce", range(128), 2 * 15 / 16 / 400),
        ("h100:16", 1, "all-to-all", range(8), 7 / 8 / 450),
        ("h100:16", 1, "all-to-all", range(16), 1 / 2 / 50),
        ("v5e:2x2", 2, "all-gather", range(8), 1 / 2 / (4 * 3.125)),
    ],
)
def test_hosts_and_slices_talk_over_one_slower_link_for_each_chip(target, slices, kind, group, seconds):
    assert model(target, slices)[0].collective_seconds(collective(kind, group)) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("target", "dtype", "precision", "teraflops"),
    [
        ("v5e:1x1", "int8", "default", 394),
        ("v5e:1x1", "float32", "highest", 197 / 6),
        ("tpu7x:2x2x1", "float8", "default", 4610),
        ("h100:1", "float8", "default", 1979),
        ("h100:1", "float32", "default", 494),
        ("a100:1", "float32", "highest", 19.5),
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_dtype(target, dtype, precision, teraflops):
    work = Work("w", (), 1, 10**12, 0, 0, dtype, precision)
    assert model(target)[0].work_seconds(work) == pytest.approx(1 / teraflops)


@pytest.mark.parametrize(("until", "hidden"), [(1, 0), (3, 1e-3), (5, 7 / 8 / 450)])
def test_a_collective_hides_only_behind_what_runs_before_it_is_needed(until, hidden):
    work = [Work("w", (), 1, 989 * GB, 0, at) for at in (0, 2, 4)]
    time = model("h100:8")[0].step(work, [collective("all-gather", range(8), 1, until)])
    assert time.seconds == pytest.approx(3e-3 + 7 / 8 / 450 - hidden)


def test_the_two_directions_of_the_hosts_link_work_beside_the_chip_and_each_other():
    work = [Work("w", (), 1, 989 * GB, 0, at) for at in (2, 4)]
    transfers = [Transfer("t", 1, GB, is_to_host, 1, 3) for is_to_host in (True, False)]
    time, link = model("h100:1")[0].step(work, [], transfers), 1 / (64 * Efficiency().host)
    assert (time.transfer_bytes, time.bound) == (2 * GB, "transfers")
    assert (time.transfer_seconds, time.seconds) == pytest.approx((link, link + 1e-3))
