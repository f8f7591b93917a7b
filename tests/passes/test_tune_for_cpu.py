"""Each form computes what the op did. The operands are small integers, so that no sum is rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import hlopass

FLOATS = st.sampled_from([np.float32, jnp.bfloat16])
PASSES = st.sampled_from(["tune-for-cpu{strict-library}", "tune-for-cpu{strict-library=false}"])


def integers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def tuned(function, *arrays, passes="tune-for-cpu"):
    """Assert that the pass keeps the function's results, and return the module that it makes."""
    before = hlopass.jax.export(function, arrays, platform="cpu")
    after = hlopass.run(before, f"inline,{passes}", target="cpu")
    wide = [array.astype(np.float32) if array.dtype == jnp.bfloat16 else array for array in arrays]
    in_float32 = hlopass.compile(hlopass.jax.export(function, wide, platform="cpu"), cache=False)
    results = hlopass.compile(after, cache=False)(*arrays)
    for result, expected in zip(results, in_float32(*wide), strict=True):
        np.testing.assert_array_equal(
            np.asarray(result, float), np.asarray(expected.astype(result.dtype), float)
        )
    return after


@settings(max_examples=25)
@given(st.data(), st.integers(1, 3), FLOATS, PASSES)
def test_a_convolution_and_its_gradients(data, rank, dtype, passes):
    def numbers(least, most):
        return data.draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    groups, inputs, outputs = data.draw(
        st.sampled_from([(1, 3, 20), (1, 18, 5), (6, 1, 1), (3, 1, 2), (2, 3, 4)])
    )
    places = "HWD"[:rank]
    layout = data.draw(st.sampled_from([f"NC{places}", f"N{places}C"]))
    sizes = {
        "N": data.draw(st.integers(1, 3)),
        "C": groups * inputs,
        **dict(zip(places, numbers(7, 36 // rank))),
    }
    x, kernel = (
        integers([sizes[dim] for dim in layout], dtype),
        integers((groups * outputs, inputs, *numbers(1, 3)), dtype),
    )
    window = numbers(1, 3), list(zip(numbers(-1, 2), numbers(-1, 2))), numbers(1, 2), numbers(1, 2)

    def step(x, kernel):
        y, pull_back = jax.vjp(
            lambda *both: lax.conv_general_dilated(*both, *window, (layout, f"OI{places}", layout), groups),
            x,
            kernel,
        )
        return y, pull_back(integers(y.shape, y.dtype, 1))

    tuned(step, x, kernel, passes=passes)


def test_patches_that_would_be_huge_are_not_made():
    x, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((64, 64, 224, 224), (64, 64, 3, 3)))
    module = hlopass.jax.export(
        lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"), (x, kernel), platform="cpu"
    )
    after = hlopass.run(module, "tune-for-cpu")
    assert after.find("stablehlo.convolution") and not after.find("stablehlo.gather")


@settings(max_examples=30)
@given(st.data(), FLOATS, PASSES)
def test_a_matmul(data, dtype, passes):
    sizes = {name: data.draw(st.sampled_from([1, 3, 24])) for name in "bmn"} | {
        "k": 170,
        "j": 2,
        "l": 1,
        "o": 9,
    }
    orders = ("".join(data.draw(st.permutations(names))) for names in ("bmkjl", "bnokj", "bmnol"))
    left, right, result = orders
    arrays = (integers([sizes[name] for name in names], dtype) for names in (left, right))
    tuned(lambda x, y: jnp.einsum(f"{left},{right}->{result}", x, y), *arrays, passes=passes)


@settings(max_examples=30)
@given(
    st.data(), st.sampled_from([(9001, 3), (3, 17, 1, 40), (2, 16400), (640, 5, 2), (37, 2, 37), (70, 8, 8)])
)
def test_a_reduction(data, shape):
    combine, dtype = data.draw(
        st.sampled_from(
            [
                (lax.add, np.float32),
                (lax.add, jnp.bfloat16),
                (lax.max, jnp.bfloat16),
                (lax.min, np.int8),
                (lax.bitwise_or, np.int32),
            ]
        )
    )
    order, dims = (
        data.draw(st.permutations(range(len(shape)))),
        data.draw(st.sets(st.sampled_from(range(len(shape))))),
    )
    initial = 0 if combine is lax.add else 1
    tuned(
        lambda x: lax.reduce(x.transpose(order), x.dtype.type(initial), combine, sorted(dims)),
        integers(shape, dtype),
    )


@pytest.mark.parametrize("length", [17, 32, 79])
def test_short_rows_are_reduced_as_vectors(length):
    after = tuned(lambda x: (x.sum(1), x.max(1)), integers((100, length)))
    assert sum(op.result.shape == (100, 8) for op in after.find("stablehlo.reduce")) == 2


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 4)), min_size=2, max_size=3), FLOATS)
def test_the_gradients_of_slices(starts_and_widths, dtype):
    def gradient(x):
        slices = [(start, start + width) for start, width in starts_and_widths]
        y, pull_back = jax.vjp(lambda x: [x[..., start:end] for start, end in slices], x)
        return pull_back(y)

    tuned(gradient, integers((2, 23, 16), dtype))


@pytest.mark.parametrize("widths", [(1, 2), (8, 8), (5, 1, 3)])
def test_the_gradients_of_neighbouring_slices_are_joined(widths):
    def gradient(x):
        ends = np.cumsum(widths)
        y, pull_back = jax.vjp(lambda x: [x[..., end - width : end] for end, width in zip(ends, widths)], x)
        return pull_back([piece * piece for piece in y])

    assert tuned(gradient, integers((1, 23, sum(widths)))).find("stablehlo.concatenate")


def test_a_widened_maximum_keeps_nans_and_the_first_of_equals():
    def pooled(x):
        def larger(first, second):
            return jax.tree.map(lambda *both: lax.select(second[0] > first[0], *both[::-1]), first, second)

        places, window = lax.broadcasted_iota(np.int32, x.shape, 1), ((1, 3, 1), (1, 2, 1), "VALID")
        least = np.array(-np.inf, x.dtype)
        largest = lax.reduce_window(jnp.maximum(x, 0), least, lax.max, *window)
        return largest, lax.reduce_window((x, places), (least, np.int32(0)), larger, *window)

    x = integers((2, 9, 16), jnp.bfloat16)
    x[0, 2] = np.nan
    tuned(pooled, x)


def test_a_long_sum_keeps_its_precision():
    x = np.full(1 << 24, 0.1, np.float32)
    module = hlopass.run(hlopass.jax.export(jnp.sum, [x], platform="cpu"), "inline,tune-for-cpu")
    np.testing.assert_allclose(hlopass.compile(module, cache=False)(x)[0], 0.1 * len(x), rtol=1e-4)


@pytest.mark.parametrize("shape", [(1000, 1), (512, 2), (300,)])
def test_a_short_sum_of_bfloat16_does_not_stall(shape):
    ones = np.ones(shape, jnp.bfloat16)
    tuned(lambda x: lax.reduce(x, np.zeros((), x.dtype), lax.add, [0]), ones)
    tuned(lambda x: x.T @ x, ones)


@pytest.mark.parametrize(
    "total", [jnp.sum, lambda x: jnp.vdot(jnp.ones_like(x) + 0 * x, x)], ids=["sum", "vdot"]
)
def test_a_long_complex_sum_does_not_drift(total):
    x = np.full(1 << 22, 0.1 + 0.1j, np.complex64)
    np.testing.assert_allclose(
        hlopass.jax.jit(total, pipeline="tune-for-cpu")(x), jax.jit(total)(x), rtol=1e-3
    )


def test_a_padded_window_counts_its_start_as_xla_does():
    tuned(lambda x: lax.reduce_window(x, 5.0, lax.add, (1, 3, 3), (1, 1, 1), "SAME"), integers((2, 4, 4)))


@pytest.mark.parametrize("pipeline", ["bridge", "tune-for-cpu"])
def test_a_barrier_in_a_tiny_loop_compiles(pipeline):
    def doubled(x):
        return lax.fori_loop(0, 3, lambda _, y: sum(lax.optimization_barrier((y, y))), x)

    assert hlopass.jax.jit(doubled, pipeline=pipeline)(np.float32(1)) == 8


def test_a_masked_maximum_keeps_nans_and_empty_rows():
    x, mask = integers((40, 64)), integers((40, 64), seed=1) > 0
    x[1], mask[2] = np.nan, False
    tuned(lambda x, mask: jnp.where(mask, x, -np.inf).max(1), x, mask)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_transposes_between_convolutions_cancel(dtype):
    def block(x, kernel, bias):
        y = jnp.maximum(lax.conv(x, kernel, (1, 1), "SAME") + bias[:, None, None], 0)
        y = lax.reduce_window(jnp.minimum(y, 2), -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
        return lax.conv(jnp.concatenate([y[:, 3:], y[:, :3]], 1), kernel, (1, 1), "SAME").sum(
            (2, 3), np.float32
        )

    after = tuned(block, *(integers(shape, dtype) for shape in ((2, 5, 24, 24), (5, 5, 1, 3), (5,))))
    transposed = {
        op.operands[0].shape for op in after.find("stablehlo.transpose") if len(op.result.shape) == 4
    }
    assert transposed == {(2, 5, 24, 24), (5, 5, 1, 3)} and not after.find("stablehlo.reduce_window")


def test_a_group_that_needs_its_transpose_keeps_it():
    tuned(lambda x: (y := x * 2) + y.transpose(0, 2, 1), integers((2, 70, 70)))


def test_short_rows_are_flattened():
    def update(weight, gradient, rate):
        clipped = jnp.clip(gradient, -1, 1)
        return weight - rate * clipped, (clipped * clipped).sum(), (clipped * weight).sum(0)

    after = tuned(update, integers((64, 32, 3, 3)), integers((64, 32, 3, 3), seed=1), np.float32(2))
    assert after.find("stablehlo.subtract")[0].result.shape == (64 * 32 * 9,)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_scatter_still_drops_what_is_out_of_range(dtype):
    numbers = lax.ScatterDimensionNumbers((), (1,), (1,), (0, 2), (0, 2))
    arrays = integers((3, 2, 5), dtype), integers((3, 7, 5, 1), np.int32), integers((3, 7, 5), dtype)
    after = tuned(lambda *arrays: lax.scatter_add(*arrays, numbers, mode="drop"), *arrays)
    assert after.find("stablehlo.scatter")[0].result.shape == (30,)


@settings(max_examples=15)
@given(st.permutations([0, 1, 2]), st.integers(0, 2), st.booleans(), FLOATS)
def test_slices_along_the_last_dimension_move_as_rows(order, place, has_two_indices, dtype):
    """Some indices are out of range: a gather clamps them, and a scatter drops them."""
    indexed = (3, order[0]) if has_two_indices else (3,)
    x, indices = integers((4, 5, 6, 3), dtype), 2 * integers((40, len(indexed)), np.int32)
    sizes = [1 if dim in indexed else size - (dim == order[1]) for dim, size in enumerate(x.shape)]
    within = tuple(dim for dim in range(5 - len(indexed)) if dim != place)

    def there_and_back(x, indices):
        slices = lax.gather(
            x,
            indices,
            lax.GatherDimensionNumbers(within, tuple(sorted(indexed)), indexed),
            sizes,
            mode="clip",
        )
        numbers = lax.ScatterDimensionNumbers(within, tuple(sorted(indexed)), indexed)
        return slices, lax.scatter_add(x, indices, slices, numbers, mode="drop")

    after = tuned(there_and_back, x, indices)
    has_long_rows = np.prod(sizes) >= 16
    for op in after.find("stablehlo.gather", "stablehlo.scatter"):
        assert (op.operands[0].shape[0] == 3) == has_long_rows


def test_a_stored_array_is_not_computed_again_for_its_other_readers():
    after = tuned(lambda x, w: ((y := jnp.abs(x)).sum(0), y @ w), integers((64, 64)), integers((64, 32)))
    [reshape] = after.find("stablehlo.abs")[0].result.users
    assert [user.name for user in reshape.result.users] == ["stablehlo.optimization_barrier"]


def test_only_a_tuned_module_gets_the_compiler_options(tmp_path):
    """XLA cuts a long sum into windows, unless it is told not to."""
    module = hlopass.jax.export(lambda x: x.sum(1), [integers((8, 4096), np.int32)], platform="cpu")
    for name, candidate in {"plain": module, "tuned": hlopass.run(module, "tune-for-cpu")}.items():
        hlopass.compile(candidate, options={"xla_dump_to": str(tmp_path / name)})
        [dump] = (tmp_path / name).glob("*cpu_after_optimizations.txt")
        assert ("reduce-window" in dump.read_text()) == (name == "plain" or jax.__version_info__ < (0, 10, 2))
