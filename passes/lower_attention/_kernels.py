"""The table of kernels. An attention gets the first row that does not object to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from hlopass.composites import Attention, EmptyRows
from hlopass.ir import Op
from hlopass.passes.lower_attention import _cudnn_limits
from hlopass.pipeline import Context
from hlopass.targets import Gpu

if TYPE_CHECKING:
    from hlopass.passes.lower_attention._blocks import Blocks
    from hlopass.passes.lower_attention._shard_map import DeviceKernel

KernelName = Literal["splash", "cudnn", "blocks"]


class KernelRow(NamedTuple):
    name: KernelName
    platforms: tuple[str, ...]
    objection: Callable[[Op, Context], str | None]
    """It returns why the kernel cannot do this attention, if it cannot."""
    build: Callable[[Attention, Context, int | None], DeviceKernel]
    """It also takes the pass's option `block`, and imports jax."""
    interpreted_on: tuple[str, ...] = ()
    """The platforms where it runs, very slowly, if it is asked for by name."""


def choose(site: Op, context: Context, wanted: KernelName | None) -> tuple[KernelRow, str | None]:
    """Return the row to use, and why a row before it was passed over, if one was."""
    reason, (*rows, last) = None, KERNELS
    for row in rows:
        if row.name == wanted and context.platform not in row.platforms + row.interpreted_on:
            reason = f"{wanted} does not run on {context.platform}"
        elif row.name == wanted or (wanted is None and context.platform in row.platforms):
            reason = row.objection(site, context)
            if reason is None:
                return row, None
    return last, reason


def _splash(attention: Attention, context: Context, block: int | None) -> DeviceKernel:
    from hlopass.passes.lower_attention._empty_rows import WithEmptyRows
    from hlopass.passes.lower_attention._splash import Splash

    largest_block = block or (context.chip.attention_block if context.chip else 0)
    return WithEmptyRows(Splash(context.platform == "cpu", largest_block))


def _cudnn(attention: Attention, context: Context, _: int | None) -> DeviceKernel:
    from hlopass.passes.lower_attention._cudnn import Cudnn, CudnnOnSequences
    from hlopass.passes.lower_attention._empty_rows import WithEmptyRows

    if attention.empty_rows is EmptyRows.IMPOSSIBLE:
        return Cudnn()
    seldom_run = replace(_tiling(context), stages=1)
    return WithEmptyRows(CudnnOnSequences(_cudnn_limits.takes_offsets(_card(context)), seldom_run))


def _blocks(attention: Attention, context: Context, _: int | None) -> DeviceKernel:
    """Build `blocks`. Empty rows that are not zero are computed apart, so that it can skip unseen keys."""
    from hlopass.passes.lower_attention._empty_rows import WithEmptyRows

    is_plain = attention.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO)
    return _tiling(context) if is_plain or attention.terms else WithEmptyRows(_tiling(context))


def _tiling(context: Context) -> Blocks:
    """Size the blocks. A CPU's stay in its caches, and an accelerator's are large enough to keep it busy."""
    from hlopass.passes.lower_attention._blocks import Blocks

    return Blocks(1 << 20, widens=True) if context.platform == "cpu" else Blocks(1 << 24)


def _card(context: Context) -> Gpu:
    chip = context.chip
    assert chip and chip.gpu, "every target of GPUs has a row"
    return chip.gpu


def _objection_of_splash(site: Op, context: Context) -> str | None:
    return "splash has no masks, biases or dropout as data" if Attention.of(site).terms else None


def _objection_of_cudnn(site: Op, context: Context) -> str | None:
    return _cudnn_limits.objection(site, _card(context))


KERNELS = (
    KernelRow("splash", ("tpu",), _objection_of_splash, _splash, interpreted_on=("cpu",)),
    KernelRow("cudnn", ("cuda",), _objection_of_cudnn, _cudnn),
    KernelRow("blocks", ("cpu", "cuda", "tpu"), lambda *_: None, _blocks),
)
