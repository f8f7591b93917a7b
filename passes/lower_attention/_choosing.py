"""Chooses the kernel for an attention on a target."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from hlopass.ir import Op
from hlopass.passes.lower_attention._structure import EmptyRows, Structure
from hlopass.pipeline import Context

if TYPE_CHECKING:
    from hlopass.passes.lower_attention._spreading import Kernel

KernelName = Literal["splash", "cudnn", "triton"]
_BY_PLATFORM: dict[str, tuple[KernelName, ...]] = {
    "tpu": ("splash",),
    "cuda": ("cudnn", "triton"),
    "cpu": ("splash",),
}
_HOPPER = 9
_WIDEST_TRITON_ROW = 1024


def objections(site: Op, context: Context, wanted: KernelName | None) -> dict[KernelName, str | None]:
    """Return the kernels to consider, the best first, each with the reason why it cannot be used."""
    usual, platform = _BY_PLATFORM[context.platform], context.platform
    if wanted and wanted not in usual and (platform, wanted) != ("cpu", "triton"):
        return {wanted: f"{wanted} does not run on {platform}"}
    checks = {"cudnn": _against_cudnn, "triton": _against_triton}
    return {
        name: checks[name](site, context) if name in checks else None
        for name in ([wanted] if wanted else usual)
    }


def kernel_named(name: KernelName, context: Context, block: int | None) -> Kernel:
    from hlopass.passes.lower_attention._heads import EachHead

    if name == "cudnn":
        from hlopass.passes.lower_attention._cudnn import Cudnn

        return Cudnn()
    if name == "triton":
        from hlopass.passes.lower_attention._triton import Triton

        return EachHead(Triton(interprets=context.platform == "cpu"))
    from hlopass.passes.lower_attention._splash import Splash

    return EachHead(
        Splash(context.platform == "cpu", block or (context.chip.attention_block if context.chip else 0))
    )


def _against_cudnn(site: Op, context: Context) -> str | None:
    structure, (q, k, v) = Structure.of(site), site.operands[:3]
    gpu, features = context.chip and context.chip.gpu, q.shape[-1]
    is_causal = structure.ahead == 0 and q.shape[-2] == k.shape[-2]
    lacks = {
        str(q.dtype): q.dtype.name not in ("bfloat16", "float16"),
        "logit cap": structure.cap is not None,
        "padding or packing": structure.empty_rows is not EmptyRows.IMPOSSIBLE,
        "band but a square causal one": not is_causal and (structure.behind, structure.ahead) != (None, None),
        "values of another width than the keys": v.shape[-1] != features,
        f"heads of {features} features": features % 8
        or features > (256 if gpu and gpu.capability >= _HOPPER else 128),
    }
    return next((f"cuDNN has no {what}" for what, holds in lacks.items() if holds), None)


def _against_triton(site: Op, context: Context) -> str | None:
    q, _, v = site.operands[:3]
    if (features := max(q.shape[-1], v.shape[-1])) * q.dtype.itemsize > _WIDEST_TRITON_ROW:
        return f"heads of {features} features are too wide for Triton"
    if context.platform == "cuda" and not find_spec("jax.experimental.pallas.triton"):
        return "this jax has no Pallas on Triton"
    return None
