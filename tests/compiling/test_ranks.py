"""Modules for one rank, as TorchTPU writes them: explicit collectives, no shardings and no count of devices."""

import numpy as np
import pytest

import hlopass
from support import cli, execute, unary

CHANNEL = "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>"
SUM = """({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %c = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %c : tensor<f32> })"""


def among(groups):
    shape = "x".join(map(str, np.shape(groups)))
    return f"{CHANNEL}, replica_groups = dense<{groups}> : tensor<{shape}xi64>, use_global_device_ids"


# It gathers a weight within pairs of ranks, and scatters the sum of its products among all four.
STEP = f"""func.func @main(
    %w: tensor<2xf32> {{jax.buffer_donor = true, mhlo.layout_mode = "{{0}}"}}, %x: tensor<4xf32>, %k: tensor<f32>
) -> (tensor<1xf32>, tensor<f32>, tensor<2xf32>) {{
  %whole = "stablehlo.all_gather"(%w) <{{all_gather_dim = 0, {among([[0, 1], [2, 3]])}}}> : (tensor<2xf32>) -> tensor<4xf32>
  %y = stablehlo.multiply %whole, %x : tensor<4xf32>
  %part = "stablehlo.reduce_scatter"(%y) <{{scatter_dimension = 0, {among([[0, 1, 2, 3]])}}}> {SUM} : (tensor<4xf32>) -> tensor<1xf32>
  %total = "stablehlo.all_reduce"(%k) <{{{among([[0, 1, 2, 3]])}}}> {SUM} : (tensor<f32>) -> tensor<f32>
  return %part, %total, %w : tensor<1xf32>, tensor<f32>, tensor<2xf32>
}}"""
SHIFT = f"""func.func @main(%x: tensor<f32>) -> tensor<f32> {{
  %y = "stablehlo.collective_permute"(%x) <{{{CHANNEL}, source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>}}>
    : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}}"""
W, X, K = (np.random.default_rng(0).integers(1, 9, shape).astype("f4") for shape in [(4, 2), (4, 4), 4])


def by_numpy(w, x, k):
    return (w.reshape(2, 4).repeat(2, 0) * x).sum(0)[:, None], np.full(4, k.sum()), w


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline": []},
        {"pipeline": "bridge"},
        {"pipeline": "stack-ranks,optimize"},
        {"pipeline": "optimize", "mesh": {"a": 2, "b": 2}, "device_ids": [3, 1, 0, 2]},
        {"mesh": {"ranks": 4}, "sharding": "gspmd"},
    ],
)
def test_each_rank_has_its_own_row(settings):
    module = hlopass.run(hlopass.parse(STEP), **settings)
    np.testing.assert_equal(execute(module, W, X, K), list(by_numpy(W, X, K)))
    assert hlopass.check(hlopass.parse(STEP), module)


def test_an_argument_of_one_ranks_shape_goes_to_all():
    module, everywhere = hlopass.parse(STEP), [each[[0] * 4] for each in (W, X, K)]
    np.testing.assert_equal(execute(module, W[0], X, 2), list(by_numpy(everywhere[0], X, np.full(4, 2))))
    first = execute(module, W[0], X[0], K[0])
    assert [each.tolist() for each in first] == [each[0].tolist() for each in by_numpy(*everywhere)]


def test_the_commands_take_either_shape(tmp_path):
    (tmp_path / "rank.mlir").write_text(STEP)
    assert not cli("compile", tmp_path / "rank.mlir", "--target", "cpu", "-o", tmp_path / "all.hlox").status
    np.savez(tmp_path / "in.npz", W[0], X, K)
    assert not cli(
        "exec", tmp_path / "all.hlox", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    ).status
    np.testing.assert_equal(np.load(tmp_path / "out.npz")["out0"], by_numpy(W[[0] * 4], X, K)[0])
    assert "reduce-scatter" in cli("estimate", tmp_path / "rank.mlir", "--target", "cpu", "--json").out


def test_a_count_that_nothing_states_is_asked_for():
    with pytest.raises(hlopass.HlopassError, match=r"(?s)2:8: .*how many.*--mesh"):
        hlopass.compile(hlopass.parse(SHIFT))
    [shifted] = execute(hlopass.run(hlopass.parse(SHIFT), mesh={"ranks": 3}), np.float32([5, 6, 7]))
    assert shifted.tolist() == [0, 5, 0]


def test_a_count_that_is_too_small_is_refused():
    with pytest.raises(hlopass.HlopassError, match="names device 3, and the module is for 2"):
        hlopass.compile(hlopass.run(hlopass.parse(STEP), mesh={"ranks": 2}))


def test_a_count_that_is_too_large_is_refused():
    with pytest.raises(hlopass.HlopassError, match="lists 4 devices, and the module is for 8"):
        hlopass.compile(hlopass.run(hlopass.parse(STEP), mesh={"ranks": 8}))


def test_rolled_layers_keep_their_ranks():
    layers = "".join(
        f"""%m{n} = stablehlo.multiply %x{n}, %w{n} : tensor<4xf32>
        %x{n + 1} = stablehlo.sine %m{n} : tensor<4xf32>\n"""
        for n in range(4)
    )
    text = f"""func.func @main(%x0: tensor<4xf32>, {", ".join(f"%w{n}: tensor<4xf32>" for n in range(4))}) -> tensor<4xf32> {{
      {layers}
      %y = "stablehlo.all_reduce"(%x4) <{{{among([[0, 1]])}}}> {SUM} : (tensor<4xf32>) -> tensor<4xf32>
      return %y : tensor<4xf32>
    }}"""
    rolled = hlopass.run(hlopass.parse(text), "roll-layers{stack-arguments}")
    assert len(rolled.main.inputs) == 2
    assert hlopass.check(hlopass.parse(text), rolled)
    assert hlopass.check(hlopass.parse(text), rolled, [X[0], *X])


@pytest.mark.parametrize("layout", ["auto", "{0,1}", "{1,0:T(8,128)}", "{0,1:T(8,128)(2,1)}"])
def test_a_module_with_no_collective_runs_whatever_its_layout(layout):
    attributes = f'jax.buffer_donor = true, mhlo.layout_mode = "{layout}"'
    module = hlopass.parse(unary("%y = stablehlo.negate %x : T", "tensor<4x2xf32>", attributes))
    np.testing.assert_array_equal(execute(module, W)[0], -W)


def test_as_a_jax_function_it_needs_all_its_ranks():
    with pytest.raises(hlopass.HlopassError, match="is for one rank"):
        hlopass.jax.as_function(hlopass.parse(STEP))(W[0], X[0], K[0])
    stacked = hlopass.jax.as_function(hlopass.run(hlopass.parse(STEP), "stack-ranks"))
    np.testing.assert_equal([*map(np.asarray, stacked(W, X, K))], list(by_numpy(W, X, K)))
