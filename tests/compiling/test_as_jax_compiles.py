"""A compile is the one that `jax.jit` would make, and the cache never stands in for another."""

import fcntl
import json

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass import HlopassError, parse
from hlopass.compiling import _compile_lock
from hlopass.sharding import from_jax
from hlopass.targets import Target
from support import cli, process, run_python, typed, unary

SEND = """%t = stablehlo.create_token : !stablehlo.token
%s = "stablehlo.send"(%x, %t) {channel_handle = #stablehlo.channel_handle<handle = 1, type = 2>, is_host_transfer = true, mhlo.frontend_attributes = {_xla_host_transfer_handler_name = "pjrt_rendezvous", _xla_host_transfer_rendezvous = "1"}} : (T, !stablehlo.token) -> !stablehlo.token
%y = stablehlo.sine %x : T"""


def state(**settings):
    return hlopass.compile(parse(unary()), **settings).report.cache


@pytest.mark.parametrize("style", ["shardy", "gspmd"])
def test_only_what_is_unspecified_gets_a_sharding_by_propagation(style):
    mesh = jax.make_mesh((8,), ("d",), axis_types=(AxisType.Auto,))
    split, whole = NamedSharding(mesh, P("d")), NamedSharding(mesh, P())
    lowered = jax.jit(lambda x, y, z: (x + y, x * z), out_shardings=(None, whole)).lower(
        *(jax.ShapeDtypeStruct((8,), "f", sharding=each) for each in (split, None, whole))
    )
    report, theirs = (
        hlopass.compile(hlopass.run(parse(lowered.as_text()), sharding=style)).report,
        lowered.compile(),
    )
    assert [report.sharding_of(each) for each in (*report.arguments, *report.results)] == [
        from_jax(each, 1) for each in (*theirs.input_shardings[0], *theirs.output_shardings)
    ]


def test_effort_levels_are_spelled_as_in_jax():
    assert (
        hlopass.compile(parse(unary()), options={"optimization_level": "O1"})(np.zeros(8, "f"))[0].sum() == 0
    )
    with pytest.raises(HlopassError, match="memory_fitting_level must be O0, O1, O2 or O3, not 'high'"):
        state(options={"memory_fitting_level": "high"})


def test_jaxs_settings_are_in_the_key_whether_or_not_it_is_imported(empty_cache, tmp_path):
    (tmp_path / "in.mlir").write_text(unary())
    command, script = (
        ("compile", tmp_path / "in.mlir", "--target", "cpu", "--json"),
        f"""
        import hlopass, jax
        jax.config.update("jax_optimization_level", "O0")
        print(hlopass.compile(hlopass.load("{tmp_path}/in.mlir")).report.cache)
    """,
    )
    assert run_python(script) == "miss\n"
    states = [
        json.loads(process(*command, env=env).out)["cache"] for env in ({"JAX_OPTIMIZATION_LEVEL": "O0"}, {})
    ]
    assert states == ["hit", "miss"]


def test_asking_for_a_dump_compiles(empty_cache, tmp_path):
    assert state(options={"xla_dump_to": str(tmp_path / "dump")}) == "off"
    assert list((tmp_path / "dump").iterdir())


@pytest.mark.libtpu
def test_a_callback_as_the_tpu_spells_it_is_not_cached(empty_cache):
    assert hlopass.compile(parse(unary(SEND)), "v5e:1x1").report.cache == "off"


def test_custom_partitioning_is_not_cached(empty_cache):
    from jax.experimental.custom_partitioning import custom_partitioning

    mesh = jax.make_mesh((8,), ("d",), axis_types=(AxisType.Auto,))
    triple = custom_partitioning(lambda x: x * 3)
    triple.def_partition(
        partition=lambda mesh, args, _: (mesh, lambda x: x * 3, args[0].sharding, (args[0].sharding,)),
        sharding_rule="i -> i",
    )
    lowered = jax.jit(triple).lower(jax.ShapeDtypeStruct((8,), "f", sharding=NamedSharding(mesh, P("d"))))
    executable = hlopass.compile(parse(lowered.as_text()))
    assert (executable.report.cache, executable(np.ones(8, "f"))[0].tolist()) == ("off", [3] * 8)


def test_a_check_never_goes_through_the_cache(empty_cache, monkeypatch, tmp_path):
    monkeypatch.setattr("hlopass.compiling._program.hash_of", lambda _: "0" * 64)
    (tmp_path / "a").write_text(unary())
    (tmp_path / "b").write_text(unary("%y = stablehlo.cosine %x : T"))
    assert hlopass.check(hlopass.load(tmp_path / "a"), hlopass.load(tmp_path / "b")).differs
    assert cli("check", tmp_path / "a", tmp_path / "b").status == 1
    assert not empty_cache.exists()


def test_a_lock_whose_holder_has_stopped_is_passed_over(empty_cache, monkeypatch):
    monkeypatch.setattr(_compile_lock, "_SILENCE_SECONDS", 0.2)
    state()
    [entry] = empty_cache.glob("*.hlox")
    entry.unlink()
    with entry.with_suffix(".lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert [state(), state()] == ["miss", "hit"]


def test_a_forked_child_is_told_why_it_cannot_compile_or_run():
    script = f"""
        import os, hlopass, numpy as np
        module, x = hlopass.parse({unary()!r}), np.ones(8, np.float32)
        executable = hlopass.compile(module, cache=False)
        executable(x)
        if os.fork() == 0:
            for attempt in (lambda _: hlopass.compile(module, cache=False), executable, executable.place):
                try:
                    attempt(x)
                except hlopass.HlopassError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).count("forked after JAX started") == 3


def test_a_result_that_is_unreduced_everywhere():
    text = """sdy.mesh @mesh = <["x"=2]>
    func.func @main(%a: T {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>}, %b: T {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>})
        -> (T {sdy.sharding = #sdy.sharding<@mesh, [{}, {}], unreduced={"x"}>}) {
      %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (T, T) -> T
      %1 = sdy.sharding_constraint %0 <@mesh, [{}, {}], unreduced={"x"}> : T
      return %1 : T
    }"""
    module = parse(typed(text, "tensor<2x2xf32>"))
    if not (0, 8) <= jax.__version_info__ < (0, 12, 2):
        with pytest.raises(
            hlopass.HlopassError, match=r"this jaxlib cannot return|an unreduced value at the edge"
        ):
            hlopass.compile(module)
        return
    executable = hlopass.compile(module)
    assert str(executable.report.sharding_of(executable.report.results[0])) == "[-, -] unreduced=x"
    assert hlopass.check(
        executable.module, parse(typed(text.replace(', unreduced={"x"}', ""), "tensor<2x2xf32>"))
    )


@pytest.mark.parametrize(
    ("name", "topology", "wraparound"),
    [
        ("v5litepod-256", "v5e:16x16", (True, True, False)),
        ("v6e-128", "v6e:8x16", (False, True, False)),
        ("v5p-64", "v5p:2x4x4", (False, False, False)),
        ("v4-128", "v4:4x4x4", (True, True, True)),
        ("v5p-384", "v5p:4x4x12", (True, True, True)),
        ("v5p-1152", "v5p:4x12x12", (True, True, True)),
        ("v5p-17920", "v5p:16x20x28", (True, True, True)),
    ],
)
def test_a_cloud_name_has_its_shape_and_its_links(name, topology, wraparound):
    target = Target.parse(name)
    assert (target.name, target.wraparound) == (topology, wraparound)


@pytest.mark.libtpu
def test_an_executable_refuses_a_pod_of_another_shape(tmp_path):
    split = unary(attributes='mhlo.sharding = "{devices=[8]<=[8]}"')
    hlopass.compile(parse(split), "v5e:2x4").save(tmp_path / "out.hlox")
    script = f"""
        import hlopass
        from hlopass.compiling.xla import _devices
        from hlopass.runtime.devices import _runtime
        _runtime.devices_of = lambda _, count: _devices.devices_of(hlopass.Target("v5e:4x4"), count)
        try:
            hlopass.load_executable("{tmp_path}/out.hlox").place(None)
        except hlopass.HlopassError as error:
            print(error)
    """
    quiet = {
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    assert "a pod of 1 x 2x4x1 chips, and this one has 1 x 4x4x1" in run_python(script, quiet)


@pytest.mark.libtpu
def test_many_arguments_go_to_a_tpu_as_a_tuple():
    arguments = ", ".join(f"%a{index}: tensor<f32>" for index in range(3300))
    module = parse(f"func.func @main({arguments}) -> tensor<f32> {{ return %a0 : tensor<f32> }}")
    assert len(hlopass.compile(module, "v3:2x2").report.arguments) == 3300


@pytest.mark.libtpu
def test_a_kernel_that_overflows_vmem_does_not_fit():
    from jax.experimental import pallas

    def double(x):
        def body(source, result):
            result[...] = source[...] * 2

        half = pallas.BlockSpec((2048, 2048), lambda i: (i, 0))
        return pallas.pallas_call(body, x, grid=(2,), in_specs=[half], out_specs=half)(x)

    host = parse(unary("%y = stablehlo.custom_call @double(%x) : (T) -> T", "tensor<4096x2048xf32>"))
    with pytest.raises(
        hlopass.DoesNotFitError, match=r"test_as_jax_compiles.py:\d+.* does not fit in the vmem"
    ):
        hlopass.compile(hlopass.run(host, bind={"double": double}), "v5e:2x2")
