import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.runtime.checking import with_nan_check
from programs import PROGRAMS, X, jitted
from support import automatic_mesh, execute, exported, unary

GOOD, BAD = np.float32([1, 2, 3, 4]), np.float32([1, 2, -3, 4])


def first_nan(module, *arrays, **options):
    """Also checks that the other results are as they were."""
    watched, error_of = with_nan_check(module, **options)
    *results, path = execute(watched, *arrays)
    for ours, theirs in zip(results, execute(module, *arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    return error_of(path)


def marked_line(function):
    lines, start = inspect.getsourcelines(function)
    return start + next(index for index, line in enumerate(lines) if "# here" in line)


def hidden(x):
    y = jnp.log(x)  # here
    return jnp.where(x > 0, y * 2, 0)


def in_a_second_call(x):
    @jax.jit
    def root(x):
        return jax.lax.sqrt(x)  # here

    return root(jnp.abs(x)) + root(x)


def in_a_branch(x):
    def root():
        return jax.lax.sqrt(x)

    return jax.lax.switch((x[0] > 0).astype(int), [lambda: jnp.log(-x), root, lambda: jnp.log(-x)])


def in_a_condition(x):
    def goes_on(index):
        return jax.lax.sqrt(x[index]) < 1.9

    return jax.lax.while_loop(goes_on, lambda index: index + 1, 0)


def in_a_composite(x):
    root = jax.lax.composite(lambda x: jnp.nan_to_num(jnp.sqrt(x)), "my.root")
    return root(x)  # here


def by_overflow(x):
    large = jnp.where(x < 0, 1e4, x)
    narrow = jax.lax.convert_element_type(large, jnp.float8_e4m3fn)  # here
    return narrow.astype("f4")


def in_a_complex_number(x):
    z = jax.lax.complex(x, jnp.maximum(x, 0))
    z = z - jnp.real(z)
    return jax.lax.div(z, z)  # here


@pytest.mark.parametrize(
    "function",
    [hidden, in_a_second_call, in_a_composite, by_overflow, in_a_complex_number],
)
def test_the_line_is_named(function):
    module = exported(function, GOOD)
    assert first_nan(module, GOOD) is None
    assert first_nan(module, BAD).location[:2] == (__file__, marked_line(function))


@pytest.mark.parametrize("function", [in_a_branch, in_a_condition])
def test_the_op_inside_control_flow_is_named(function):
    """JAX 0.7 gives such an op the line of the control flow around it."""
    module = exported(function, GOOD)
    assert first_nan(module, GOOD) is None
    [root], error = module.find("stablehlo.sqrt"), first_nan(module, BAD)
    assert error.location == root.location
    assert error.message.startswith("'stablehlo.sqrt' makes the first NaN")


def test_the_earliest_iteration_of_each_loop_is_named():
    def total(rows):
        def add(so_far, x):
            doubled = so_far * 2
            return doubled + jax.lax.log(x), None  # here

        return jax.lax.scan(lambda so_far, row: jax.lax.scan(add, so_far, row), 0.0, rows)[0]

    rows = np.stack([GOOD, BAD, -GOOD])
    error = first_nan(exported(total, rows), rows)
    assert error.location.line == marked_line(total)
    assert [note.split()[2] for note in error.notes if "iteration" in note] == ["2", "1"]


def test_scope_and_phase_are_named():
    def loss(x):
        with jax.named_scope("norm"):
            return jnp.sqrt(jnp.sum(x * x))

    error = first_nan(exported(jax.grad(loss), GOOD), 0 * GOOD)
    assert "norm" in error.message
    assert error.message.endswith("in the backward phase")


def test_an_argument_that_has_a_nan_is_named():
    error = first_nan(exported(lambda x, y: jnp.log(x) + y, GOOD, GOOD), BAD, GOOD * np.nan)
    assert error.message == "argument 1 (y) already has a NaN"


def test_a_constant_nan_counts_only_once_it_is_chosen():
    module = exported(lambda x, index: jnp.take(x, index) + jnp.var(x), GOOD, np.int32([0]))
    assert first_nan(module, GOOD, np.int32([3])) is None
    assert "'stablehlo.select'" in first_nan(module, GOOD, np.int32([4])).message
    assert "result 0" in first_nan(exported(lambda: jnp.full(3, jnp.nan))).message


def test_ops_of_one_location_count_as_one():
    module = hlopass.parse(
        unary(
            """%zero = stablehlo.constant dense<0.0> : T
            %log = stablehlo.log %x : T loc("safe_log"("model.py":1:1))
            %is = stablehlo.compare GT, %x, %zero : (T, T) -> tensor<4xi1> loc("safe_log"("model.py":1:1))
            %safe = stablehlo.select %is, %log, %zero : tensor<4xi1>, T loc("safe_log"("model.py":1:1))
            %root = stablehlo.sqrt %safe : T loc("head/sqrt (backward)"("model.py":2:1))
            %y = stablehlo.reverse %root, dims = [0] : T loc("head/sqrt (backward)"("model.py":2:1))""",
            "tensor<4xf32>",
        )
    )
    assert first_nan(module, BAD).location.line == 1
    assert first_nan(module, BAD, by_location=True) is None
    error = first_nan(module, BAD / 2, by_location=True)
    assert error.location.line == 2
    assert error.message == "'sqrt' makes the first NaN, in head, in the backward phase"


@pytest.mark.parametrize("style", ["shardy", "gspmd"])
def test_the_earliest_device_of_a_manual_region_is_named(style):
    mesh = automatic_mesh(x=4)

    def ring(x):
        def turn(_, x):
            doubled = x * 2
            shifted = jax.lax.sqrt(doubled) - 2  # here
            return jax.lax.ppermute(shifted, "x", [(index, (index + 1) % 4) for index in range(4)])

        return jax.lax.fori_loop(0, 3, turn, x)

    sharded = jax.shard_map(ring, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    step = jax.jit(sharded, in_shardings=NamedSharding(mesh, P("x")), donate_argnums=0)
    module = hlopass.run(step.trace(GOOD).lower(lowering_platforms=("cpu",)), [], sharding=style)
    assert first_nan(module, GOOD * 1e6) is None
    error = first_nan(module, np.float32([1e6, 1e6, 1, 1e6]))
    assert error.location.line == marked_line(ring)
    assert error.notes[0].startswith("in iteration 1 ")
    before, after = (hlopass.compile(each).report for each in (module, with_nan_check(module)[0]))
    assert (after.arguments, after.results[:-1]) == (before.arguments, before.results)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sharded_program_keeps_its_results(name):
    assert first_nan(hlopass.parse(jitted(name).lower(X)), X) is None
