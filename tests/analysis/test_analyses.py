import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.analysis import (
    Calls,
    Constants,
    Dataflow,
    Effects,
    EqualOps,
    ManualScopes,
    OpIndex,
    Role,
    Shardings,
    Step,
    Survey,
    batch_shardings,
    reachable,
)
from hlopass.dialects import ir, stablehlo
from support import exported, unary

MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))


def test_a_dataflow_finds_each_value_by_its_number_and_back():
    module = hlopass.parse(unary("%0 = stablehlo.sine %x : T\n%y = stablehlo.add %0, %x : T"))
    flow = Dataflow.of(module.main)
    sine, add = module.main.ops[:2]
    assert [flow.value_of(number) for number in flow.operands[1]] == add.operands
    assert flow.value_of(flow.number_of(sine.result)).producer == sine
    assert [flow.value_of(number) for number in range(3)] == flow.values


def test_an_analysis_is_kept_until_an_edit():
    module = hlopass.parse(unary())
    first = Calls.of(module)
    assert Calls.of(module) is first
    module.main.first_op.clone()
    assert Calls.of(module) is not first


def test_shardings_of_inner_values_come_from_propagation():
    x = jax.ShapeDtypeStruct((8, 16), "f4", sharding=NamedSharding(MESH, P("data", "model")))
    module = exported(lambda x: jnp.sin(x.T) + 1, x)
    text = module.text()
    sharding = Shardings.of(module)[module.find("stablehlo.sine")[0].result]
    assert [[axis.name for axis in dim.axes] for dim in sharding.dims] == [["model"], ["data"]]
    assert module.text() == text


def test_a_copy_that_shares_the_shardings_has_them_without_a_propagation(monkeypatch):
    x = jax.ShapeDtypeStruct((8, 16), "f4", sharding=NamedSharding(MESH, P("data", "model")))
    module = exported(lambda x: jax.jit(jnp.cos)(jnp.sin(x.T) + 1), x)
    copy = module.copy()

    def all_of(module):
        holders = [*module.main.ports, *(value for op in module.find() for value in op.results)]
        return [Shardings.of(module)[holder] for holder in holders]

    expected = all_of(module)
    monkeypatch.delattr(Shardings, "_propagate")
    Shardings.of(module).share_with(copy)
    assert all_of(copy) == expected and sum(map(bool, expected)) > 3


def test_effects_look_into_calls():
    module = hlopass.parse(
        unary(
            "%y = func.call @logs(%x) : (T) -> T\n%z = stablehlo.sine %x : T",
            rest="""func.func private @logs(%x: T) -> T {
                stablehlo.custom_call @log(%x) {has_side_effect = true} : (T) -> ()
                return %x : T }""",
        )
    )
    assert [op in Effects.of(module) for op in module.main.ops[:2]] == [True, False]
    assert [each.symbol for each in Calls.of(module).bottom_up()] == ["logs", "main"]


def test_constants_are_computed_and_a_splat_is_not_expanded():
    body = (
        "%c = stablehlo.constant dense<2.0> : T\n%d = stablehlo.add %c, %c : T\n%y = stablehlo.add %d, %x : T"
    )
    module = hlopass.parse(unary(body, "tensor<100000x100000xf32>"))
    two, four, unknown = (op.result for op in module.main.ops[:3])
    assert two.constant.strides == (0, 0)
    assert Constants.of(module).element(four) == 4
    assert Constants.of(module)[unknown] is None


def test_equal_ops_have_equal_keys():
    body = "%a = stablehlo.sine %x : T\n%b = stablehlo.cosine %x : T\n%y = stablehlo.sine %b : T"
    module = hlopass.parse(unary(body))
    first, other, second = map(EqualOps.of(module).key, module.main.ops[:3])
    assert first == second != other


def test_manual_scopes_follow_calls():
    inside = jax.shard_map(jax.jit(jnp.sin), mesh=MESH, in_specs=P("data"), out_specs=P("data"))
    module = exported(lambda x: jnp.cos(inside(x)), np.ones(8, "f4"))
    axes = [
        ManualScopes.of(module).manual_axes(module.find(f"stablehlo.{name}")[0])
        for name in ("sine", "cosine")
    ]
    assert axes == [{"data", "model"}, set()]


def test_the_index_follows_edits_and_a_new_survey_sees_even_raw_ones():
    module = hlopass.parse(unary("%t = stablehlo.abs %x : T\n%y = stablehlo.sine %t : T"))
    assert OpIndex.of(module).find() == module.find()
    [old] = OpIndex.of(module).find("stablehlo.abs")
    new = old.insert_before("stablehlo.negate", old.operands, old.result_types)
    old.replace_with(new.result)
    assert OpIndex.of(module).find("stablehlo.abs", "stablehlo.negate") == [new]
    with module.scope(), ir.InsertionPoint(new.raw):
        stablehlo.cosine(new.operands[0])
    assert Survey(module).index.find() == module.find()


def test_the_batch_is_the_sharded_data_whether_or_not_its_type_shows_that():
    def model(ids, x, table, matrix):
        return (table[ids] + x) @ matrix

    def split(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, P("data")))

    module = exported(model, split((4,), "int32"), split((4, 8), "float32"), *[split((8, 8), "float32")] * 2)
    step = Step(module)
    assert [port.index for port in batch_shardings(module)] == [0, 1]
    assert [port.index for port in module.main.inputs if step.role(port) is Role.DATA] == [0, 1]


def test_a_search_ends_in_a_cycle_and_stops_at_what_is_known():
    edges = {1: [2], 2: [3, 1], 3: [4], 4: [], 5: [1]}
    assert reachable([1], edges.get) == {1, 2, 3, 4}
    assert reachable([1], edges.get, known={3}) == {1, 2, 3}
