"""Chooses the kernel for an attention on a target."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, Literal

from hlopass.ir import Op
from hlopass.passes.lower_attention._structure import EmptyRows, Structure
from hlopass.passes.lower_attention._terms import BIASED_BACKWARD, BIASED_FORWARD
from hlopass.pipeline import Context

KernelName = Literal["splash", "cudnn", "triton", "blocks"]
_BY_PLATFORM: dict[str, tuple[KernelName, ...]] = {
    "tpu": ("splash",),
    "cuda": ("cudnn", "triton"),
    "cpu": ("splash",),
}
_HOPPER = 9
_WIDEST_TRITON_ROW = 1024


def is_biased(site: Op) -> bool:
    return site.target in (BIASED_FORWARD, BIASED_BACKWARD)


def objections(site: Op, context: Context, wanted: KernelName | None) -> dict[KernelName, str | None]:
    """Return the kernels to consider, the best first, each with the reason why it cannot be used."""
    usual, platform = _BY_PLATFORM[context.platform], context.platform
    if is_biased(site):
        # Neither splash attention nor cuDNN's takes terms, so to name one of those is to have no wish here.
        tries_triton = wanted != "blocks" and (platform == "cuda" or (platform, wanted) == ("cpu", "triton"))
        return (
            {"triton": _against_triton(site, context), "blocks": None} if tries_triton else {"blocks": None}
        )
    if wanted == "blocks":
        wanted = None
    if wanted and wanted not in usual and (platform, wanted) != ("cpu", "triton"):
        return {wanted: f"{wanted} does not run on {platform}"}
    checks = {"cudnn": _against_cudnn, "triton": _against_triton}
    return {
        name: checks[name](site, context) if name in checks else None
        for name in ([wanted] if wanted else usual)
    }


def kernel_named(name: KernelName, site: Op, context: Context, block: int | None) -> Any:
    from hlopass.passes.lower_attention import _blocks
    from hlopass.passes.lower_attention._heads import EachHead

    if name == "blocks":
        return _blocks
    if is_biased(site):
        from hlopass.passes.lower_attention._triton_biased import BiasedTriton

        return BiasedTriton(interprets=context.platform == "cpu")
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
