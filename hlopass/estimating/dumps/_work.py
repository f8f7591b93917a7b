"""The FLOPs of one instruction, and the bytes that it moves to and from HBM."""

from __future__ import annotations

import math
import re
from functools import cache

import numpy as np

from hlopass.estimating.dumps._hlo import Hlo, Instruction
from hlopass.estimating.dumps._profile import Work
from hlopass.ir import PALLAS_TARGET

_FREE = frozenset(
    {"after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
)
_FREE_CALLS = ("AllocateBuffer", "AssumeGatherIndicesInBound", "ConcatBitcast")
_READING_A_PART = ("dynamic-slice", "gather", "slice")
# The matrix unit multiplies bfloat16, and builds a more precise product from several of those.
_PASSES = {"high": 3, "highest": 6}


def work_of(hlo: Hlo, instruction: Instruction, count: int) -> Work | None:
    target = instruction.attribute("custom_call_target") if instruction.opcode == "custom-call" else ""
    if instruction.opcode in _FREE or instruction.opcode.endswith("-done") or target in _FREE_CALLS:
        return None
    flops = passes = 0
    for each in hlo.within(instruction):
        if each.opcode in ("convolution", "dot"):
            own = _convolution_flops(each) if each.opcode == "convolution" else _dot_flops(each)
            flops += own
            passes += own * max(
                _PASSES.get(name, 1) for name in each.attribute("operand_precision").split(",")
            )
    return Work(instruction.tags, count, flops, passes, _traffic(hlo, instruction), target == PALLAS_TARGET)


def _dot_flops(dot: Instruction) -> int:
    summed = map(int, re.findall(r"\d+", dot.attribute("lhs_contracting_dims")))
    return (
        2 * math.prod(dot.shapes[0].dims) * math.prod(dot.operands[0].shapes[0].dims[dim] for dim in summed)
    )


def _convolution_flops(convolution: Instruction) -> int:
    """The TPU compiler writes each matmul as a convolution, in which padding and holes stand for its
    batches."""
    labels = re.split("_|->", convolution.attribute("dim_labels"))
    image, kernel, result = (
        dict(zip(letters, each.shapes[0].dims))
        for letters, each in zip(labels, (*convolution.operands, convolution))
    )
    window = {
        name: sizes.split("x") for name, sizes in re.findall(r"(\w+)=(\S+)", convolution.attribute("window"))
    }
    products = result["b"] * result["f"] * kernel["i"]
    for dim in filter(str.isdigit, result):
        stride, holes, spread, padding = (
            int(window[name][int(dim)].partition("_")[0]) if name in window else default
            for name, default in (("stride", 1), ("lhs_dilate", 1), ("rhs_dilate", 1), ("pad", 0))
        )
        products *= _real_taps(image[dim], kernel[dim], result[dim], stride, holes, spread, padding)
    return 2 * products


@cache
def _real_taps(
    image: int, kernel: int, result: int, stride: int, holes: int, spread: int, padding: int
) -> int:
    """Count the pairs of a result position and a kernel position that meet an element of the image."""
    starts = np.arange(result) * stride - padding
    places = (starts + tap * spread for tap in range(kernel))
    return sum(int(((at >= 0) & (at % holes == 0) & (at < image * holes)).sum()) for at in places)


def _traffic(hlo: Hlo, instruction: Instruction) -> int:
    """An instruction reads its operands and writes its results once, or only the part that it slices or
    updates."""
    if instruction.opcode.endswith("-start"):  # Its result repeats its operands.
        return min(_in_hbm(instruction), max(each.bytes for each in instruction.shapes))
    touched = (
        _touched(hlo, instruction, index, _in_hbm(each)) for index, each in enumerate(instruction.operands)
    )
    return max(0, _in_hbm(instruction) + sum(touched))


def _touched(hlo: Hlo, reader: Instruction, index: int, size: int) -> int:
    """Return how much of an operand is read.

    For one that is updated in place, take off what is not written.
    """
    if size and reader.opcode == "fusion":
        steps = hlo.computations[reader.attribute("calls")].instructions
        aliases = {each for each in steps if each.opcode == "parameter" and each.literal == str(index)}
        total = 0
        for step in steps:
            if step.opcode == "bitcast" and step.operands[0] in aliases:
                aliases.add(step)
            else:
                total += sum(
                    _touched(hlo, step, at, size) for at, each in enumerate(step.operands) if each in aliases
                )
        return min(size, total)
    if reader.opcode in _READING_A_PART and index == 0:
        return min(size, reader.shapes[0].bytes)
    if size and reader.opcode == "dynamic-update-slice" and index == 0:
        return reader.operands[1].shapes[0].bytes - size
    return size


def _in_hbm(instruction: Instruction) -> int:
    return sum(each.bytes for each in instruction.shapes if each.is_in_hbm)
