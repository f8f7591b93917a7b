"""The FLOPs of one instruction, and the bytes that it moves to and from HBM or the host."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hlopass.estimating.dumps._hlo import DEVICE, HOST, Hlo, HloShape, Instruction
from hlopass.estimating.dumps._ledger import Transfer, Work
from hlopass.ir import PALLAS_TARGET

TRITON_TARGET, _CUDNN_ATTENTION = "__gpu$xla.gpu.triton", "__cudnn$fmha"
_FREE = frozenset(
    {"after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
)
_FREE_CALLS = ("AllocateBuffer", "AssumeGatherIndicesInBound", "ConcatBitcast")
_KERNELS = (PALLAS_TARGET, TRITON_TARGET, _CUDNN_ATTENTION)
_READING_A_PART = ("dynamic-slice", "gather", "slice")
_DTYPES = {"f64": "float64", "f32": "float32", "s8": "int8", "u8": "int8", "s4": "int8", "u4": "int8"}
_PRECISIONS = ("highest", "high")
_CUBLAS, _CUDNN_CONVOLUTION = ("__cublas$gemm", "__cublas$lt$matmul"), "__cudnn$conv"


def is_free(instruction: Instruction) -> bool:
    """Whether an instruction only names a buffer, or waits for one."""
    opcode = instruction.opcode
    return opcode in _FREE or opcode.endswith(("-done", "async-update")) or instruction.target in _FREE_CALLS


def transfer_of(instruction: Instruction, count: int, at: int) -> Transfer | None:
    """Return what an instruction moves between the host and the device, if anything.

    A slice moves only its result, and an update of a slice only its operand, so the smaller side counts.
    """
    if f"S({HOST})" not in "".join(part.shape_text for part in (instruction, *instruction.operands)):
        return None
    read = [shape for operand in instruction.operands for shape in operand.shapes]
    is_to_host = any(shape.space == HOST for shape in instruction.outcome)
    sources = [shape.bytes for shape in read if (shape.space == HOST) != is_to_host]
    size = min(max(sources, default=0), max(shape.bytes for shape in instruction.outcome))
    return Transfer(instruction.name, count, size, is_to_host, at, at) if size else None


def work_of(hlo: Hlo, instruction: Instruction, count: int, at: int) -> Work:
    parts = list(hlo.within(instruction))
    products = {part: found for part in parts if (found := product_of(part))}
    main = max(products, key=products.__getitem__, default=instruction)
    _, dtype, precision = products.get(main, Product(0))
    return Work(
        instruction.name,
        main.tags or instruction.tags or next((part.tags for part in reversed(parts) if part.tags), ()),
        count,
        sum(product.flops for product in products.values()),
        _traffic(hlo, instruction),
        at,
        dtype,
        precision,
        is_kernel=any(part.target.startswith(_KERNELS) for part in parts),
    )


def _traffic(hlo: Hlo, instruction: Instruction) -> int:
    """Return the bytes that it moves: each operand and result once, or the part that it slices or updates."""
    if instruction.opcode.endswith("-start"):  # Its result repeats its operands.
        return min(_in_hbm(instruction), max(shape.bytes for shape in instruction.shapes))
    touched = (
        _touched(hlo, instruction, index, _in_hbm(operand))
        for index, operand in enumerate(instruction.operands)
    )
    return max(0, _in_hbm(instruction) + sum(touched))


def _touched(hlo: Hlo, reader: Instruction, index: int, size: int) -> int:
    """Return how much of an operand is read.

    For one that is updated in place, take off what is not written.
    """
    if size and reader.opcode == "fusion":
        steps = hlo.computations[reader.attribute("calls")].instructions
        aliases = {step for step in steps if step.opcode == "parameter" and step.literal == str(index)}
        total = 0
        for step in steps:
            if step.opcode == "bitcast" and step.operands[0] in aliases:
                aliases.add(step)
            else:
                total += sum(
                    _touched(hlo, step, at, size)
                    for at, operand in enumerate(step.operands)
                    if operand in aliases
                )
        return min(size, total)
    if reader.opcode in _READING_A_PART and index == 0:
        return min(size, reader.shapes[0].bytes)
    if size and reader.opcode == "dynamic-update-slice" and index == 0:
        return reader.operands[1].shapes[0].bytes - size
    return size


def _in_hbm(instruction: Instruction) -> int:
    return sum(shape.bytes for shape in instruction.shapes if shape.space == DEVICE)


class Product(NamedTuple):
    flops: int
    dtype: str = "bfloat16"
    precision: str = "default"


def product_of(instruction: Instruction) -> Product | None:
    """Return what the instruction multiplies, if anything."""
    target = instruction.target
    if instruction.opcode in ("dot", "ragged-dot", "scaled-dot"):
        summed = re.findall(r"\d+", instruction.attribute("lhs_contracting_dims"))
        flops = _matmul_flops(instruction, summed)
    elif instruction.opcode == "convolution" or target.startswith(_CUDNN_CONVOLUTION):
        flops = _convolution_flops(instruction)
    elif target.startswith(_CUBLAS):
        dimensions = _config(instruction, "gemm_backend_config")["dot_dimension_numbers"]
        flops = _matmul_flops(instruction, dimensions["lhs_contracting_dimensions"])
    elif target.startswith(_CUDNN_ATTENTION):
        flops = _attention_flops(instruction)
    else:
        return None
    widest = max((operand.shapes[0] for operand in instruction.operands[:2]), key=lambda shape: shape.bits)
    dtype = "float8" if widest.dtype.startswith("f8") else _DTYPES.get(widest.dtype, "bfloat16")
    asked = re.search(r'operand_precision"?[=:][{[](.*?)[]}]', instruction.attributes)
    precision = next((level for level in _PRECISIONS if asked and level in asked[1].lower()), "default")
    return Product(flops, dtype, precision)


def _config(call: Instruction, part: str) -> Any:
    text = call.attributes.partition("backend_config=")[2]
    return json.JSONDecoder().raw_decode(text)[0][part]


def _matmul_flops(matmul: Instruction, summed: Sequence[str]) -> int:
    left = matmul.operands[0].shapes[0].dims
    return 2 * math.prod(matmul.shapes[0].dims) * math.prod(left[int(dim)] for dim in summed)


def _attention_flops(call: Instruction) -> int:
    """Count two matmuls for cuDNN's forward kernel, and five for the backward, which redoes the scores."""
    config = _config(call, "cudnn_fmha_backend_config")
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    is_causal = "CAUSAL" in config["mask_type"]
    seen = np.minimum(np.arange(queries) + 1, keys) if is_causal else np.full(queries, keys)
    pairs = int(np.minimum(seen, int(config.get("sliding_window_length", 0)) or keys).sum())
    of_keys, of_values = (call.operands[index].shapes[0].dims[-1] for index in (1, 2))
    features = 3 * of_keys + 2 * of_values if "Backward" in call.target else of_keys + of_values
    return 2 * batch * heads * pairs * features


def attention_workspace(call: Instruction) -> int:
    """Return the bytes that cuDNN's backward attention needs beyond the workspace that it was given.

    It adds up the queries' gradient in float32. With grouped heads, it has the others' for each head.
    """
    if not (call.target.startswith(_CUDNN_ATTENTION) and "Backward" in call.target):
        return 0
    config = _config(call, "cudnn_fmha_backend_config")
    batch, heads, _, length = map(int, config["intermediate_tensor_shape"]["dimensions"])
    queries, keys, values = (operand.shapes[0] for operand in call.operands[:3])
    needed = 4 * math.prod(queries.dims)
    if math.prod(keys.dims[:-1]) < batch * heads * length:
        needed += batch * heads * length * (keys.dims[-1] + values.dims[-1]) * keys.bits // 8
    return max(0, needed - sum(shape.bytes for shape in call.shapes if shape.dtype == "u8"))


def _convolution_flops(convolution: Instruction) -> int:
    """Count the taps that meet real elements.

    A TPU's matmul is a convolution whose holes stand for batches.
    """
    labels = re.split("_|->", convolution.attribute("dim_labels"))
    image, kernel, result = (
        dict(zip(letters, shape.dims))
        for letters, shape in zip(labels, _image_kernel_and_result(convolution))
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


def _image_kernel_and_result(convolution: Instruction) -> tuple[HloShape, HloShape, HloShape]:
    """Return the forward convolution's three shapes. cuDNN's backward calls give one of its operands."""
    first, second, given = (instruction.shapes[0] for instruction in (*convolution.operands[:2], convolution))
    if convolution.target.endswith("BackwardInput"):
        return given, second, first
    return (first, given, second) if convolution.target.endswith("BackwardFilter") else (first, second, given)


@cache
def _real_taps(
    image: int, kernel: int, result: int, stride: int, holes: int, spread: int, padding: int
) -> int:
    """Count the pairs of a result position and a kernel position that meet an element of the image."""
    starts = np.arange(result) * stride - padding
    places = (starts + tap * spread for tap in range(kernel))
    return sum(int(((at >= 0) & (at % holes == 0) & (at < image * holes)).sum()) for at in places)
