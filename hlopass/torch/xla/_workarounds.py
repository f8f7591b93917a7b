"""The calls that torch_xla would get wrong, or compute on the CPU. Each is mended, rewritten or refused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import torch
from torch import Tensor
from torch.nn import functional

from hlopass.compat import torch_tracing, torch_xla_tracing
from hlopass.dialects import ir
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.torch.recorder import histogram
from hlopass.torch.state import map_tensors

DRAWS = frozenset(
    """
    bernoulli bernoulli_ dropout exponential_ multinomial normal normal_ poisson rand rand_like randint
    randint_like randn randn_like random_ randperm uniform_
    """.split()  # noqa: SIM905
)

_DIVISIONS = [
    *(f"__{side}floordiv__" for side in ("", "i", "r")),
    *(name + ending for name in ("div", "divide", "floor_divide") for ending in ("", "_")),
]


def mended(
    name: str, function: Callable[..., Any], call_jax: Callable[..., Any]
) -> Callable[..., Any] | None:
    """Return what to call in a function's place, when one of its operands is an XLA tensor."""

    def divide(left: Any, right: Any, *rest: Any, **options: Any) -> Tensor:
        """Divide integers exactly. torch_xla divides them as floats, and 61 / 61 is then below 1."""
        mode = "floor" if "floor" in name else options.get("rounding_mode")
        dtype = torch.result_type(left, right)
        if mode is None or dtype.is_floating_point or "out" in options:
            return function(left, right, *rest, **options)
        pair = [torch.as_tensor(side).to("xla", dtype) for side in (left, right)]
        pair = torch.broadcast_tensors(*(pair[::-1] if name == "__rfloordiv__" else pair))
        quotient = call_jax(jax.numpy.floor_divide if mode == "floor" else jax.lax.div, pair)
        return (
            left.copy_(quotient) if name.startswith("__i") or name.endswith(("div_", "divide_")) else quotient
        )

    def accumulate(x: Tensor, *args: Any, **options: Any) -> Tensor:
        """Accumulate integers and masks in int64. torch_xla would keep a mask's dtype."""
        is_inexact = x.is_floating_point() or x.is_complex()
        return function(x if is_inexact else x.to(options.get("dtype") or torch.int64), *args, **options)

    def normalize(x: Tensor, *args: Any, **options: Any) -> Tensor:
        """Normalize float16 in float32, since its sum of squares would overflow."""
        given = map_tensors(
            lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor, ((x, *args), options)
        )
        return function(*given[0], **given[1]).to(x.dtype)

    def score(scores: Tensor, labels: Tensor, *args: Any, **options: Any) -> Tensor:
        """Give one example a batch, without which torch_xla would crash the process."""
        if scores.ndim > 1:
            return function(scores, labels, *args, **options)
        return function(scores[None], labels[None], *args, **options).reshape(())

    def interpolate(x: Any, size: Any = None, scale_factor: Any = None, *args: Any, **options: Any) -> Any:
        factors = (
            scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor or 1] * (x.ndim - 2)
        )
        if not options.get("recompute_scale_factor") and any(
            size * factor % 1 for size, factor in zip(x.shape[2:], factors)
        ):
            raise HlopassError(
                "torch_xla samples other places than PyTorch does for a fractional scale_factor",
                notes=["give the size, or recompute_scale_factor=True"],
            )
        return function(x, size, scale_factor, *args, **options)

    mends: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_DIVISIONS, divide),
        **dict.fromkeys(["cumsum", "cumprod"], accumulate),
        **dict.fromkeys(["group_norm", "instance_norm", "layer_norm"], normalize),
        **dict.fromkeys(["cross_entropy", "nll_loss"], score),
        "interpolate": interpolate,
    }
    return mends.get(name)


def draw_on_the_cpu() -> HlopassError:
    return HlopassError(
        "torch_xla would make a constant of a random draw on the CPU",
        notes=["draw on the device of an input"],
    )


def keep_float32_precision(module: Module) -> None:
    """Ask for exact float32 products. XLA's default rounds the operands, and PyTorch's does not."""
    if torch_tracing.float32_settings()[1] == "tf32":
        return
    highest = ir.Attribute.parse(
        "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]", module.context
    )
    for name in ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution"):
        for op in module.find(name):
            is_default = set(op.attributes.get("precision_config") or ()) <= {"DEFAULT"}
            if is_default and op.operands[0].dtype == "float32":
                op.attributes["precision_config"] = highest


@contextmanager
def decomposing() -> Iterator[None]:
    """Write the ops that torch_xla lacks in others. PyTorch has most, and a mixture of experts needs more."""
    own: dict[str, Callable[..., Any]] = {
        "aten::histc": histogram,
        "aten::_grouped_mm": _grouped_matmul,
        # It is the same op, for the dtypes that PyTorch's does not take.
        "transformers::grouped_mm_fallback": _grouped_matmul,
    }
    with (
        torch_xla_tracing.registering(
            torch_xla_tracing.missing_lowerings() | torch_xla_tracing.plain_quantization() | own, "XLA"
        ),
        torch_xla_tracing.registering(
            own | torch_xla_tracing.missing_interpolations() | {"aten::batch_norm": _batch_norm},
            "AutogradXLA",
        ),
        torch_xla_tracing.registering(
            {"aten::scaled_dot_product_attention": _attention_under_autocast}, "AutocastXLA"
        ),
    ):
        yield


def _grouped_matmul(
    rows: Any, matrices: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Multiply each group of rows by its matrix. Every matrix sees all rows, with the others' as zeros."""
    if (rows.ndim, matrices.ndim) != (2, 3) or bias is not None:
        raise HlopassError("a grouped matmul traces only for rows and a stack of matrices, without a bias")
    position = torch.arange(len(rows), device=rows.device)
    is_own = (functional.pad(offs[:-1], (1, 0))[:, None] <= position) & (position < offs[:, None])
    return torch.bmm(torch.where(is_own[..., None], rows, 0), matrices).sum(0).to(out_dtype or rows.dtype)


def _batch_norm(
    values: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    """Do batch norm. torch_xla's averages the biased variance, and has no gradient outside training."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    if training:
        others = [0, *range(2, values.ndim)]
        running, (variance, mean) = (mean, variance), torch.var_mean(wide, others, correction=0)
        count = values.numel() // values.shape[1]
        for average, new in zip(running, (mean, variance * count / (count - 1))):
            if average is not None:
                average.lerp_(new.detach().to(average.dtype), momentum)
    channels = [-1, *[1] * (values.ndim - 2)]
    result = (wide - mean.view(channels)) * torch.rsqrt(variance.view(channels) + eps)
    result = result if weight is None else result * weight.view(channels)
    return (result if bias is None else result + bias.view(channels)).to(values.dtype)


def _attention_under_autocast(*args: Any, **kwargs: Any) -> Tensor:
    """Do attention in autocast's dtype. torch_xla would leave the operands in several."""
    dtype = torch.get_autocast_dtype("xla")
    narrowed = (
        value.to(dtype) if torch.is_tensor(value) and value.dtype is torch.float32 else value
        for value in args
    )
    with torch.autocast("xla", enabled=False):
        return torch.ops.aten.scaled_dot_product_attention(*narrowed, **kwargs)
