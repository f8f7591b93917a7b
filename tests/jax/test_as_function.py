"""A module called from JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.jax import as_function, export
from hlopass.sharding import Mesh as ModuleMesh
from support import EXAMPLES, run_python, unary

X = np.arange(64, dtype=np.float32).reshape(8, 8)


def jax_mesh(shape, step=1, kind=AxisType.Auto):
    grid = np.reshape(jax.devices()[::step], list(shape.values()))
    return Mesh(grid, tuple(shape), axis_types=(kind,) * len(shape))


@pytest.fixture(scope="module")
def rolling():
    """Moves columns two places on, between the devices of a permuted mesh."""

    def roll(x):
        pairs = [(index, (index + 1) % 4) for index in range(4)]
        return jax.shard_map(
            lambda x: lax.ppermute(x, "model", pairs),
            in_specs=P("data", "model"),
            out_specs=P("data", "model"),
        )(x)

    return export(roll, (X,), mesh=ModuleMesh({"data": 2, "model": 4}, [3, 6, 1, 4, 7, 0, 5, 2]))


def test_eagerly_and_in_jit_with_colliding_names():
    @jax.jit
    def helper(x):
        return x + 1

    function = as_function(export(lambda x, y: (helper(x), x * y), (X, 2.0)))

    @jax.jit
    def helper(x):  # noqa: F811  The caller's has the same name as the module's.
        return x - 5

    np.testing.assert_array_equal(function(X, 3.0), (X + 1, X * 3))
    np.testing.assert_array_equal(
        jax.jit(lambda x: helper(function(function(x, 2.0)[1], 0.0)[0]))(X), 2 * X - 4
    )
    with jax.disable_jit():
        np.testing.assert_array_equal(function(jnp.asarray(X), jnp.float32(3))[0], X + 1)


def test_a_typed_key():
    key = jax.random.key(7)
    function = as_function(export(lambda key: jax.random.bits(key, (4,)), (key,), platform="cpu"))
    np.testing.assert_array_equal(function(key), jax.random.bits(key, (4,)))


@pytest.mark.parametrize("style", ["shardy", "gspmd"])
def test_a_sharded_module_gives_a_sharded_array_that_jax_can_go_on_with(rolling, style):
    function = as_function(hlopass.run(rolling, sharding=style))
    result = function(X)
    assert result.addressable_shards[0].data.shape == (4, 2)
    np.testing.assert_array_equal(function(result + 1), np.roll(X, 4, 1) + 1)


@pytest.mark.parametrize(
    ("shape", "step", "kind"),
    [
        ({"model": 4, "data": 2}, -1, AxisType.Auto),
        ({"i": 8}, 1, AxisType.Auto),
        ({"x": 4, "y": 2}, 1, AxisType.Auto),
        ({"x": 2, "y": 4}, 1, AxisType.Explicit),
    ],
)
def test_a_sharded_module_in_a_jit_on_another_mesh(rolling, shape, step, kind):
    function, mesh = as_function(rolling), jax_mesh(shape, step, kind)
    x = jax.device_put(X, NamedSharding(mesh, P(mesh.axis_names[0])))
    np.testing.assert_array_equal(function(x) + x, np.roll(X, 2, 1) + X)
    with jax.set_mesh(mesh):
        result = jax.jit(lambda x: function(function(2 * x)))(x)
        np.testing.assert_array_equal(result + x, 2 * np.roll(X, 4, 1) + X)


def test_a_module_that_no_single_mesh_describes():
    by_rows = 'mhlo.sharding = "{devices=[8,1]0,1,2,3,4,5,6,7}"'
    body = '%y = stablehlo.negate %x {mhlo.sharding = "{devices=[8,1]3,6,1,4,7,0,5,2}"} : T'
    function = as_function(hlopass.parse(unary(body, "tensor<8x8xf32>", by_rows)))
    np.testing.assert_array_equal(function(X) + 1, 1 - X)


def test_a_sharded_module_without_arguments():
    module = export(lambda: lax.with_sharding_constraint(jnp.arange(8), P("i")), mesh={"i": 8})
    np.testing.assert_array_equal(as_function(module)(), np.arange(8))


def test_in_shard_map_a_result_varies_as_the_arguments_do(rolling):
    negate = as_function(export(jnp.negative, (X[:1],)))

    def on_rows(function, out):
        return jax.jit(jax.shard_map(function, mesh=jax_mesh({"i": 8}), in_specs=P("i"), out_specs=out))(X)

    np.testing.assert_array_equal(on_rows(lambda x: lax.psum(negate(x), "i"), P())[0], -X.sum(0))
    with pytest.raises(ValueError, match="replicat"):
        on_rows(negate, P())
    with pytest.raises(hlopass.HlopassError, match="is for 8 devices, but it is called on one shard"):
        on_rows(lambda x: as_function(rolling)(jnp.tile(x, (8, 1))), P("i"))


def test_with_shardy_off_as_torch_xla_leaves_it_and_with_lapack_calls(rolling, tmp_path):
    rolling.save(tmp_path / "rolling.mlir")
    export(jnp.linalg.cholesky, (X,), platform="cpu").save(tmp_path / "cholesky.mlir")
    code = f"""
        import jax, numpy as np, hlopass
        if jax.__version_info__ < (0, 12):
            jax.config.update("jax_use_shardy_partitioner", False)
        roll, cholesky = (hlopass.jax.as_function(hlopass.load(f"{tmp_path}/{{name}}.mlir")) for name in ("rolling", "cholesky"))
        x = 4 * np.eye(8, dtype=np.float32)
        print(np.array_equal(roll(x) + 1, np.roll(x, 2, 1) + 1), np.array_equal(cholesky(x), x / 2))"""
    assert run_python(code) == "True True\n"


@pytest.mark.parametrize(
    ("type", "arguments", "message"),
    [
        ("tensor<8xf32>", (), "the module takes 1 arguments, not 0"),
        ("tensor<8xf32>", (X,), "arg 0 of @main must be float32[8], not float32[8, 8]"),
        ("tensor<8xf32>", ([1.0] * 8,), "arg 0 of @main must be an array, not a list"),
        ("tensor<8xf64>", (np.zeros(8),), "64-bit arrays need jax_enable_x64"),
        ("tensor<?xf32>", (X[0],), "is a tensor<?xf32>, and JAX needs a tensor with a static shape"),
    ],
)
def test_wrong_arguments(type, arguments, message):
    with pytest.raises(hlopass.HlopassError) as caught:
        as_function(hlopass.parse(unary(type=type)))(*arguments)
    assert message in str(caught.value)


def test_a_module_that_jax_cannot_run():
    with pytest.raises(hlopass.HlopassError, match="run the bridge pipeline first"):
        as_function(hlopass.load(EXAMPLES / "rmsnorm.mlir"))
    with pytest.raises(hlopass.HlopassError, match="is for 16 devices, but JAX has 8"):
        as_function(export(jnp.sin, (X,), mesh={"i": 16}))(X)
