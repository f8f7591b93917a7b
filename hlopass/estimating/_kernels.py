"""Counts a Pallas kernel's FLOPs, by walking its body for all points of its grid at once.

A kernel such as splash attention skips blocks by looking them up in a table. Where the table is a constant,
the skipped blocks do not count. A branch whose condition is not known counts as taken.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlopass.analysis import Calls
from hlopass.compat import mlir
from hlopass.dialects import ir
from hlopass.estimating.dumps import TRITON_TARGET
from hlopass.ir import Op, Value, ops_in, walk

_MOST_GRID_POINTS = 1 << 22
_PREDICATES = (np.equal, np.not_equal, *(np.less, np.less_equal, np.greater, np.greater_equal) * 2)
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.andi": np.bitwise_and,
    "arith.divsi": lambda a, b: np.trunc(a / b).astype(np.int64),
    "arith.divui": np.floor_divide,
    "arith.extsi": np.int64,
    "arith.extui": np.int64,
    "arith.index_cast": np.int64,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.muli": np.multiply,
    "arith.ori": np.bitwise_or,
    "arith.remsi": np.fmod,
    "arith.remui": np.remainder,
    "arith.select": np.where,
    "arith.subi": np.subtract,
    "arith.xori": np.bitwise_xor,
    "memref.load": lambda table, *indices: table[indices],
}
_KEEPING_ELEMENTS = ("sdy.sharding_constraint", "stablehlo.optimization_barrier", "stablehlo.reshape")


def kernel_flops(op: Op) -> int:
    """Return a Pallas kernel's FLOPs. A body that cannot be read counts as nothing."""
    return _triton_flops(op) if op.target == TRITON_TARGET else _mosaic_flops(op)


def _triton_flops(op: Op) -> int:
    config: Any = op.attributes.raw("mhlo.backend_config") or op.attributes.raw("backend_config")
    try:
        metadata = json.loads(config["serialized_metadata"].value) if "serialized_metadata" in config else {}
        if stated := metadata.get("flops"):
            return int(stated)
        body = ir.Module.parse(config["ir"].value_bytes, mlir.new_triton_context())
        grid = [config[f"grid_{axis}"].value for axis in "xyz"]
    except (ImportError, KeyError, TypeError, ValueError, ir.MLIRError):
        return 0
    block, places = next(iter(ops_in(body.body))).regions[0].blocks[0], np.indices(grid, sparse=True)
    reading = (op for op in walk(body.operation) if op.name == "tt.get_program_id")
    known = {op.result: places[op.attributes["axis"].value] for op in reading}
    return round(math.prod(grid) * _mean_flops(block, known, np.ones(())))


def _mosaic_flops(op: Op) -> int:
    """Return a TPU kernel's FLOPs: its own estimate if it has one, and else those of its body."""
    try:
        config = json.loads(op.attributes["backend_config"])["custom_call_config"]
        if stated := int(config.get("cost_estimate", {}).get("flops", 0)):
            return stated
        body = ir.Module.parse(base64.b64decode(config["body"]), mlir.new_mosaic_context())
        main = next(op for op in ops_in(body.body) if "dimension_semantics" in op.attributes)
        bounds = main.attributes["iteration_bounds"] if "iteration_bounds" in main.attributes else ()  # noqa: SIM401
    except (ValueError, KeyError, TypeError, StopIteration, ir.MLIRError):
        return 0
    grid, block = [max(size, 1) for size in bounds], main.regions[0].blocks[0]
    known: dict[ir.Value, Any] = {}
    if math.prod(grid) <= _MOST_GRID_POINTS:
        tables = map(_table, op.operands[: int(main.attributes["scalar_prefetch"].value)])
        known = dict(zip(block.arguments, [*np.indices(grid, sparse=True), *tables]))
    return round(math.prod(grid) * _mean_flops(block, known, np.ones(())))


def _mean_flops(block: ir.Block, known: dict[ir.Value, Any], runs: NDArray[Any]) -> float:
    """Return a block's mean FLOPs over the grid. `runs` says how often it runs at each point."""
    total = 0.0
    for op in ops_in(block):
        name = op.name.removeprefix("stable_mosaic.")
        operands = [known.get(operand) for operand in op.operands]
        is_known = all(operand is not None for operand in operands)
        blocks = [block for region in op.regions for block in region.blocks]
        if name in ("tpu.matmul", "tt.dot"):
            total += _matmul_flops(op) * float(runs.mean())
        elif name == "scf.if" and is_known:
            total += sum(
                _mean_flops(branch, known, runs * (operands[0] == taken))
                for branch, taken in zip(blocks, (True, False))
            )
        elif name == "scf.for" and all(bound is not None for bound in operands[:3]):
            start, stop, step = map(np.asarray, operands[:3])
            total += _mean_flops(blocks[0], known, runs * np.maximum(0, np.ceil((stop - start) / step)))
        elif blocks:
            total += max(_mean_flops(branch, known, runs) for branch in blocks)
        elif name == "arith.constant" and isinstance(op.attributes["value"], ir.IntegerAttr):
            known[op.result] = np.array(op.attributes["value"].value)
        elif is_known and (name in _SCALAR_OPS or name == "arith.cmpi"):
            compute: Callable[..., Any] = (
                _SCALAR_OPS.get(name) or _PREDICATES[op.attributes["predicate"].value]
            )
            with suppress(IndexError):  # A branch that is not taken may look beyond a table.
                known[op.result] = compute(*operands)
    return total


def _matmul_flops(op: ir.Operation) -> int:
    """Return 2bmkn. With b batches, the three sizes are bmk, bkn and bmn, so their product is b(bmkn)²."""
    shapes = [value.type.shape for value in (op.operands[0], op.operands[1], op.result)]
    return 2 * math.isqrt(math.prod(map(math.prod, shapes)) // math.prod(shapes[2][:-2]))


def _table(value: Value) -> NDArray[Any] | None:
    """Follow a value back to a constant, out of the calls, loops and manual regions that pass it on."""
    shape = value.shape
    while (found := value.constant) is None:
        op, owner = value.producer, value.region.op
        is_of_a_function = op is None and owner.name == "func.func"
        if op is not None and op.name in _KEEPING_ELEMENTS:
            value = op.operands[value.index]
        elif is_of_a_function and (calls := Calls.of(owner.module).callers(owner.function.symbol)):
            value = calls[0].operands[value.index]
        elif op is None and (owner.name == "sdy.manual_computation" or value in value.region.returned):
            if not owner.operands:
                return None
            value = owner.operands[value.index]
        else:
            return None
    return found.reshape(shape) if found.size == math.prod(shape) else None
