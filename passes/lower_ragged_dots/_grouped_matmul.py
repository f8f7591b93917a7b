"""Grouped matmuls made of plain ones, which the compiler's own libraries run on any card and on a CPU.

One batched matmul may take the first rows of each group. What a group has beyond those goes through a loop, a
tile of rows at a time. That loop does not visit a group that has none, and so does not read its matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from hlopass.passes.lower_ragged_dots._forms import RaggedDot


class GroupedMatmul:
    def __init__(self, dot: RaggedDot, count: int, expected_rows: int, ends: Array) -> None:
        """`ends` has the number of the row after each group's last. Later rows count for nothing.

        There are `count` rows, of which the groups have `expected_rows` if the routing is even.
        """
        assert dot.form.rows
        self._dtype, self._count, self._ends = jnp.dtype(dot.dtype), count, jnp.minimum(ends, count)
        self._is_turned = dot.is_turned
        is_float = jnp.issubdtype(self._dtype, jnp.floating)
        self._wide = jnp.dtype("float32") if is_float and self._dtype.itemsize < 4 else self._dtype
        # For a CPU, jax 0.10 widens a whole array of bfloat16 to update a part, so loops carry bits.
        self._carried = jnp.uint16 if (dot.platform, dot.dtype) == ("cpu", "bfloat16") else self._dtype
        self._starts, even = jnp.pad(self._ends[:-1], (1, 0)), math.ceil(expected_rows / len(ends))
        self._batched, self._tile = (min(count, rows) for rows in dot.form.rows(even))
        # `estimate` counts the trips of even routing.
        self._expected_groups = min(len(ends), expected_rows) if even > self._batched else 0
        self._expected_tiles = max(1, math.ceil((even - self._batched) / self._tile))

    def product(self, rows: Array, matrices: Array) -> Array:
        if self._batched:
            by_group = jnp.matmul(self._first_of_each(rows), matrices, preferred_element_type=self._dtype)
            places = jnp.arange(self._count)
            groups = (self._ends <= places[:, None]).sum(1)
            within = places - self._starts.at[groups].get(mode="clip")
            result = by_group.at[groups, within].get(mode="fill", fill_value=0)
        else:
            result = jnp.zeros((self._count, matrices.shape[2]), self._dtype)

        # This cancels the transpose of the whole stack, so each matrix is read as the program holds it.
        held, subscripts = (matrices.mT, "rk,nk->rn") if self._is_turned else (matrices, "rk,kn->rn")

        def for_group(group: Array, result: Array) -> Array:
            matrix = held[group]

            def for_tile(start: Array, is_own: Array, result: Array) -> Array:
                tile = jnp.einsum(
                    subscripts, self._tile_of(rows, start), matrix, preferred_element_type=self._dtype
                )
                merged = jnp.where(is_own, tile.view(result.dtype), self._tile_of(result, start))
                return lax.dynamic_update_slice_in_dim(result, merged, start, 0)

            return self._over_tiles(group, for_tile, result)

        return self._over_groups(for_group, result)

    def gradient(self, left: Array, right: Array) -> Array:
        return self._outer_products(right, left).mT if self._is_turned else self._outer_products(left, right)

    def _outer_products(self, left: Array, right: Array) -> Array:
        if self._batched:
            by_group = map(self._first_of_each, (left, right))
            result = jnp.einsum("grk,grn->gkn", *by_group, preferred_element_type=self._dtype)
        else:
            result = jnp.zeros((len(self._ends), left.shape[1], right.shape[1]), self._dtype)

        def for_tile(start: Array, is_own: Array, total: Array) -> Array:
            own = (jnp.where(is_own, self._tile_of(array, start), 0) for array in (left, right))
            return total + jnp.einsum("rk,rn->kn", *own, preferred_element_type=self._wide)

        def for_group(group: Array, result: Array) -> Array:
            start = result[group].view(self._dtype) if self._batched else jnp.zeros(result.shape[1:])
            total = self._over_tiles(group, for_tile, start.astype(self._wide)).astype(self._dtype)
            return lax.dynamic_update_index_in_dim(result, total.view(result.dtype), group, 0)

        return self._over_groups(for_group, result)

    def _first_of_each(self, rows: Array) -> Array:
        """Return the rows for the batched matmul, by group, with zeros after a group's last."""
        places = self._starts[:, None] + jnp.arange(self._batched)
        return rows.at[jnp.where(places < self._ends[:, None], places, self._count)].get(
            mode="fill", fill_value=0
        )

    def _tile_of(self, rows: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, start, self._tile)

    def _over_groups(self, body: Callable[[Array, Array], Array], state: Array) -> Array:
        """Loop over the groups that have more rows than the batched matmul takes, carrying the result."""
        counts = jnp.cumsum(self._ends - self._starts > self._batched)
        state = state.view(self._carried)
        state = lax.fori_loop(0, counts[-1], lambda trip, state: body((counts <= trip).sum(), state), state)
        return set_xla_metadata(state, expected_trips=self._expected_groups).view(self._dtype)

    def _over_tiles(self, group: Array, body: Callable[[Array, Array, Array], Array], state: Array) -> Array:
        """Loop over those rows of a group. `body` gets a tile's first row, and which of its rows count."""
        first, end = self._starts[group] + self._batched, self._ends[group]

        def for_tile(trip: Array, state: Array) -> Array:
            wanted = first + trip * self._tile
            start = jnp.minimum(wanted, self._count - self._tile)
            places = start + jnp.arange(self._tile)[:, None]
            return body(start, (places >= wanted) & (places < end), state)

        state = lax.fori_loop(0, (end - first + self._tile - 1) // self._tile, for_tile, state)
        return set_xla_metadata(state, expected_trips=self._expected_tiles)
