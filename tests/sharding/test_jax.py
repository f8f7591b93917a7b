"""What `NamedSharding` holds besides slices, and what it cannot hold."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from hlopass import HlopassError
from hlopass.sharding import Mesh, Sharding, from_jax, parse, to_jax
from layouts import named_sharding

MESH = Mesh({"data": 2, "model": 4}, [3, 6, 1, 4, 7, 0, 5, 2])


def test_names_order_open_dimensions_and_memory_kind_survive():
    named = named_sharding(MESH, [("model", "data"), P.UNCONSTRAINED]).with_memory_kind("pinned_host")
    sharding = from_jax(named, 2)
    assert (str(sharding), sharding.mesh) == ("[model*data, ?] in pinned_host", MESH)
    assert to_jax(sharding) == named


def test_a_sharding_that_names_no_memory_kind_is_in_device_memory():
    assert from_jax(named_sharding(MESH, ["data"]), 1) == Sharding.from_spec(MESH, ["data"])


def test_unreduced_axes_survive():
    sharding = parse('<@mesh, [{"data"}], unreduced={"model"}>', {"mesh": MESH})
    assert to_jax(sharding).spec.unreduced == {"model"}
    assert from_jax(to_jax(sharding), 1) == sharding


def test_an_abstract_mesh_has_its_devices_in_plain_order():
    named = jax.sharding.NamedSharding(jax.sharding.AbstractMesh((35, 256), ("a", "b")), P("b"))
    assert from_jax(named, 2).shard_shape([512, 3]) == (2, 3)


def test_a_mesh_over_some_of_the_devices_keeps_their_ids():
    named = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[4:]), ("a",)), P("a"))
    sharding = from_jax(named, 1)
    assert list(sharding.device_slices([8])) == [4, 5, 6, 7]
    assert sharding != parse("{devices=[4]<=[4]}")
    assert to_jax(sharding) == named


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{replicated}", "names no mesh"),
        ("{manual}", "no such form"),
        ('<mesh<["a"=8]>, [{"a", ?}]>', "JAX cannot express"),
        ("{devices=[16]<=[16]}", "needs device 8"),
    ],
)
def test_what_jax_cannot_express_is_refused(text, message):
    with pytest.raises(HlopassError, match=message):
        to_jax(parse(text))


def test_only_a_named_sharding_of_a_fitting_rank_converts():
    with pytest.raises(HlopassError, match="has no mesh"):
        from_jax(jax.device_put(0).sharding, 1)
    with pytest.raises(HlopassError, match="more entries than the rank"):
        from_jax(named_sharding(MESH, ["data", None]), 1)
