"""Each dimension that an op claims can be cut is run both whole and in chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlopass
from hlopass.analysis import Dimensions, Trait, Treatment, ops_with
from hlopass.analysis._cuts import RULES, cuts_of, rule_name
from hlopass.rewrite import chunking_obstacle, in_chunks
from support import execute

FOLLOWED = ["stablehlo.reshape", "stablehlo.optimization_barrier", "func.call"]
"""`Dimensions` follows a dimension through these, so they claim some without a rule."""


def traced(function, *shapes):
    """A shape in a list stands for integers."""
    types = [jax.ShapeDtypeStruct(tuple(each), "i4" if isinstance(each, list) else "f4") for each in shapes]
    return lambda: hlopass.jax.export(function, types, platform="tpu")


def written(name, operands, results, attributes=""):
    operands, results = ([f"tensor<{each}>" for each in side.split()] for side in (operands, results))
    given = ", ".join(f"%x{at}" for at in range(len(operands)))
    arguments = ", ".join(f"%x{at}: {each}" for at, each in enumerate(operands))
    returned, types = ", ".join(f"%y#{at}" for at in range(len(results))), ", ".join(results)
    return lambda: hlopass.parse(f"""
        func.func @main({arguments}) -> ({types}) {{
          %y:{len(results)} = "{name}"({given}) {{{attributes}}} : ({", ".join(operands)}) -> ({types})
          return {returned} : {types}
        }}""")


def composite(name, function, *shapes):
    return traced(lax.composite(function, name), *shapes)


def elementwise(name):
    kinds = {
        "add atan2 divide maximum minimum multiply next_after polygamma power remainder subtract zeta": "f32 f32 f32",
        "and or xor shift_left shift_right_arithmetic shift_right_logical": "i32 i32 i32",
        "count_leading_zeros not popcnt": "i32 i32",
        "is_finite is_inf is_neg_inf is_pos_inf": "f32 i1",
        "clamp fma": "f32 f32 f32 f32",
        "compare": "f32 f32 i1",
        "complex": "f32 f32 complex<f32>",
        "conj": "complex<f32> complex<f32>",
        "convert": "f32 i32",
        "select": "i1 f32 f32 f32",
    }
    attributes = {
        "compare": "comparison_direction = #stablehlo<comparison_direction LT>",
        "reduce_precision": "exponent_bits = 5 : i32, mantissa_bits = 4 : i32",
    }
    short = name.split(".")[1]
    dtypes = next((dtypes for names, dtypes in kinds.items() if short in names.split()), "f32 f32")
    *operands, result = (f"4x{each}" for each in dtypes.split())
    return written(name, " ".join(operands), result, attributes.get(short, ""))


def convolution(lhs, rhs, **groups):
    return traced(lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", **groups), lhs, rhs)


def pooled(x, window=(1, 2, 1, 1), strides=(1, 1, 2, 1), padding=((0, 0),) * 4, **dilations):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **dilations)


def attend(q, k, v, *_):
    logits = jnp.einsum("bhgqf,bhkf->bhgqk", q, k)
    return jnp.einsum("bhgqk,bhkf->bhgqf", jax.nn.softmax(logits), v), jax.nn.logsumexp(logits, -1)


def attend_backward(q, k, v, *rest):
    return jax.vjp(lambda *each: attend(*each)[0], q, k, v)[1](rest[-1])


def cross_entropy(logits, labels):
    normalizer = jax.nn.logsumexp(logits, 1)
    return normalizer - (logits * jax.nn.one_hot(labels, 6)).sum(1), normalizer


def scatter(function, *numbers, **batching):
    numbers = lax.ScatterDimensionNumbers(*numbers, **batching)
    return functools.partial(function, dimension_numbers=numbers, mode="promise_in_bounds")


def gather(sizes, *numbers, **batching):
    numbers = lax.GatherDimensionNumbers(*numbers, **batching)
    return lambda x, at: lax.gather(x, at, numbers, sizes, mode="promise_in_bounds")


def tied(function):
    """Adding the input makes the two sides of an op one dimension, whatever the op does along it."""
    return lambda x, *rest: function(x, *rest) + x


BOX, BY_ROW = (4, 6, 2), {"operand_batching_dims": (0,)}
RFFT = "fft_type = #stablehlo<fft_type RFFT>"
ATTENTION = [(2, 4, 2, 6, 2), (2, 4, 4, 2), (2, 4, 4, 2), [2, 4, 6], [2, 4, 4]]
SAMPLES = {
    **{name: [elementwise(name)] for name in ops_with(Trait.ELEMENTWISE)},
    "chlo.top_k": [traced(lambda x: lax.top_k(x, 2), BOX)],
    "composite hlopass.attention": [composite("hlopass.attention", attend, *ATTENTION)],
    "composite hlopass.attention_backward": [
        composite("hlopass.attention_backward", attend_backward, *ATTENTION, ATTENTION[0], (2, 4, 2, 6), ATTENTION[0])
    ],
    "composite hlopass.cross_entropy": [composite("hlopass.cross_entropy", cross_entropy, (4, 6), [4])],
    "composite hlopass.cross_entropy_backward": [
        composite(
            "hlopass.cross_entropy_backward",
            lambda x, labels, total, slope: (jnp.exp(x - total[:, None]) - jax.nn.one_hot(labels, 6)) * slope[:, None],
            *((4, 6), [4], (4,), (4,)),
        )
    ],
    **{
        f"custom_call mhlo.{name}": [
            written(
                "stablehlo.custom_call",
                "4x6xf32",
                results,
                f'call_target_name = "mhlo.{name}", mhlo.attributes = {{{attributes}}}, mhlo.version = 1',
            )
        ]
        for name, results, attributes in [
            ("erf", "4x6xf32", ""),
            ("tan", "4x6xf32", ""),
            ("topk", "4x2xf32 4x2xi32", "k = 2, largest = true"),
        ]
    },
    "func.call": [traced(jax.jit(lambda x, y: (jnp.cumsum(x, 1) * y, x.sum(2), jnp.ones_like(x))), BOX, (2,))],
    "stablehlo.bitcast_convert": [
        written("stablehlo.bitcast_convert", "4x6xf32", "4x6x2xi16"),
        written("stablehlo.bitcast_convert", "4x2xi16", "4xi32"),
    ],
    "stablehlo.broadcast_in_dim": [traced(lambda x: lax.broadcast_in_dim(x, (2, 4, 4, 6), (1, 3)), (4, 1))],
    "stablehlo.cholesky": [written("stablehlo.cholesky", "4x2x2xf32", "4x2x2xf32", "lower = true")],
    "stablehlo.concatenate": [traced(lambda x, y: jnp.concatenate([x, y, jnp.ones_like(x)], 1), BOX, BOX)],
    "stablehlo.convolution": [
        convolution((4, 6, 8), (2, 6, 2)),
        convolution((4, 4, 8), (4, 2, 2), feature_group_count=2),
        convolution((4, 6, 8), (4, 6, 2), batch_group_count=2),
    ],
    "stablehlo.dot": [
        written("stablehlo.dot", "4x6xf32 6x2xf32", "4x2xf32"),
        written("stablehlo.dot", "6xf32 6x2xf32", "2xf32"),
    ],
    "stablehlo.dot_general": [
        traced(lambda x, y: lax.dot_general(x, y, (((2, 0), (0, 3)), ((1,), (2,)))), (4, 2, 6, 2), (6, 4, 2, 4))
    ],
    "stablehlo.dynamic_slice": [traced(lambda x, at: lax.dynamic_slice(x, [at] * 3, (4, 2, 2)), BOX, [])],
    "stablehlo.dynamic_update_slice": [
        traced(lambda x, y, at: lax.dynamic_update_slice(x, y, [at] * 3), BOX, (4, 2, 2), []),
        traced(lambda x: lax.dynamic_update_slice(x, jnp.zeros((4, 2, 2)), [0, 1, 0]), BOX),
    ],
    "stablehlo.fft": [  # jaxlib 0.7.1 aborts on an FFT in a loop over smaller arrays.
        written("stablehlo.fft", "4x64x2xf32", "4x64x2xcomplex<f32>", f"{RFFT}, fft_length = array<i64: 2>"),
        written("stablehlo.fft", "4x64x2xf32", "4x64x2xcomplex<f32>", f"{RFFT}, fft_length = array<i64: 64, 2>"),
    ],
    "stablehlo.gather": [
        traced(gather((1, 6, 1), (2, 3), (0,), (0,)), BOX, [4, 2, 1]),
        traced(tied(gather((1, 6, 2), (1, 2), (0,), (0, 1))), BOX, [4, 2]),
        traced(gather((1, 1, 2), (2,), (1,), (1,), start_indices_batching_dims=(1,), **BY_ROW), BOX, [2, 4, 1]),
    ],
    "stablehlo.iota": [traced(lambda x: x * lax.broadcasted_iota("f4", BOX, 1), BOX)],
    "stablehlo.optimization_barrier": [
        traced(lambda x, y: lax.optimization_barrier((x, y, jnp.ones_like(x))), BOX, (2,))
    ],
    "stablehlo.pad": [
        traced(lambda x: lax.pad(x, 1.0, [(0, 0, 0), (0, 2, 0), (0, 0, 2)]), BOX),
        traced(tied(lambda x: lax.pad(x, 1.0, [(0, 0, 0), (1, -1, 0), (0, -1, 1)])), BOX),
    ],
    "stablehlo.reduce": [
        traced(lambda x: x.sum((0, 2)), BOX),
        traced(lambda x, y: lax.reduce((x, y), (0.0, 0.0), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (1,)), BOX, BOX),
        traced(lambda x: lax.reduce(x, 5.0, lambda a, b: a + b, (1,)), BOX),
    ],
    "stablehlo.reduce_window": [
        traced(pooled, (4, 6, 4, 2)),
        traced(tied(lambda x: pooled(x, (1, 1, 1), (1, 1, 2), [(0, 0), (1, -1), (1, 0)], base_dilation=(1, 1, 2))), BOX),
    ],
    "stablehlo.reshape": [
        traced(lambda x: x.reshape(2, 12, 2), BOX),
        traced(tied(lambda x: x.reshape(12, 8).T), (8, 12)),
        traced(lambda x: x.reshape(16) + x.T.reshape(16), (4, 4)),
    ],
    "stablehlo.reverse": [traced(tied(lambda x: lax.rev(x, (1,))), BOX)],
    "stablehlo.scatter": [
        traced(scatter(lax.scatter_add, (1, 2), (0,), (0,)), BOX, [4, 1], BOX),
        traced(scatter(lax.scatter_max, (1, 2), (0,), (0,)), BOX, [2, 1], (2, 2, 2)),
        traced(scatter(lax.scatter, (0, 1, 2), (), (1,)), BOX, [1], (4, 2, 2)),
        traced(scatter(lax.scatter_add, (2,), (1,), (1,), scatter_indices_batching_dims=(1,), **BY_ROW), BOX, [2, 4, 1], (2, 4, 2)),
        traced(tied(lambda x, at: scatter(lax.scatter_add, (1, 2), (0,), (0,))(jnp.zeros(BOX), at, x)), BOX, [4, 1]),
    ],
    "stablehlo.select_and_scatter": [traced(lambda x, y: jax.vjp(pooled, x)[1](y), (4, 6, 4, 2), (4, 5, 2, 2))],
    "stablehlo.slice": [traced(lambda x: lax.slice(x, (0, 2, 0), BOX), BOX), traced(lambda x: lax.slice(x, (0, 0, 0), BOX, (2, 1, 1)), BOX)],
    "stablehlo.sort": [traced(lambda x, y: lax.sort((x, y), 1), BOX, BOX)],
    "stablehlo.transpose": [traced(lambda x: x.transpose(2, 0, 1), BOX)],
    "stablehlo.triangular_solve": [
        traced(lambda x, y: lax.linalg.triangular_solve(x, y, left_side=True, unit_diagonal=True), (4, 2, 2), (4, 2, 6))
    ],
}  # fmt: skip


def arrays_for(module):
    """Integers are valid indices, and floats are in the domain of most functions."""
    random = np.random.default_rng(0)
    values = [port.value for port in module.main.inputs]
    return [
        np.asarray(random.uniform(0, 4 if each.dtype.kind == "i" else 2, each.shape) - (each.dtype == bool))
        .clip(0)
        .astype(each.dtype)
        for each in values
    ]


def dimensions_of(module, name):
    """Return the op, and each dimension of its operands and results."""
    op = next(op for op in module.main.ops if rule_name(op) == name)
    found = Dimensions.of(module)
    values = (*op.operands, *op.results)
    return op, list(dict.fromkeys(each for value in values for parts in found[value] for each in parts))


def is_claimed(op, dimension):
    return Dimensions.of(op.module).treatment(op, dimension) in (Treatment.KEPT, Treatment.REDUCED)


def places_of(op, dimension):
    dimensions = Dimensions.of(op.module)
    return [dimensions.operand_places(op, dimension, at) for at in range(len(op.operands) + len(op.results))]


@pytest.mark.parametrize("name", sorted([*RULES, *FOLLOWED]))
def test_each_claim_holds_when_the_op_is_run_in_chunks(name):
    tried = 0
    for sample in SAMPLES[name]:
        try:
            whole = sample()
        except hlopass.HlopassError as error:
            if "unregistered operation" in str(error):
                pytest.skip(f"this jaxlib has no {name}")
            raise
        arrays = arrays_for(whole)
        expected = execute(whole, *arrays)
        op, dimensions = dimensions_of(whole, name)
        for index, dimension in enumerate(dimensions):
            if dimension.size % 2 or not is_claimed(op, dimension) or chunking_obstacle(op, dimension):
                continue
            module = whole.copy()
            copy, own = dimensions_of(module, name)
            in_chunks([copy], own[index], 2, interleave=index % 2 == 1)
            module.verify()
            for actual, wanted in zip(execute(module, *arrays), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5)
            tried += 1
    assert tried


@pytest.mark.parametrize("name", sorted(RULES.keys() - ops_with(Trait.ELEMENTWISE)))
def test_the_first_sample_of_an_op_reaches_all_its_cuts(name):
    module = SAMPLES[name][0]()
    op, dimensions = dimensions_of(module, name)
    reached = [places_of(op, each) for each in dimensions if is_claimed(op, each)]
    for cut in cuts_of(op):
        assert [[] if each is None else [each] for each in (*cut.operands, *cut.results)] in reached


@pytest.mark.parametrize(
    "sample",
    [
        composite("my.scale", lambda x: 2 * x, BOX),
        written("stablehlo.custom_call", "4x6xf32", "4x6xf32", 'call_target_name = "stablehlo.abs"'),
        traced(lambda x: lax.fori_loop(0, 3, lambda _, x: 2 * x, x), BOX),
    ],
)
def test_an_op_that_has_no_rule_is_never_cut(sample):
    module = sample()
    op = module.main.body.returned[0].producer
    assert all(chunking_obstacle(op, each) for [each] in Dimensions.of(module)[module.main.inputs[0].value])
