"""The kernels for a GPU. Triton's runs interpreted here, both compile with no card, and `gpu_hardware` runs them."""

import importlib.util
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.passes.lower_attention._cudnn import _batch_rank, _by_head, _by_token
from support import exported

TRITON, CUDNN = "__gpu$xla.gpu.triton", "__cudnn$fmhaSoftmax"
has_triton = pytest.mark.skipif(
    not importlib.util.find_spec("jax.experimental.pallas.triton"), reason="this jax has no Pallas on Triton"
)


def arrays(dtype="f4", length=192, keys=None, features=16, values=None, key_heads=2):
    random = np.random.default_rng(0)
    shapes = [
        (length, 4, features),
        (keys or length, key_heads, features),
        (keys or length, key_heads, values or features),
    ]
    is_real = np.ones((2, keys or length), bool)
    is_real[0, :70] = is_real[1, 150:] = False
    return [*(jnp.asarray(random.normal(size=(2, *each)), dtype) for each in shapes), is_real]


def step(behind=None, ahead=0, cap=None, is_padded=False, fill=-1e30):
    def attend(q, k, v, is_real):
        k, v = (jnp.repeat(each, q.shape[2] // k.shape[2], 2) for each in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="f4") * q.shape[-1] ** -0.5
        distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
        seen = (distance <= (10**6 if behind is None else behind)) & (
            -distance <= (10**6 if ahead is None else ahead)
        )
        seen = seen & is_real[:, None, None] if is_padded else seen
        weights = jax.nn.softmax(jnp.where(seen, cap * jnp.tanh(scores / cap) if cap else scores, fill))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)

    def with_gradients(q, k, v, is_real):
        output, pull_back = jax.vjp(lambda *each: attend(*each, is_real), q, k, v)
        return output, pull_back(
            jnp.cos(jnp.arange(output.size, dtype="f4").reshape(output.shape)).astype(q.dtype)
        )

    return with_gradients


# Each has the kernel that it gets in bfloat16, its mask and its sizes.
CASES = {
    "causal": (CUDNN, {}, {}),
    "unmasked, with other keys": (CUDNN, {"ahead": None}, {"keys": 256}),
    "a window": (CUDNN, {"behind": 64}, {"key_heads": 4}),
    "a window that ends inside a block": (CUDNN, {"behind": 65}, {"length": 200, "key_heads": 1}),
    "a band on both sides": (TRITON, {"behind": 63, "ahead": 1}, {}),
    "only a limit behind": (TRITON, {"behind": 10, "ahead": None}, {}),
    "a chunk after a prefix": (TRITON, {"ahead": 70}, {"length": 130, "keys": 200}),
    "capped": (TRITON, {"cap": 2.0}, {"length": 150}),
    "padded, with empty rows": (TRITON, {"is_padded": True, "behind": 30}, {}),
    "padded and capped": (TRITON, {"is_padded": True, "cap": 1.5}, {"length": 170}),
    "odd widths": (TRITON, {}, {"features": 20, "values": 40}),
}


def kernels_in(module):
    return sorted(op.target for op in module.find("stablehlo.custom_call"))


@pytest.mark.parametrize("name", CASES)
def test_the_triton_kernel_keeps_results_and_gradients(name):
    _, mask, sizes = CASES[name]
    before = exported(step(**mask), *(given := arrays(**sizes)))
    after = hlopass.run(before, "raise-attention{lower=false},lower-attention{kernel=triton}", target="cpu")
    assert not after.find("stablehlo.composite") and after.find("stablehlo.while")
    assert hlopass.check(before, after, given, atol=2e-4)


def test_empty_rows_stay_nan_in_the_triton_kernel():
    before = exported(step(is_padded=True, fill=-jnp.inf), *(given := arrays()))
    after = hlopass.run(before, "raise-attention{lower=false},lower-attention{kernel=triton}", target="cpu")
    for old, new in zip(*(hlopass.compile(each, cache=False)(*given) for each in (before, after))):
        np.testing.assert_allclose(new, old, atol=2e-4)


@has_triton
@pytest.mark.parametrize("name", CASES)
def test_cudnn_goes_first_and_nothing_is_interpreted(name):
    kernel, mask, sizes = CASES[name]
    after = hlopass.run(
        exported(step(**mask), *arrays("bfloat16", **sizes)), "raise-attention", target="h100:1"
    )
    assert kernels_in(after) == ([CUDNN, CUDNN + "Backward"] if kernel == CUDNN else [TRITON] * 3)


@has_triton
@pytest.mark.parametrize(("target", "kernel"), [("a100:1", TRITON), ("h100:1", CUDNN), ("b200:1", CUDNN)])
def test_wide_heads_need_hopper_for_cudnn(target, kernel):
    after = hlopass.run(exported(step(), *arrays("bfloat16", features=256)), "raise-attention", target=target)
    assert kernels_in(after)[0] == kernel


def test_an_attention_that_no_kernel_can_do_stays_and_says_why(caplog):
    before = exported(step(), *(given := arrays(features=512)))
    with caplog.at_level(logging.WARNING, "hlopass.passes"):
        after = hlopass.run(before, "raise-attention", target="h100:1")
    assert "cuDNN has no float32, and heads of 512 features are too wide for Triton" in caplog.text
    assert len(after.find("stablehlo.composite")) == 2 and not kernels_in(after)
    assert hlopass.check(before, after, given, atol=2e-4)


@has_triton
def test_the_triton_kernel_does_not_depend_on_who_asked():
    before = exported(step(cap=2.0), *arrays())
    first = hlopass.run(before, "raise-attention", target="h100:1")
    jax.clear_caches()
    second = hlopass.run(before, "optimize", target="h100:1")
    assert (
        len(
            {
                op.attributes.raw("mhlo.backend_config")
                for each in (first, second)
                for op in each.find("stablehlo.custom_call")
            }
        )
        == 3
    )


def test_cudnn_gets_each_query_head_beside_its_group():
    q, k = np.arange(2 * 3 * 4 * 5 * 6).reshape(2, 3, 4, 5, 6), np.zeros((2, 3, 5, 6))
    by_token = _by_token(q, _batch_rank(k))
    assert by_token.shape == (2, 5, 12, 6)
    assert by_token[1, 3, 2 * 4 + 1, 5] == q[1, 2, 1, 3, 5]
    np.testing.assert_array_equal(_by_head(by_token, _batch_rank(k), q.shape), q)


@pytest.mark.cuda
@pytest.mark.parametrize("behind", [None, 64])
def test_cudnn_is_called_as_jax_calls_it(behind):
    def by_jax(q, k, v, _):
        window = behind and (behind, 0)
        settings = {"scale": 1.0, "is_causal": True, "local_window_size": window, "implementation": "cudnn"}
        output, pull_back = jax.vjp(lambda *each: jax.nn.dot_product_attention(*each, **settings), q, k, v)
        return output, pull_back(q)

    def calls(module):
        return [
            (
                op.target,
                [*map(str, op.operand_types + op.result_types)],
                json.loads(op.attributes["backend_config"]),
            )
            for op in module.find("stablehlo.custom_call")
        ]

    given = arrays("bfloat16")
    theirs = hlopass.parse(jax.jit(by_jax).trace(*given).lower(lowering_platforms=("cuda",)))
    assert calls(hlopass.run(exported(step(behind), *given), "raise-attention", target="h100:1")) == calls(
        theirs
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("target", "dtype", "mask", "features"),
    [
        ("h100:8", "bfloat16", {}, 128),
        ("h100:8", "bfloat16", {"cap": 30.0, "is_padded": True}, 256),
        ("a100:8", "float32", {"behind": 100}, 256),
        ("b200:8", "bfloat16", {"is_padded": True}, 64),
    ],
)
def test_the_kernels_compile_sharded_and_build_no_scores(target, dtype, mask, features):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
    shapes = [*[((2, 8192, 4, features), dtype)] * 3, ((2, 8192), bool)]
    given = [jax.ShapeDtypeStruct(*each, sharding=NamedSharding(mesh, P("data"))) for each in shapes]
    after = hlopass.run(exported(step(**mask), *given), "optimize", target=target)
    assert len(after.find("sdy.manual_computation")) == 2
    assert hlopass.compile(after, target).report.memory.temporaries < 2 * 8192**2


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mask", "matmuls", "pairs"), [({}, 7, 1024 * 1025 // 2), ({"cap": 9.0}, 9, 64 * 64 * 136)]
)
def test_a_kernel_counts_the_flops_under_its_mask(mask, matmuls, pairs):
    before = exported(step(**mask), *arrays("bfloat16", length=1024, features=64))
    found = hlopass.estimate(hlopass.run(before, "optimize", target="h100:1"), "h100:1")
    assert found.flops == matmuls * 2 * (2 * 4) * pairs * 64


@pytest.mark.gpu_hardware
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_card_each_kernel_agrees_with_float32_attention(name, dtype):
    _, mask, sizes = CASES[name]
    *given, is_real = arrays(dtype, **sizes)
    after = hlopass.run(exported(step(**mask), *given, is_real), "raise-attention", target="gpu")
    assert kernels_in(after)
    expected = jax.tree.leaves(step(**mask)(*(each.astype("f4") for each in given), is_real))
    for found, wanted in zip(
        hlopass.compile(after, "gpu", cache=False)(*given, is_real), expected, strict=True
    ):
        np.testing.assert_allclose(np.asarray(found, "f4"), wanted, atol=0.02 * np.abs(wanted).max())
