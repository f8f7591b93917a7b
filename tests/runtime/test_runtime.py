from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.runtime.devices._runtime import _assigned_devices
from support import execute, run_python_in_two_processes, unary

DOUBLE = "%y = stablehlo.add %x, %x : T"


def compiled(type="tensor<8xf32>", attributes="", body=DOUBLE, **settings):
    return hlopass.compile(hlopass.run(hlopass.parse(unary(body, type, attributes)), [], **settings))


def test_results_are_sharded_on_the_modules_mesh():
    executable = compiled("tensor<4x8xf32>", 'mhlo.sharding = "{devices=[2,4]<=[8]}"', mesh="data=2,model=4")
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    [y] = executable(x)
    assert (y.sharding.spec, y.addressable_data(0).shape) == (P("data", "model"), (2, 2))
    np.testing.assert_array_equal(executable(y)[0], x * 4)


@pytest.mark.parametrize("style", ["shardy", "gspmd"])
def test_each_device_holds_the_slice_that_the_module_gives_it(style):
    order = [3, 6, 1, 4, 7, 0, 5, 2]
    executable = compiled(
        attributes=f'mhlo.sharding = "{{devices=[8]{",".join(map(str, order))}}}"', sharding=style
    )
    for x in (np.arange(8, dtype=np.float32), jnp.arange(8.0)):
        [y] = executable(x)
        assert y.addressable_data(0).shape == (1,)
        assert (y + executable(y)[0]).sum() == 28 * 6
        assert {shard.device.id: shard.data.item() for shard in y.addressable_shards} == dict(
            zip(order, range(0, 16, 2))
        )


@pytest.mark.parametrize("style", ["shardy", "gspmd"])
def test_uneven_shards_are_padded_and_unpadded(style):
    body = '%a = stablehlo.add %x, %x : T\n%y = stablehlo.custom_call @Sharding(%a) {mhlo.sharding = "{devices=[4,2]<=[8]}"} : (T) -> T'
    attributes = 'mhlo.sharding = "{devices=[2,4]<=[8]}", tf.aliasing_output = 0 : i32'
    executable = compiled("tensor<5x7xf32>", attributes, body, sharding=style)
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    np.testing.assert_array_equal(executable(*executable(x))[0], x * 4)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("bf16", ml_dtypes.bfloat16),
        ("f8E4M3FN", ml_dtypes.float8_e4m3fn),
        ("i4", ml_dtypes.int4),
        ("f64", np.float64),
        ("i64", np.int64),
        ("complex<f32>", np.complex64),
    ],
)
def test_dtypes_are_kept(element, dtype):
    executable = compiled(f"tensor<3x{element}>")
    [y] = executable(*executable(np.array([0, 1, -1]).astype(dtype)))
    assert (y.dtype, np.asarray(y).tolist()) == (dtype, [0, 4, -4])


def test_numbers_and_wider_arrays_are_taken_only_without_loss():
    assert compiled("tensor<f32>")(0.25)[0] == 0.5
    assert compiled("tensor<1xbf16>")(np.float32([1.5]))[0] == 3
    with pytest.raises(hlopass.HlopassError, match="must be bfloat16"):
        compiled("tensor<1xbf16>")(np.float32([1.001]))
    with pytest.raises(hlopass.HlopassError, match="must be int32"):
        compiled("tensor<i32>")(0.5)


def test_donation_consumes_the_argument():
    executable = compiled(attributes="jax.buffer_donor = true")
    x = jnp.ones(8) + 1
    assert executable(x)[0][0] == 4
    assert x.is_deleted()
    with pytest.raises(hlopass.HlopassError, match="arg 0 has been deleted, or donated"):
        executable(x)


def test_donation_leaves_a_numpy_array_alone():
    x = np.ones(1 << 16, np.float32)
    [y] = compiled(f"tensor<{x.size}xf32>", "jax.buffer_donor = true")(x)
    assert (y[0], x[0]) == (2, 1)


def test_arguments_are_placed_in_their_memory():
    body = '%y = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true, mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (T) -> T'
    executable = compiled(attributes='mhlo.memory_kind = "pinned_host"', body=body)
    [placed] = executable.place(np.ones(8, np.float32))
    assert placed.sharding.memory_kind == "pinned_host"
    assert executable.place(placed)[0] is placed
    assert executable(placed)[0].sum() == 8


def test_layouts_are_honoured():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    plain, column_major = (compiled("tensor<2x3xf32>", each) for each in ("", 'mhlo.layout_mode = "{0,1}"'))
    [rows], [columns] = plain.place(x), column_major.place(x)
    for executable in (plain, column_major):
        for array in (x, rows, columns, rows):
            np.testing.assert_array_equal(executable(array)[0], x * 2)


def test_a_tuple_result_is_flattened():
    text = """func.func @main(%x: tensor<f32>) -> tuple<tensor<f32>, tensor<f32>> {
        %y = stablehlo.negate %x : tensor<f32>
        %t = stablehlo.tuple %x, %y : tuple<tensor<f32>, tensor<f32>>
        return %t : tuple<tensor<f32>, tensor<f32>> }"""
    assert execute(hlopass.parse(text), 2.0) == [2, -2]


def test_a_tracer_is_refused_after_an_ordinary_call_too():
    executable, x = compiled(), jnp.ones(8)
    executable(x)
    with pytest.raises(hlopass.HlopassError, match="use hlopass.jax.as_function"):
        jax.jit(lambda x: executable(x))(x)


def test_typed_keys():
    key = jax.random.key(3)
    executable = hlopass.compile(
        hlopass.jax.export(lambda key: jax.random.normal(key, (4,)), [key], platform="cpu")
    )
    for each in jax.random.split(key):
        np.testing.assert_array_equal(executable(each)[0], jax.random.normal(each, (4,)))


def test_lapack_runs():
    module = hlopass.jax.export(jnp.linalg.cholesky, [np.eye(2, dtype=np.float32)], platform="cpu")
    np.testing.assert_allclose(execute(module, np.eye(2, dtype=np.float32) * 4)[0], np.eye(2) * 2)


def test_more_devices_than_jax_has():
    [y] = compiled("tensor<16xf32>", 'mhlo.sharding = "{devices=[16]<=[16]}"')(jnp.arange(16.0))
    assert (len(y.devices()), np.asarray(y)[-1]) == (16, 30)


def test_a_result_on_one_device():
    text = unary(DOUBLE, attributes='mhlo.sharding = "{devices=[8]<=[8]}"').replace(
        "-> tensor<8xf32>", '-> (tensor<8xf32> {mhlo.sharding = "{maximal device=5}"})'
    )
    np.testing.assert_array_equal(
        execute(hlopass.parse(text), np.arange(8, dtype=np.float32))[0], range(0, 16, 2)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(4, np.float32)], r"arg 0 \(tokens\) must be float32\[8\], not float32\[4\]"),
        ([np.ones(8)], r"must be float32\[8\], not float64\[8\]"),
        ([jnp.ones(8, jnp.int32)], r"not int32\[8\]"),
        (["text"], "must be an array, not a str"),
        ([], "takes 1 arguments, not 0"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(hlopass.HlopassError, match=message):
        compiled(attributes='hlopass.name = "tokens"')(*arguments)


@pytest.mark.tpu_hardware
def test_runs_on_an_attached_tpu(tmp_path):
    count = jax.device_count("tpu")
    text = unary(DOUBLE, f"tensor<{count * 8}xf32>", f'mhlo.sharding = "{{devices=[{count}]<=[{count}]}}"')
    hlopass.compile(hlopass.run(hlopass.parse(text)), "tpu").save(tmp_path / "double.hlox")
    [y] = hlopass.load_executable(tmp_path / "double.hlox")(np.arange(count * 8, dtype=np.float32))
    assert {device.platform for device in y.devices()} == {"tpu"}
    np.testing.assert_array_equal(y, np.arange(count * 8) * 2)


def test_a_program_for_one_device_loads_in_each_process_of_a_job(tmp_path):
    hlopass.compile(hlopass.parse(unary())).save(tmp_path / "one.hlox")
    script = f"""
        import hlopass, numpy as np
        [y] = hlopass.load_executable("{tmp_path}/one.hlox")(np.full(8, rank, "f4"))
        print(y.devices() == set(jax.local_devices()), round(float(y[0]), 2))
    """
    assert run_python_in_two_processes(script) == ["True 0.0\n", "True 0.84\n"]


@pytest.mark.parametrize(("target", "environment"), [("tpu", "1 x 4x4x1"), ("v5e:4x4", "")])
def test_a_program_for_one_chip_takes_one_of_its_own_host(target, environment, monkeypatch):
    """No pod is at hand, so these are the descriptions of the chips of one, as its last host sees them."""
    client = SimpleNamespace(process_index=lambda: 3)
    chips = [
        SimpleNamespace(
            id=n, process_index=n // 4, coords=(n % 4, n // 4, 0), device_kind="TPU v5 lite", client=client
        )
        for n in range(16)
    ]
    monkeypatch.setattr("hlopass.compiling.xla._devices.attached_devices", lambda _: chips)
    artifact = hlopass.compile(hlopass.parse(unary()))._artifact
    report = replace(artifact.report, target=target, device_kind="TPU v5 lite")
    assert _assigned_devices(artifact._replace(report=report, environment=environment), None) == [chips[12]]
