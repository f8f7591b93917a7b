"""Random meshes, device orders and partition specs, and JAX's account of what they mean."""

import math

import jax
import numpy as np
from hypothesis import strategies as st

from hlopass.sharding import Mesh

EIGHT_DEVICES = [(8,), (2, 4), (4, 2), (2, 2, 2), (2, 1, 4)]
OTHER_COUNTS = [(1,), (6,), (2, 3), (3, 4), (2, 3, 2), (4, 4), (2, 6, 3), (3, 2, 2, 2), (4, 3, 4)]


@st.composite
def meshes(draw, shapes=EIGHT_DEVICES):
    shape = draw(st.sampled_from(shapes))
    devices = range(math.prod(shape))
    return Mesh(zip("abcd", shape), draw(st.none() | st.permutations(devices)))


@st.composite
def specs(draw, mesh, rank):
    """Each axis goes to one dimension or to none, in any order."""
    spec = [[] for _ in range(rank + 1)]
    for name in draw(st.permutations(list(mesh.shape))):
        spec[draw(st.integers(0, rank))].append(name)
    return [tuple(names) or None for names in spec[:rank]]


@st.composite
def layouts(draw, shapes=EIGHT_DEVICES):
    """A mesh, a spec, and a shape that they divide."""
    mesh, rank = draw(meshes(shapes)), draw(st.integers(0, 3))
    return mesh, draw(specs(mesh, rank)), (mesh.size,) * rank


def named_sharding(mesh, spec):
    grid = np.array(jax.devices())[list(mesh.devices)].reshape(list(mesh.shape.values()))
    return jax.sharding.NamedSharding(
        jax.sharding.Mesh(grid, tuple(mesh.shape)), jax.sharding.PartitionSpec(*spec)
    )


def slices_by_jax(named, shape):
    return {
        device.id: tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape))
        for device, index in named.devices_indices_map(shape).items()
    }
